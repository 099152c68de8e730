"""However a program's own function comes to run in a region, what it does to a global happens once."""

import random
import sys
import threading
from functools import partial, partialmethod, singledispatch
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import ckconf

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

USAGE = torch.zeros(())


def noted(x):
    USAGE.add_(x.detach().abs().mean())
    return x.tanh()


def encoder_layer(kind=nn.TransformerEncoderLayer):
    return kind(8, 2, 16, 0.0, batch_first=True)


def patched_class(patch):
    patch.setattr(nn.Softsign, "forward", lambda self, x: noted(x))
    return nn.Softsign()


def overridden_helper(patch):
    class Layer(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return self.linear2(noted(self.linear1(x)))

    return encoder_layer(Layer)


def llama_layer(patch, implementation="eager"):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        hidden_size=8, intermediate_size=16, num_attention_heads=2, attn_implementation=implementation
    )
    layer = llama.LlamaDecoderLayer(config, 0)
    angles = torch.ones(1, 6, 4)
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"position_embeddings": (angles, angles)}), with_kwargs=True
    )
    return layer


def patched_global(patch):
    layer = llama_layer(patch)
    patch.setattr(f"{type(layer).__module__}.rotate_half", noted)
    return layer


def registered_attention(patch):
    registry = pytest.importorskip("transformers").AttentionInterface._global_mapping
    patch.setitem(registry, "own", lambda module, q, k, v, *_, **__: (noted(q * k * v).transpose(1, 2), None))
    return llama_layer(patch, "own")


def with_forward(forward):
    return lambda patch: type("Layer", (nn.Module,), {"forward": forward})()


def imports_relatively(self, x):
    from .test_own_code import USAGE as usage

    usage.add_(x.detach().abs().mean())
    return x.tanh()


@singledispatch
def by_kind(x):
    return x


by_kind.register(torch.Tensor, lambda x: noted(x))


class Decorator:
    def __init__(self, function):
        self.__wrapped__ = function

    def __get__(self, instance, owner=None):
        return partial(self.__wrapped__, instance)


ROUTES = {
    "patched class": patched_class,
    "overridden helper": overridden_helper,
    "patched global": patched_global,
    "registered attention": registered_attention,
    "relative import": with_forward(imports_relatively),
    "singledispatch": with_forward(lambda self, x: by_kind(x)),
    "partialmethod": with_forward(partialmethod(lambda self, x, scale: noted(x * scale), scale=2)),
    "staticmethod": with_forward(staticmethod(noted)),
    "classmethod": with_forward(classmethod(lambda cls, x: noted(x))),
    "descriptor": with_forward(Decorator(lambda self, x: noted(x))),
}


def trained(layer, mode, before_step=lambda number: None):
    USAGE.zero_()
    model = nn.Sequential(nn.Linear(8, 8), layer)
    if mode is not None:
        ckconf.apply(model, {"rules": {"layer": {"match": {"name": "1"}, "mode": mode}}})
    for number in range(6):
        before_step(number)
        model(torch.randn(2, 6, 8)).sin().sum().backward()
    assert USAGE > 0
    return USAGE.clone(), model[0].weight.grad


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_any_route(route, mode, monkeypatch):
    found = []
    for each in (None, mode):
        torch.manual_seed(0)
        found.append(trained(route(monkeypatch), each))
    torch.testing.assert_close(*found)


def reads_a_late_global(self, x):
    if self.is_on:
        LATE.add_(x.detach().abs().mean())  # noqa: F821
    return x.tanh()


@pytest.mark.parametrize("change", ["a new global", "a new forward"])
def test_code_that_changes_between_steps(change, monkeypatch):
    def run(mode):
        def before_step(number):
            if number == 4 and change == "a new global":
                layer.is_on = True
                monkeypatch.setitem(globals(), "LATE", USAGE)
            elif number == 4:
                type(layer).forward = lambda self, x: noted(x)

        torch.manual_seed(0)
        monkeypatch.undo()
        layer = with_forward(reads_a_late_global)(monkeypatch)
        layer.is_on = False
        return trained(layer, mode, before_step)

    torch.testing.assert_close(run("full"), run(None))


LIBRARY = """
class Average:
    mean = 0.0

    def __call__(self, module, args, output):
        self.mean = 0.5 * self.mean + output.detach().abs().mean().item()
        return output * (1 + self.mean)

    def method(self, module, args, output):
        return self(module, args, output)

def collecting():
    features = []

    def hook(module, args, output):
        features.append(output.detach())
        return output * len(features)

    return hook

def counting(module, args, output):
    module.weight.calls = getattr(module.weight, "calls", 0) + 1
    return output * module.weight.calls
"""


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize("hook", ["Average()", "Average().method", "collecting()", "counting"])
def test_an_installed_librarys_hook_changes_its_state_once(hook, mode, monkeypatch):
    monkeypatch.setitem(sys.modules, "watching", library := ModuleType("watching"))
    library.__file__ = str(Path("site-packages", "watching.py"))
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))

    def run(mode):
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(8, 8), with_forward(staticmethod(noted))(monkeypatch))
        layer[0].register_forward_hook(eval(hook, vars(library)))
        return trained(layer, mode)

    torch.testing.assert_close(run(mode), run(None))


@pytest.fixture
def idle_thread():
    """As a progress bar has."""
    (thread := threading.Thread(target=(done := threading.Event()).wait)).start()
    yield
    done.set()
    thread.join()


GENERATORS = {
    "python": (lambda: random.seed(1), random.random),
    "numpy": (lambda: np.random.seed(1), np.random.rand),
    "torch": (lambda: torch.manual_seed(1), lambda: torch.rand(())),
}


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize(("reseed", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_block_that_leaves_a_generator_as_it_found_it(reseed, draw, mode, idle_thread):
    def forward(self, x):
        reseed()
        return (x * draw()).sin()

    def run(mode):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), with_forward(forward)(None), with_forward(forward)(None))
        if mode is not None:
            ckconf.apply(model, {"rules": {"layers": {"match": {"name": "[12]"}, "mode": mode}}})
        draws = []
        for _ in range(3):
            (model(torch.ones(2, 8)).sum() * draw()).backward()
            draws.append(float(draw()))
        return draws, model[0].weight.grad

    torch.testing.assert_close(run(mode), run(None))


def test_a_forward_that_adds_to_a_gradient_is_refused_beside_another_thread(idle_thread):
    class Hebbian(nn.Linear):
        def forward(self, x):
            self.weight.grad.add_(1)
            return noted(super().forward(x))

    (layer := Hebbian(8, 8)).weight.grad = torch.zeros(8, 8)
    with pytest.raises(ckconf.RecomputeError, match="changes the gradient of weight"):
        trained(layer, "full")
