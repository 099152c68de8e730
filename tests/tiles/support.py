import copy
import warnings

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ckconf
from benchmarks import harness

WIDTH, VOCAB = 8, 101
SHAPE = (3, 14)


def chunked(rows=5, **match):
    return {"rules": {"head": {"match": match or {"role": "head"}, "mode": "chunked_loss", "rows": rows}}}


def tiled(rows=5, name="mlp", **keys):
    return {"rules": {"mlp": {"match": {"name": name}, "mode": "tiled", "rows": rows, **keys}}}


class Tiny(nn.Module):
    def __init__(self, bias=True, tied=False, mlp=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.mlp = mlp or nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB, bias=bias)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.offset = nn.Parameter(torch.randn(VOCAB))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mlp(self.embed(tokens)))


def tokens(shape=SHAPE, seed=1):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def with_policy(model, policy):
    other = copy.deepcopy(model)
    return other, ckconf.apply(other, policy)


class Watch(TorchDispatchMode):
    """Sees the most rows of any result with `width` columns, and the rows of each matmul of that width."""

    def __init__(self, width=VOCAB, weights=()):
        super().__init__()
        self.width, self.row_counts, self.flops = width, [], 0
        self._weights = {each.numel() for each in weights}

    @property
    def most_rows(self):
        return max(self.row_counts, default=0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and self.width in tensor.shape and not tensor.is_meta:
                size = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
                if size not in self._weights:
                    self.row_counts.append(size // self.width)
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            left, right = args[-2:]
            if self.width in (*left.shape, *right.shape):
                self.flops += left.numel() * right.shape[1]
        return result


def outcome(model, loss):
    """The harness's record of one step from a fixed seed."""

    def step(model):
        model.zero_grad()
        value = loss(model)
        value.backward()
        return value

    harness.seed(7)
    with warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning):
        return harness.observe_step(model, step)


def assert_same(found, expected, rounding=1e-10):
    """These models are in float64."""
    harness.assert_same(found, expected, rounding)
