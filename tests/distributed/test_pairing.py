"""What must be the same on every rank. One process plays each in turn, in a group that connects nothing."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import ckconf
from ckconf._torch.sharding import fake_world
from ckconf.runtime import regions


@pytest.fixture(autouse=True)
def two_ranks():
    with fake_world(2, torch.device("cpu")):
        yield


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.unused = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def arrivals(mode, shape, on_node, runs_whole=False):
    """The weights in the order that hooks see their gradients, and those gradients."""
    torch.manual_seed(0)
    model, order, nodes = nn.Sequential(nn.Linear(8, 8), Gated()), [], []
    for name, weight in model.named_parameters():
        if on_node:
            nodes.append(torch.autograd.graph.get_gradient_edge(weight).node)
            nodes[-1].register_hook(lambda *_, name=name: order.append(name))
        else:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    if runs_whole:
        model[1].up.register_forward_hook(lambda *_: None)
    if mode is not None:
        rows = {} if mode == "reentrant" else {"rows": 4}
        ckconf.apply(model, {"rules": {"rule": {"match": {"type": "Gated"}, "mode": mode, **rows}}})
    for _ in range(3):
        x = torch.randn(shape)
        nn.functional.cross_entropy(
            model(x).flatten(0, 1), torch.ones(x.shape[:2]).long().flatten()
        ).backward()
    return order, [each.grad for each in model.parameters()]


@pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")
@pytest.mark.parametrize("on_node", [False, True])
@pytest.mark.parametrize("mode", ["tiled", "chunked_loss", "reentrant"])
def test_gradients_arrive_in_one_order_however_a_rank_runs_a_call(mode, on_node):
    expected = arrivals(mode, (2, 9, 8), on_node)[0]
    for shape, runs_whole in [((2, 9, 8), False), ((2, 9, 8), True), ((1, 1, 8), False), ((1, 0, 8), False)]:
        order, gradients = arrivals(mode, shape, on_node, runs_whole)
        plain_order, plain = arrivals(None, shape, on_node)
        assert order == expected and sorted(order) == sorted(plain_order)
        torch.testing.assert_close(gradients, plain)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.base = nn.LayerNorm(32), nn.Linear(32, 32)
        self.down, self.up = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        h = self.norm(x)
        h = self.mlp((self.base(h) + self.up(self.down(h))).sin())
        return x + h + self.up(self.down(h))


def gathers(monkeypatch, version, rule, length, is_noisy):
    """The size of each collective of three steps, and the input's gradient. The ranks' shards are equal."""
    sizes = []

    def gather(output_tensor, input_tensor, *args, **kwargs):
        sizes.append(input_tensor.numel())
        output_tensor.data.view(2, -1).copy_(input_tensor.detach().clone())

    for name in ("all_gather_into_tensor", "all_gather_single"):
        monkeypatch.setattr(torch.distributed, name, gather, raising=False)

    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: sizes.append("reduce"), raising=False)

    def gather_list(outputs, tensor, **_):
        sizes.append(tensor.numel())
        for each in outputs:
            each.data.copy_(tensor.clone())

    monkeypatch.setattr(torch.distributed, "all_gather", gather_list)
    torch.manual_seed(0)
    model = nn.Sequential(*(Adapted() for _ in range(4)))
    units = [each for block in model for each in (block.down, block.up, block.mlp, block)]
    if rule is not None:
        ckconf.apply(model, {"rules": {"rule": {"match": {"type": "Adapted"}, "mode": "selective", **rule}}})
    for region in regions(model):
        region.habits.is_noisy = is_noisy  # as a check does that has met a GPU's noise
    if version == 2:
        for unit in (*units, model):
            fsdp.fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    else:
        policy = fsdp.wrap.CustomPolicy(units.__contains__)
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)
    x = torch.randn(length, 32, requires_grad=True)
    for _ in range(3):
        model(x).sum().backward()
    return sizes, x.grad


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*keeps nothing")
@pytest.mark.parametrize("rule", [{}, {"keep": ["attention"]}, {"keep": ["attention"], "group": 2}], ids=str)
@pytest.mark.parametrize("version", [1, 2])
def test_selective_gathers_alike_whatever_a_ranks_length_and_noise(monkeypatch, version, rule):
    found = []
    for length, is_noisy in [(9, False), (300, True)]:
        plain, expected = gathers(monkeypatch, version, None, length, False)
        sizes, gradient = gathers(monkeypatch, version, rule, length, is_noisy)
        assert torch.equal(gradient, expected) and expected.isfinite().all()
        assert sizes == plain or "group" in rule
        found.append(sizes)
    assert found[0] == found[1] != []
