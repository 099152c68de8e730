"""The estimate against the allocator's own count."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ckconf
from tests import zoo
from tests.memory.truth import BUILT_IN, allocator_peak, case, error, levels, mean_square, on_blocks

AdamW = torch.optim.AdamW


@pytest.mark.parametrize("policy", BUILT_IN)
def test_each_built_in_policy(policy):
    assert error(*case(layers=3), policy) < 0.005


@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "reentrant"},
        {"mode": "none", "offload": "disk"},
        {"mode": "selective", "offload": "disk"},
        {"mode": "selective", "keep": ["attention"]},
        {"mode": "selective", "group": 2},
        {"drop_output": True},
    ],
    ids=str,
)
def test_each_further_feature(keys):
    assert error(*case(layers=3, seq_len=128), on_blocks(**keys)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_real_architectures(name):
    model, step = case(name)
    limit = 0.05 if name in ("resnet50", "densenet121", "efficientnet", "unet", "diffusion_unet") else 0.02
    assert error(model, step) < limit
    assert error(model, replace(step, autocast=torch.bfloat16 if limit == 0.02 else None), "full") < limit


@pytest.mark.parametrize(
    "optimizer",
    [
        AdamW,
        partial(AdamW, foreach=True),
        partial(AdamW, fused=True),
        partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
        partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        torch.optim.RMSprop,
    ],
    ids=["adamw", "foreach", "fused", "amsgrad", "momentum", "adagrad", "adafactor", "rmsprop"],
)
def test_optimizer_state_and_temporaries(optimizer):
    assert error(*case("chain", layers=2, width=128, rows=4, optimizer=optimizer)) < 0.01


@pytest.mark.parametrize("policy", [None, "full", "selective"])
def test_autocast_with_its_casts_and_cache(policy):
    assert error(*case(layers=2, autocast=torch.bfloat16, optimizer=AdamW), policy) < 0.005


def test_accumulation_holds_the_gradients_through_a_forward():
    model, step = case(layers=2, accumulate=3)
    assert error(model, step) < 0.005
    assert allocator_peak(model, step) > 1.1 * allocator_peak(model, replace(step, accumulate=1))


def test_a_tied_weight_counts_once():
    model, step = case(layers=1, optimizer=AdamW)
    untied = ckconf.estimate(model, step).by_kind["parameters"]
    model.head.weight = model.embed.weight
    assert ckconf.estimate(model, step).by_kind["parameters"] == untied - model.embed.weight.nbytes
    assert error(model, step) < 0.005


@pytest.mark.parametrize("policy", [None, "full"])
def test_frozen_weights_have_no_gradient_state_or_saved_input(policy):
    model, step = case(layers=3, optimizer=AdamW)
    model.requires_grad_(False).layers[1].attn.requires_grad_(True)
    assert error(model, step, policy) < 0.005


class Dequantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed, scale):
        ctx.save_for_backward(packed, scale)
        return x @ Dequantized.weight(packed, scale).T

    @staticmethod
    def backward(ctx, grad):
        return grad @ Dequantized.weight(*ctx.saved_tensors), None, None

    @staticmethod
    def weight(packed, scale):
        return torch.cat([packed >> 4, packed & 15], 1) * scale


class FourBitLora(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.packed = nn.Parameter(torch.randint(256, (width, width // 2), dtype=torch.uint8), False)
        self.register_buffer("scale", torch.rand(width, 1) / width)
        self.adapter = nn.Sequential(nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False))

    def forward(self, x):
        return Dequantized.apply(x, self.packed, self.scale) + self.adapter(x)


def test_quantized_weights_count_at_their_stored_size():
    model = nn.Sequential(*(FourBitLora(128) for _ in range(3)))
    step = ckconf.Step((torch.randn(16, 128),), mean_square, AdamW)
    assert ckconf.estimate(model, step).by_kind["parameters"] == 3 * (128 * 128 // 2 + 2 * 2 * 128 * 4)
    assert error(model, step) < 0.005


def test_a_view_holds_its_whole_storage_and_costs_nothing_more():
    step = ckconf.Step(torch.randn(64, 8), lambda model, x: model(x)[:, :1].sin().expand(64, 4096).sum())
    estimate = ckconf.estimate(nn.Linear(8, 256), step)
    assert estimate.activation_bytes == 64 * 256 * 4 + 4


def test_a_batch_cut_from_a_data_set_counts_at_its_own_size():
    step = ckconf.Step((torch.randn(10_000, 8)[16:32],), mean_square)
    assert ckconf.estimate(nn.Linear(8, 8), step).by_kind["batch"] == 16 * 8 * 4


def test_activation_bytes_are_what_a_forward_leaves_behind():
    model, step = case(layers=2)
    kept = []
    left = levels(lambda: kept.append(step.loss(model, step.batch)))[-1]
    assert ckconf.estimate(model, step).activation_bytes == pytest.approx(left, abs=64)
    assert ckconf.measure(model, step).activation_bytes == left


def test_a_gradient_penalty():
    def loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    assert error(zoo.build("chain", layers=3).model, ckconf.Step(torch.randn(256, 32), loss)) < 0.01


TORCH_MODULES = {
    "transformer": lambda: (nn.Transformer(32, 4, 1, 1, 64, batch_first=True), [(4, 40, 32), (4, 30, 32)]),
    "lstm": lambda: (nn.LSTM(48, 64, 2, batch_first=True, bidirectional=True), [(8, 50, 48)]),
    "wide lstm": lambda: (nn.LSTM(100, 256), [(20, 16, 100)]),
    "gru": lambda: (nn.GRU(48, 64), [(8, 32, 48)]),
    "audio": lambda: (
        nn.Sequential(
            *(nn.Conv1d(1, 32, 10, 5), nn.GroupNorm(32, 32), nn.GELU(), nn.Conv1d(32, 32, 3, dilation=4)),
            *(nn.Conv1d(32, 32, 31, groups=32), nn.MaxPool1d(2), nn.ConvTranspose1d(32, 16, 8, 4)),
        ),
        [(4, 1, 4000)],
    ),
    "volume": lambda: (
        nn.Sequential(
            *(nn.Conv3d(3, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.PReLU(), nn.Conv3d(16, 32, 3, 2, 1)),
            *(nn.ConvTranspose3d(32, 8, 2, 2), nn.Upsample(scale_factor=2, mode="trilinear")),
        ),
        [(2, 3, 12, 12, 12)],
    ),
    "generator": lambda: (
        nn.Sequential(
            *(nn.ConvTranspose2d(20, 64, 4), nn.BatchNorm2d(64), nn.ConvTranspose2d(64, 32, 4, 2, 1)),
            *(nn.Upsample(scale_factor=4, mode="bilinear"), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()),
        ),
        [(4, 20, 1, 1)],
    ),
    "channels last": lambda: (
        nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.Hardswish(), nn.Conv2d(32, 32, 3, groups=32)),
            *(nn.Conv2d(32, 64, 1), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3, groups=8)),
        ).to(memory_format=torch.channels_last),
        [(4, 3, 64, 64)],
    ),
}


@pytest.mark.parametrize("name", TORCH_MODULES)
def test_torchs_own_modules(name):
    model, shapes = TORCH_MODULES[name]()
    assert error(model, ckconf.Step([torch.randn(shape) for shape in shapes], mean_square)) < 0.05


LAYERS = {
    "linear": lambda: nn.Linear(32, 32),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "dropout": nn.Dropout,
    "layer norm": lambda: nn.LayerNorm(32),
    "rms norm": lambda: nn.RMSNorm(32),
    "batch norm": lambda: nn.BatchNorm1d(24),
    "softmax": lambda: nn.Softmax(-1),
    "attention": lambda: zoo.SelfAttention(32),
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + F.silu(super().forward(x))


@settings(max_examples=15)
@given(
    blocks=st.lists(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3), min_size=1, max_size=3),
    mode=st.sampled_from(["none", "full", "selective", "reentrant"]),
    optimizer=st.sampled_from([None, AdamW]),
    autocast=st.sampled_from([None, torch.bfloat16]),
    accumulate=st.integers(1, 2),
)
def test_random_models_and_steps(blocks, mode, optimizer, autocast, accumulate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), *(Residual(*(LAYERS[n]() for n in names)) for names in blocks))
    step = ckconf.Step((torch.randn(16, 24, 32),), mean_square, optimizer, autocast, accumulate)
    assert error(model, step, {"rules": {"all": {"match": {"type": "Residual"}, "mode": mode}}}) < 0.02
