"""Custom ops and Triton kernels in a tiled module: tiled if a trial shows it safe, and else run whole."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from ckconf.memory.tracing.trace import cycle_collector_off
from tests.memory.truth import levels
from tests.tiles.support import WIDTH, Tiny, Watch, assert_same, chunked, outcome, tiled, tokens, with_policy

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

HIDDEN, SHAPE = 32, (3, 100)


def positions(x):
    return torch.arange(x.shape[:-1].numel(), dtype=x.dtype).view(*x.shape[:-1], 1)


def far_row(x):
    matrix = x.flatten(0, -2)
    return (matrix + 0.1 * F.pad(matrix, (0, 0, 200, 0))[: len(matrix)]).view_as(x)


KERNELS = {
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "centred": lambda x: x - x.flatten(0, -2).mean(0),
    "scaled_by_the_maximum": lambda x: x / x.abs().max(),
    "clipped_among_outliers": lambda x: x.clamp(max=0.5) if x.abs().max() > 500 else x.clone(),
    "running_sum": lambda x: x.cumsum(-2),
    "by_position": lambda x: x + 1e-3 * positions(x),
    "by_length": lambda x: x / x.shape[:-1].numel(),
    "far_row": far_row,
    "noisy": lambda x: x + torch.rand_like(x),
}
BY_ROWS = ("silu", "softmax")

# As the hub's activations are: the caller allocates, and there is no meta kernel. The name proves nothing.
library = torch.library.Library("_activation_1a2b3c4", "FRAGMENT")
library.define("gelu(Tensor(a!) out, Tensor input, str kernel) -> ()")
library.define("gelu_backward(Tensor gradient, Tensor input, str kernel) -> Tensor")
library.define("double_(Tensor input) -> ()")
ops = torch.ops._activation_1a2b3c4


def forward_kernel(out, x, kernel):
    out.copy_(KERNELS[kernel](x))


def backward_kernel(gradient, x, kernel):
    return gradient * KERNELS[kernel](x)  # not the derivative, but it mixes rows just where `kernel` does


def doubling_kernel(x):
    x.detach().numpy()[...] *= 2


library.impl("gelu", forward_kernel, "CPU")
library.impl("gelu_backward", backward_kernel, "CPU")
library.impl("gelu_backward", lambda gradient, *_: torch.empty_like(gradient), "Meta")
library.impl("double_", doubling_kernel, "CPU")


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.save_for_backward(x)
        ctx.kernel, out = backward, torch.empty(x.shape, dtype=x.dtype, device=x.device)
        ops.gelu(out, x, forward)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return ops.gelu_backward(gradient, *ctx.saved_tensors, ctx.kernel), None, None


class Mlp(nn.ModuleList):
    def __init__(self, activation):
        super().__init__([nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)])
        self.activation = activation

    def forward(self, x):
        return self[1](self.activation(self[0](x)))


def loss(model):
    torch.manual_seed(1)
    return model(tokens(SHAPE)).square().mean() + torch.rand(())


def compared(mlp):
    """The notes, and the most rows that the MLP had at once, after it has matched the plain model."""
    model, handle = with_policy(plain := Tiny(mlp=mlp).double(), tiled(50, optional=True))
    assert_same(outcome(model, loss), outcome(plain, loss), 1e-10)
    with Watch(HIDDEN) as watch:
        loss(model).backward()
    return " ".join(handle.notes), watch.most_rows


@pytest.mark.parametrize("way", ["forward", "backward"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_custom_op_is_tiled_only_if_it_keeps_rows_apart(kernel, way):
    kernels = (kernel, "silu") if way == "forward" else ("silu", kernel)
    notes, rows = compared(Mlp(lambda x: Opaque.apply(x, *kernels)))
    assert (rows, "_activation_1a2b3c4::gelu" in notes) == ((50, False) if kernel in BY_ROWS else (300, True))


@torch.library.custom_op("ckconf_tests::times_float8", mutates_args=())
def times_float8(x: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * rows.to(x.dtype) * weight.to(x.dtype)


times_float8.register_fake(lambda x, rows, weight: torch.empty_like(x))
times_float8.register_autograd(lambda ctx, gradient: (gradient, None, None))


def test_a_custom_op_on_float8_operands_is_tiled():
    weight = torch.linspace(1, 2, HIDDEN).to(torch.float8_e4m3fn)
    assert compared(Mlp(lambda x: times_float8(x, x.detach().to(weight.dtype), weight))) == ("", 50)


def test_a_weight_of_zeros_hides_no_mixing():
    mlp = Mlp(lambda x: Opaque.apply(x, "centred", "silu"))
    nn.init.zeros_(mlp[1].weight)
    assert "another result among other tokens" in compared(mlp)[0]


def test_a_kernel_that_writes_to_the_input_unannounced_runs_whole():
    class Doubling(Mlp):
        def forward(self, x):
            ops.double_(x.detach())
            return super().forward(x)

    assert "writes to the module's input" in compared(Doubling(F.silu))[0]


def test_an_estimate_tiles_it_too():
    def peak(policy):
        with torch.device("meta"):
            model = nn.ModuleDict({"mlp": Mlp(lambda x: Opaque.apply(x, "silu", "silu"))})
            step = ckconf.Step(torch.empty(4, 2**20, WIDTH), lambda model, x: model.mlp(x).sum())
        return ckconf.estimate(model, step, policy, target="h100").peak_bytes

    assert peak(tiled(4096)) < 0.3 * peak(None)


@pytest.mark.slow
def test_triton_kernels_with_values_in_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    command = [sys.executable, "-m", "tests.tiles.triton_kernels", "cpu"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.gpu
def test_triton_kernels_with_values():
    pytest.importorskip("tests.tiles.triton_kernels").check("cuda")


def trl_loss(model):
    from trl.trainer import utils

    batch = tokens(SHAPE).to(model.head.weight.device)
    logits, index = model(batch)[:, :-1], batch[:, 1:]
    log_probs = utils.selective_log_softmax(logits, index, temperature=0.9, row_mask=index % 5 > 0)
    return log_probs.square().mean() + utils.entropy_from_logits(logits).mean()


def fused_in_torch(logits, index, temperature=1.0, row_mask=None):
    assert logits.data_ptr()  # as the kernel needs
    log_probs = (logits / temperature).log_softmax(-1)
    results = log_probs.gather(-1, index[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)
    return tuple(each if row_mask is None else each * row_mask for each in results)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_trls_fused_log_probabilities_go_by_rows(device, monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    if device == "cpu":
        monkeypatch.setattr(utils, "_fused_logprob_entropy", fused_in_torch, raising=False)
        monkeypatch.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)
        monkeypatch.setattr(utils, "is_triton_available", lambda: True)
    model, handle = with_policy(plain := Tiny().to(device), chunked(50))
    with Watch(weights=[model.head.weight]) as watch:
        found = outcome(model, trl_loss)
    assert_same(found, outcome(plain, trl_loss), 1e-5)
    assert watch.most_rows == 50 and not handle.notes


@torch.library.custom_op("ckconf_tests::wide_product", mutates_args=())
def wide_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


wide_product.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[1]))


def test_a_trial_takes_one_weights_room_and_gives_it_back():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = (nn.Parameter(torch.randn(1024, 1024), False) for _ in range(2))

        def forward(self, x):
            return wide_product(wide_product(x, self.up).tanh(), self.down.t())

    model, handle = with_policy(nn.Sequential(Wide()), tiled(name="0"))
    x = torch.randn(1, 12, 1024)
    with cycle_collector_off():
        peak = max(levels(lambda: model(x)))
    assert not handle.notes and peak < 1.5 * model[0].up.nbytes
