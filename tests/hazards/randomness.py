"""Draws from every kind of generator."""

import random
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.hazards.case import Case, D, Does, Net, around, case, large_step, mlp, numbered, plain_step


@case
def dropout():
    model = Net(mlp(nn.Dropout(0.5)), lambda block, h: F.dropout(block(h), 0.25))
    note = "recomputation must draw the same mask and leave the global RNG where it was"
    return Case(model, "block", plain_step, note)


class PrivateNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(7)

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator)


@case
def own_generator():
    noise = PrivateNoise()

    def step(model):
        return {**plain_step(model), "generator": noise.generator.get_state()}

    note = "the noise comes from a torch.Generator that the module owns"
    return Case(Net(mlp(noise)), "block", step, note)


class LayerDrop(nn.Module):
    """Skips one layer chosen by ``random`` and damps the others by a numpy draw."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        skipped = random.randrange(len(self.layers))
        for index, layer in enumerate(self.layers):
            if index != skipped:
                x = x + layer(x) * float(np.random.uniform(0.5, 1.0))
        return x


@case
def python_numpy_random():
    note = "control flow and scales come from the global python and numpy RNGs"
    return Case(Net(LayerDrop()), "block", plain_step, note)


@case
def rrelu():
    block = nn.Sequential(nn.Linear(D, D), nn.RReLU())
    note = "the last op saves its noise tensor before filling it, so stopping early skips the fill"
    return Case(Net(block), "block", plain_step, note)


@case
def lazy_linear():
    note = "weight initialisation draws from the RNG in the first forward only, ahead of a dropout"
    return Case(Net(mlp(nn.LazyLinear(D), nn.Dropout(0.5))), "block", plain_step, note)


@case
def reseeded_inside():
    def noise(self, x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.calls)
            fixed = torch.rand_like(x)
        self.calls += 1
        chosen = torch.multinomial(x.detach().softmax(1), 2)
        return F.gumbel_softmax(x * fixed, hard=True)[torch.randperm(len(x))] * x.gather(1, chosen[:, :1])

    return around(noise, "seeds, permutations and samples", calls=0)


@case
def rrelu_first_reached_late():
    def late(self, x):
        self.calls += 1
        return F.rrelu(x, training=True) if self.calls > 2 else x.tanh()

    block = nn.Sequential(nn.Linear(D, D), Does(late, calls=0))
    return Case(
        Net(block), "block", large_step, "the first steps do not show the op that fills what it saved"
    )


@case
def dropout_switched_on_late():
    def step(model, number):
        model.block[1].config = SimpleNamespace(rate=0.3 if number > 3 else 0.0)
        return plain_step(model, 2, 9, D)

    block = mlp(Does(lambda self, x: F.dropout(x, self.config.rate)))
    return Case(Net(block), "block", numbered(step), "the first calls draw nothing", steps=6)


@case
def dropout_on_a_forked_generator():
    def apply(self, x):
        with torch.random.fork_rng():
            first = F.dropout(x, 0.3)
        return first + F.dropout(x.tanh(), 0.3)

    return around(apply, "both draw one mask, and the generator shows only the second")


@case
def method_of_an_own_generator():
    def scaled(self, x):
        return x * self.draw(0.5, 1.0)

    return around(scaled, "only a bound method leads to the generator", draw=random.Random(0).uniform)


@case
def global_generators_seeded_and_put_back():
    def seeded(self, x):
        states = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(0)
        x = (x * random.uniform(0.5, 1) * np.random.uniform(0.5, 1)).sin()
        random.setstate(states[0])
        np.random.set_state(states[1])
        return x

    def call(block, h):
        return block(h) * random.uniform(0.5, 1) * np.random.uniform(0.5, 1)

    block = nn.Sequential(nn.Linear(D, D), Does(seeded))
    return Case(Net(block, call), "block", large_step, "a replay that stops early would leave them seeded")
