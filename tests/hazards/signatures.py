"""What goes into a region and what comes out of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tests.hazards.case import ROWS, Case, D, Does, Net, case, data, large_step, mlp, plain_step


class LowRankTuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(D, D).requires_grad_(False)
        self.down = nn.Linear(D, 2, bias=False)
        self.up = nn.Linear(2, D, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


@case
def frozen_input():
    def step(model):
        loss = model(torch.tensor([1, 4, 2, 0]))
        loss.backward()
        return {"loss": loss}

    model = Net(LowRankTuned())
    model.stem = nn.Embedding(5, D).requires_grad_(False)
    return Case(model, "block", step, "the region has trainable weights but no input requires grad")


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, extras, *, gate, power=1):
        left, (right, weight) = extras["pair"]
        return self.body(x + left * right * weight) * gate.sigmoid() ** power


@case
def keyword_and_nested_inputs():
    def call(block, h):
        return block(h, {"pair": [h.sin(), (h.cos(), 0.5)]}, gate=2 * h, power=2)

    note = "tensors that need gradients arrive by keyword and inside nested containers"
    return Case(Net(Fusion(), call), "block", plain_step, note)


class Moments(NamedTuple):
    mean: Tensor
    spread: Tensor


@dataclass
class Features:
    hidden: Tensor
    moments: Moments


class ManyOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.spare = nn.Linear(D, D)

    def forward(self, x):
        h = self.body(x)
        features = Features(h, Moments(h.mean(0), h.std(0)))
        return self.spare(h), features, {"peak": h.amax(0), "where": h.argmax(0)}, None, len(x)


@case
def structured_and_unused_outputs():
    def call(block, h):
        _unused, features, extra, nothing, rows = block(h)
        assert nothing is None
        return features.hidden * features.moments.spread + extra["peak"] / rows

    note = "dataclass, namedtuple, dict, None and int outputs; an unused one must leave grad None"
    return Case(Net(ManyOutputs(), call), "block", plain_step, note)


class DenseLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, features):
        return self.body(torch.stack(features).mean(0))


@case
def list_appended_later():
    def call(layers, h):
        features = [h]
        for layer in layers:
            features.append(layer(features))
        return sum(features)

    model = Net(nn.ModuleList(DenseLayer() for _ in range(3)), call)
    note = "the caller keeps appending to the list it passed in"
    return Case(model, r"block\.\d+", plain_step, note)


class KeyValueCache:
    def __init__(self):
        self.entries = []

    def extend(self, entry):
        self.entries.append(entry)
        return torch.cat(self.entries)


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(D, 3 * D)

    def forward(self, x, cache):
        query, entry = self.project(x).split([D, 2 * D], dim=1)
        keys, values = cache.extend(entry).chunk(2, dim=1)
        return (query @ keys.T).softmax(1) @ values


@case
def kv_cache():
    cache = KeyValueCache()

    def call(block, h):
        return torch.cat([block(chunk, cache) for chunk in h.chunk(2)])

    def step(model):
        cache.entries = []
        return {**plain_step(model), "cache": cache.entries}

    note = "forward grows a cache object passed as an argument, and later calls read it"
    return Case(Net(CachedAttention(), call), "block", step, note)


class GateWithAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(D, D)
        self.body = mlp()
        self.balance_loss = None

    def forward(self, x):
        weights = self.router(x).softmax(1)
        self.balance_loss = weights.mean(0).square().sum()
        return self.body(x) * weights


@case
def aux_loss_attribute():
    gate = GateWithAttribute()

    def step(model):
        loss = model(data()) + gate.balance_loss
        loss.backward()
        return {"loss": loss, "balance_loss": gate.balance_loss}

    note = "a loss term leaves the region through an attribute instead of the return value"
    return Case(Net(gate), "block", step, note)


@case
def attribute_on_an_input():
    def call(block, h):
        h.strength = 3
        return block(h)

    block = Does(lambda self, x: self.body(x * getattr(x, "strength", 1)), body=mlp())
    return Case(Net(block, call), "block", plain_step, "the caller tags the tensor that it passes")


class CacheLayer:
    def __init__(self):
        self.length, self.keys = 0, None


@case
def deep_cache():
    def attend(self, x, cache, place):
        own, next_one = cache[place], cache[place + 1]
        own.length += len(x)
        own.keys = x.sin() if own.keys is None else torch.cat([own.keys, x.sin()])
        return self.body(x + cache[0].keys.mean(0) * own.length / (1 + next_one.length) / ROWS)

    def call(block, h):
        cache = [CacheLayer() for _ in range(9)]
        for place in (0, 1, 2, 0):
            h = block(h, cache, place)
        return h

    return Case(Net(Does(attend, body=mlp()), call), "block", large_step, "its layers are noted in bulk")


@case
def distribution_as_an_argument():
    def call(block, h):
        return block(h, torch.distributions.Categorical(logits=h))

    block = Does(lambda self, x, prior: self.body(x * prior.probs), body=mlp())
    return Case(Net(block, call), "block", plain_step, "it computes `probs` once, and keeps it")
