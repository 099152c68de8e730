"""Shallow copies of a model with a policy, and programs made from it."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ckconf
from ckconf import runtime
from tests import torchscript

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.scale = 1.0

    def forward(self, x):
        return x + torch.tanh(self.linear(x)) * self.scale


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def on_blocks(**keys):
    return {"rules": {"blocks": {"match": {"type": "Block"}, **keys}}}


def runs_in_a_step(block):
    runs = []
    with block.linear.register_forward_pre_hook(lambda *_: runs.append(None)):
        block(torch.ones(4, 16)).sum().backward()
    return len(runs)


def test_a_shallow_copy_runs_with_its_own_attributes_and_outlives_the_original():
    plain, model, x = blocks(), blocks(), torch.randn(4, 16)
    ckconf.apply(model, on_blocks())
    twin = copy.copy(copy.copy(model[0]))
    assert twin.linear is model[0].linear
    twin.scale = 3.0
    assert torch.equal(model(x), plain(x))
    del model
    plain[0].scale = 3.0
    for each in (twin, copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
        assert torch.equal(each(x), plain[0](x))
        assert runs_in_a_step(each) == 2


def test_the_policy_comes_off_a_shallow_copy_alone():
    model = blocks()
    ckconf.apply(model, on_blocks())
    twin = copy.copy(model[0])
    ckconf.apply(twin, "none")
    assert vars(twin).keys() == vars(Block()).keys()
    assert (runs_in_a_step(twin), runs_in_a_step(model[0])) == (1, 2)


def test_a_shallow_copy_under_another_wrapper_leaves_the_original_its_policy():
    model = blocks()
    ckconf.apply(model, on_blocks())
    model[0].forward = lambda x, inner=model[0].forward: inner(x)
    ckconf.apply(copy.copy(model[0]), "none")
    assert runs_in_a_step(model[0]) == 2


PROGRAMS = {
    "script": lambda model, x: torchscript.script(model),
    "trace": lambda model, x: torchscript.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


def ops_of(program):
    if isinstance(program, torch.jit.ScriptModule):
        return [node.kind() for node in program.inlined_graph.nodes()]
    return [str(node.target) for node in program.graph.nodes]


@pytest.mark.slow
@pytest.mark.parametrize("route", PROGRAMS)
@pytest.mark.parametrize(
    "keys", [{}, {"mode": "selective", "offload": "disk"}, {"drop_output": True}], ids=str
)
def test_a_program_is_that_of_the_plain_model_which_keeps_its_policy(route, keys):
    plain, model, x = blocks().eval(), blocks().eval(), torch.randn(4, 16)
    ckconf.apply(model, on_blocks(**keys))
    program = PROGRAMS[route](model, x)
    assert torch.equal(program(x), plain(x))
    assert ops_of(program) == ops_of(PROGRAMS[route](plain, x))
    model(x).sum().backward()
    assert [region.calls for region in runtime.regions(model)] == [1, 1]
