"""What must be the same on every rank. One process plays each in turn, in a group that connects nothing."""

import pytest
import torch
from torch import nn

import ckconf
from ckconf._torch.sharding import fake_world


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
