"""The runtime on a GPU: its random state, autocast, kernels, backward thread and allocator."""

import copy

import pytest
import torch
from torch import nn

import ckconf
from tests.runtime.support import Chain, policy, train
from tests.runtime.test_selective import Layer

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")]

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


@every_rule
@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_unchanged(rule, autocast):
    (plain, plain_draws), (model, draws) = trained(None, autocast), trained(rule, autocast)
    assert all(map(torch.equal, draws, plain_draws))
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
    found, expected = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, plain))
    # Attention's backward adds atomically. Another dropout mask would be off by tens of percent.
    assert (found - expected).norm() <= (1e-2 if autocast else 1e-4) * expected.norm()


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


def test_hidden_state_is_told_from_the_devices_noise():
    scales = iter(range(1, 100))

    class Drifts(Layer):
        def forward(self, x):
            return super().forward(x * next(scales))

    model = Chain(1, WIDTH, Drifts).cuda()
    ckconf.apply(model, policy())
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        train(model, torch.randn(ROWS, WIDTH, device="cuda"))


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_verify_allows_for_the_devices_noise(mode):
    model, x = (
        Chain(2, WIDTH, lambda width: Layer(width, 0.1)).cuda(),
        torch.randn(ROWS, WIDTH, device="cuda"),
    )
    verification = ckconf.verify(model, ckconf.Step(x, lambda model, x: model(x)), policy(mode=mode))
    assert verification.ok, str(verification)
