"""Uses ckconf's features as if torch lacked one private name, for each name given, or else for all.

Prints a JSON object with what became of each feature. A name is absent only while ckconf is imported,
since a release that dropped it would have changed torch's own uses too.
"""

import json
import os
import sys
import warnings
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from unittest.mock import patch

import torch
from torch import nn

PACKAGES = ("api", "planner", "verification", "integrations", "cli")
RULES = {
    "full": {"match": {"name": "block"}, "mode": "full"},
    "selective": {"match": {"name": "block"}, "mode": "selective"},
    "reentrant": {"match": {"name": "block"}, "mode": "reentrant"},
    "offload": {"match": {"name": "block"}, "mode": "full", "offload": "disk"},
    "tiled": {"match": {"name": "block"}, "mode": "tiled", "rows": 8},
    "chunked_loss": {"match": {"name": "head"}, "mode": "chunked_loss", "rows": 8},
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 16)
        self.block = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.head = nn.Linear(16, 64)

    def forward(self, x):
        return nn.functional.cross_entropy(self.head(self.block(self.first(x))), torch.arange(len(x)))


def gradients(model):
    for _ in range(2):
        model(torch.linspace(-1, 1, 32 * 16).view(32, 16)).backward()
    return [weight.grad for weight in model.parameters()]


def use(feature):
    import ckconf

    model, step = Model(), ckconf.Step(torch.ones(32, 16), lambda model, x: model(x))
    if feature in RULES:
        ckconf.apply(model, {"rules": {"main": RULES[feature]}})
        torch.testing.assert_close(gradients(model), gradients(Model()))
    elif feature == "measure":
        ckconf.measure(model, step)
    else:
        ckconf.estimate(model, step, target=feature.removeprefix("estimate for "))


def outcome(feature):
    try:
        use(feature)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "works"


@contextmanager
def taken_away(path):
    home, _, name = path.rpartition(".")
    if home.startswith("torch.ops.aten"):  # which makes its attributes on demand
        name, kind, usual = path.split(".")[3], type(torch.ops.aten), type(torch.ops.aten).__getattr__
        vars(torch.ops.aten).pop(name, None)
        with patch.object(kind, "__getattr__", lambda ops, op: usual(ops, "gone" if op == name else op)):
            yield
        return
    owner = resolve_name(home)
    if not isinstance(owner, type | ModuleType):  # a method of a table or of the engine: that goes whole
        with taken_away(home):
            yield
        return
    value = getattr(owner, name)
    try:
        delattr(owner, name)
    except AttributeError:  # it is inherited from a C type, so it can only be covered up
        setattr(owner, name, Absent())
    is_module = path in sys.modules
    sys.modules.update({path: None} if is_module else {})
    yield
    sys.modules.update({path: value} if is_module else {})
    setattr(owner, name, value)


class Absent:
    def __get__(self, instance, owner):
        raise AttributeError


def import_ckconf():
    for package in PACKAGES:
        import_module(f"ckconf.{package}")


def without(path):
    later = []  # registering a kernel runs torch's own code, which has its names
    with patch.object(torch.library.Library, "impl", lambda *args: later.append(args)), taken_away(path):
        import_ckconf()
    for args in later:
        torch.library.Library.impl(*args)
    return {each: outcome(each) for each in (*RULES, "measure", "estimate for cpu", "estimate for h100")}


def private_names():
    import_ckconf()
    from ckconf._torch.missing import LOOKED_UP

    return sorted(path for path in LOOKED_UP if "._" in path)


def in_a_fork(function, *args):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            result = function(*args)
        except Exception as error:
            result = {"import": f"{type(error).__name__}: {error}"}
        with open(writer, "w") as pipe:
            json.dump(result, pipe)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Once, and not in each fork. These parts of torch also need the names as they are imported.
    for module in ("torch._dynamo", "torch.nn.attention.flex_attention", "torch.utils.flop_counter"):
        import_module(module)
    paths = sys.argv[1:] or in_a_fork(private_names)
    print(json.dumps({path: in_a_fork(without, path) for path in paths}))
