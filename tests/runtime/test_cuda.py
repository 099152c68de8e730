"""The runtime on a GPU: its random state, autocast, kernels, backward thread and allocator.

Tests marked `gpu` need values. test_noise.py runs an accelerator's checks on a CPU's values.
"""

import copy
import gc

import pytest
import torch
from torch import nn

import ckconf
from tests.runtime.support import Chain, policy, train
from tests.runtime.test_noise import Convolutions
from tests.runtime.test_selective import Layer

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

ROWS, WIDTH = 2048, 128
RULES = {
    "full": {},
    "selective": {"mode": "selective"},
    "selective-matmul": {"mode": "selective", "keep": ["matmul"]},
    "reentrant": {"mode": "reentrant"},
    "grouped": {"group": 2},
    "dropped": {"mode": "selective", "drop_output": True},
    "cpu": {"offload": "cpu"},
    "selective-disk": {"mode": "selective", "offload": "disk"},
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


class Stateful(Layer):
    """Overwrites its input and a large buffer, and draws from two generators."""

    def __init__(self, width):
        super().__init__(width, dropout=0.1)
        self.norm = nn.BatchNorm1d(width)
        self.register_buffer("memory", torch.randn(64, width))
        self.generator = torch.Generator("cuda").manual_seed(1)

    def forward(self, x):
        x = nn.functional.leaky_relu_(x, 0.5) * self.memory.mean(0).exp()
        self.memory.data.mul_(0.9)
        x = x * torch.rand(x.shape, generator=self.generator, device=x.device)
        return super().forward(nn.functional.dropout(self.norm(x), 0.1))


def trained(rule, autocast):
    torch.manual_seed(0)
    model = Chain(4, WIDTH, Stateful).cuda()
    if rule is not None:
        ckconf.apply(model, policy(**rule))
    for _ in range(4):
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            loss = model(torch.randn(ROWS, WIDTH, device="cuda"))
        (1024 * loss).backward()
    return model, [torch.cuda.get_rng_state(), *(block.generator.get_state() for block in model.blocks)]


@pytest.mark.cuda
@every_rule
def test_the_generators_end_where_they_would_without_a_policy(rule):
    # A generator's seed and offset live on the host.
    assert all(map(torch.equal, trained(rule, True)[1], trained(None, True)[1]))


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_unchanged(rule, autocast):
    (plain, _), (model, _) = trained(None, autocast), trained(rule, autocast)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
    found, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, plain))
    # Attention's backward adds atomically. Another dropout mask would be off by tens of percent.
    assert (found - expected).norm() <= (1e-2 if autocast else 1e-4) * expected.norm()


@pytest.mark.cuda
@every_rule
def test_a_forward_holds_less_and_a_step_leaves_nothing(rule):
    plain, x = Chain(6, WIDTH, Layer).cuda(), torch.randn(ROWS, WIDTH, device="cuda")
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(**rule))

    def held(model):
        train(model, x, 3)
        before = torch.cuda.memory_allocated()
        loss = model(x)
        nbytes = torch.cuda.memory_allocated() - before
        loss.backward()
        del loss
        assert torch.cuda.memory_allocated() == before
        return nbytes

    assert held(model) < 0.7 * held(plain)


def wide_model(rule):
    """Its weights are many times its input."""
    model = Chain(4, 1024, Layer).to("cuda", torch.bfloat16)
    ckconf.apply(model, policy(**rule))
    return model, torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["full", "selective", "selective-matmul", "reentrant", "grouped", "dropped"])
def test_a_checked_step_seldom_waits_and_copies_no_weights(stub, name):
    model, x = wide_model(RULES[name])
    steps = []
    for _ in range(5):
        with stub.counting() as counts:
            train(model, x)
        steps.append(counts)
    assert [counts.syncs > 0 for counts in steps] == [True, True, False, True, False]
    assert max(counts.syncs for counts in steps) <= 10 * len(model.blocks)
    assert max(counts.to_host for counts in steps) <= 2.1 * len(model.blocks) * x.nbytes
    assert steps[3].to_host < 1024


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["full", "selective", "selective-matmul", "reentrant", "grouped", "dropped"])
@pytest.mark.parametrize("rows", [1024, 16384])
def test_a_checked_step_takes_no_more_of_the_device(name, rows):
    model, x = wide_model(RULES[name])
    x = x.repeat(rows // len(x), 1)
    train(wide_model({"mode": "none"})[0], x)  # the libraries allocate their workspaces
    gc.collect()
    peaks = []
    for _ in range(5):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        train(model, x)
        peaks.append(torch.cuda.max_memory_allocated())
    assert max(peaks) - peaks[-1] < 2**20


@pytest.mark.cuda
def test_a_weight_that_forward_writes_to_is_copied_on_the_device(stub):
    class Decays(Layer):
        def forward(self, x):
            self.mlp[0].weight.data.mul_(0.9)
            return super().forward(x)

    model, x = Chain(1, 1024, Decays).cuda(), torch.randn(64, 1024, device="cuda")
    ckconf.apply(model, policy())
    weight, addresses = model.blocks[0].mlp[0].weight, []
    model.blocks[0].mlp[0].register_forward_pre_hook(
        lambda layer, _: addresses.append(layer.weight.data_ptr())
    )
    with stub.counting() as counts:
        train(model, x)
    assert [address == weight.data_ptr() for address in addresses] == [True, False]
    assert counts.to_host < weight.nbytes / 10


@pytest.mark.gpu
def test_hidden_state_is_told_from_the_devices_noise():
    scales = iter(range(1, 100))

    class Drifts(Layer):
        def forward(self, x):
            return super().forward(x * next(scales))

    model = Chain(1, WIDTH, Drifts).cuda()
    ckconf.apply(model, policy())
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        train(model, torch.randn(ROWS, WIDTH, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_verify_allows_for_the_devices_noise(mode):
    model, x = (
        Chain(2, WIDTH, lambda width: Layer(width, 0.1)).cuda(),
        torch.randn(ROWS, WIDTH, device="cuda"),
    )
    verification = ckconf.verify(model, ckconf.Step(x, lambda model, x: model(x)), policy(mode=mode))
    assert verification.ok, str(verification)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [{}, {"mode": "selective", "keep": ["attention"]}, {"mode": "reentrant"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_cudnns_own_benchmark_causes_no_refusal(rule, dtype):
    def gradient(rule):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 32, 1), Convolutions(lambda x: x)).to("cuda", dtype)
        ckconf.apply(model, {"rules": {"block": {"match": {"type": "Convolutions"}, **rule}}})
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            for size in (28, 28, 28, 56, 64, 96):  # each new size is timed anew
                model(torch.randn(16, 3, size, size).to("cuda", dtype)).float().square().sum().div(
                    size
                ).backward()
        return model[0].weight.grad.float()

    expected = gradient({"mode": "none"})
    assert (gradient(rule) - expected).norm() < 0.05 * expected.norm()
