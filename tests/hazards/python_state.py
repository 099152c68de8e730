"""Python's state that changes between forward and backward, or that forward changes."""

import random
import threading
import weakref
from collections import defaultdict, deque
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tests.hazards.case import ROWS, Case, D, Does, Net, case, data, large_step, mlp, numbered, plain_step


@case
def eval_before_backward():
    def step(model):
        loss = model.train()(data())
        with torch.no_grad():
            validation = model.eval()(data(seed=1))
        loss.backward()
        return {"loss": loss, "validation": validation, "modes": {m.training for m in model.modules()}}

    note = "the model is in eval mode by the time backward runs"
    return Case(Net(mlp(nn.Dropout(0.5))), "block", step, note)


class Tempered(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return x / self.config.temperature


@case
def attribute_changed():
    config = SimpleNamespace(temperature=2.0)

    def step(model):
        loss = model(data())
        config.temperature *= 0.5
        loss.backward()
        return {"loss": loss, "temperature": config.temperature}

    note = "a plain number on the module's config object is annealed before backward"
    return Case(Net(mlp(Tempered(config))), "block", step, note)


class ReadsContext(nn.Module):
    context = threading.local()

    def forward(self, x):
        return x * getattr(self.context, "strength", 1.0)


@case
def thread_local_context():
    def call(block, h):
        ReadsContext.context.strength = 0.25
        try:
            return block(h)
        finally:
            del ReadsContext.context.strength

    note = "forward reads a thread-local setting that exists only during the outer forward"
    return Case(Net(mlp(ReadsContext()), call), "block", plain_step, note)


class Slotted:
    __slots__ = ("scale",)


class Bookkeeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = np.zeros(2)
        self.recent = deque(maxlen=2)
        self.by_size = defaultdict(int)
        self.settings = Slotted()
        self.settings.scale = 1.0
        self.draws = np.random.default_rng(3), random.Random(4)

    def forward(self, x):
        self.counts += 1
        self.recent.append(x.detach().mean())
        self.by_size[len(x)] += 1
        self.settings.scale *= 0.9
        noise = self.draws[0].normal() + self.draws[1].random() + np.random.randn()
        scale = float(self.counts[0]) * self.by_size[len(x)] * self.settings.scale + noise
        return (x * scale + sum(self.recent)).tanh()


@case
def python_containers():
    keeper = Bookkeeper()

    def step(model):
        state = [keeper.counts, list(keeper.recent), keeper.by_size, keeper.settings.scale]
        return {**plain_step(model), "state": state, "draw": keeper.draws[1].getstate()}

    return Case(Net(mlp(keeper)), "block", step, "state in an array, a deque, slots and private generators")


@case
def attribute_replaced_and_read_late():
    def remember(self, x):
        self.calls += 1
        y = x + self.latest.mean(0) if self.calls == 3 else x
        self.latest = x.detach() * self.latest.ndim
        return y

    layer = Does(remember, calls=0)
    layer.latest = torch.ones(ROWS, D)
    return Case(Net(mlp(layer)), "block", large_step, "the earlier calls did without its old value")


NESTING = {"depth": 0}


class Nested(nn.Sequential):
    def forward(self, x):
        NESTING["depth"] += 1
        x = x + super().forward(x) / NESTING["depth"] ** 0.5
        NESTING["depth"] -= 1
        return x


@case
def global_raised_and_lowered():
    NESTING["depth"] = 0
    note = "there is no `finally`, so a replay that stops early leaves the global raised"
    return Case(Net(Nested(*mlp())), "block", lambda model: [plain_step(model), NESTING], note)


STRENGTH = {"now": 1.0}


class Strengthened(nn.Module):
    def forward(self, x):
        return x * STRENGTH["now"]


@case
def extra_pass_under_a_global_now_and_then():
    def step(model, number):
        loss = model(data())
        if number % 5 == 0:
            STRENGTH["now"] = 0.5
            loss = loss + model(data(seed=1))
            STRENGTH["now"] = 1.0
        loss.backward()
        return loss

    STRENGTH["now"] = 1.0
    note = "a schedule of checks at powers of two meets no such step"
    return Case(Net(mlp(Strengthened())), "block", numbered(step), note, steps=10)


@case
def two_forwards_under_two_configs():
    config = SimpleNamespace(temperature=1.0)

    def step(model):
        loss = 0
        for config.temperature in (1.0, 2.0):
            loss = loss + model(data(2, 9, D))
        loss.backward()
        return loss

    return Case(Net(mlp(Tempered(config))), "block", step, "each call is recomputed with its own value")


class Adapter(nn.Module):
    """Takes over a layer's `forward`, as trainers of diffusion models do. It is no part of that layer."""

    def __init__(self, layer, bind):
        super().__init__()
        self.low_rank = nn.Sequential(nn.Linear(D, 2), nn.Linear(2, D))
        self.multiplier = 1.0
        self.original, layer.forward = layer.forward, bind(self)

    def forward(self, x):
        return self.original(x) + self.multiplier * self.low_rank(x)


def taken_over(bind):
    def step(model, number):
        model.adapter.multiplier = -1.0 if number == 5 else 1.0
        loss = model(data())
        model.adapter.multiplier = 1.0
        loss.backward()
        return loss

    model = Net(mlp().requires_grad_(False))
    model.adapter = Adapter(model.block[0], bind)
    return Case(model, "block", numbered(step), "the multiplier is flipped for one late forward", steps=6)


@case
def forward_taken_over_by_a_method():
    return taken_over(lambda adapter: adapter.forward)


@case
def forward_taken_over_by_a_partial():
    return taken_over(lambda adapter: partial(Adapter.forward, adapter))


@case
def forward_taken_over_by_a_closure():
    return taken_over(lambda adapter: lambda x: adapter(x))


class LooksItsWeightsUpOnce(nn.Linear):
    @cache  # noqa: B019
    def weights(self):
        return [self.weight, self.bias]

    def forward(self, x):
        return nn.functional.linear(x, *self.weights())


@case
def weights_kept_by_a_cached_method():
    note = "the cache keeps whatever stands in for them in the first call"
    return Case(Net(mlp(LooksItsWeightsUpOnce(D, D))), "block", plain_step, note)


TRANSPOSED = WeakIdKeyDictionary()


class KeepsAViewOutside(nn.Linear):
    def forward(self, x):
        return x @ TRANSPOSED.setdefault(self, self.weight.t()) + self.bias


@case
def view_of_a_weight_in_a_weak_table():
    def step(model):
        TRANSPOSED.clear()
        return plain_step(model)

    return Case(Net(mlp(KeepsAViewOutside(D, D))), "block", step, "the table must not keep a stand-in's view")


@case
def attributes_on_tensors():
    def count(self, x):
        self.table.calls += 1
        setattr(self.scale, "calls", getattr(self.scale, "calls", 0) + 1)  # noqa: B010
        return x * self.scale * (self.table.calls + self.scale.calls)

    block = mlp(layer := Does(count, table=torch.zeros(1), scale=nn.Parameter(torch.full((D,), 0.1))))
    layer.table.calls = 0
    return Case(Net(block), "block", plain_step, "the counts hang on a buffer and on a parameter")


@case
def parent_behind_a_proxy():
    def count(self, x):
        self.parent.calls += 1
        self.parent.seen.add_(1)
        return x.sin()

    model = Net(mlp(layer := Does(count)))
    model.tally = Does(None, seen=torch.zeros(()), calls=0)
    vars(layer)["parent"] = weakref.proxy(model.tally)  # assigning would register it
    return Case(model, "block", plain_step, "only a weak proxy leads to the buffer")


@case
def subclass_of_an_array():
    def count(self, x):
        self.calls[0] += 1
        return x * (1 / float(self.calls[0]))

    return Case(Net(mlp(Does(count, calls=np.ma.zeros(1)))), "block", plain_step, "it is no plain ndarray")
