"""A small frozen stack with adapters, and ways to train it."""

import torch
from torch import nn

import ckconf
from benchmarks.harness import observe, seed
from ckconf.runtime import regions
from ckconf.runtime.residency.offloaded import Offloaded

WIDTH, VOCABULARY, DEPTH = 32, 96, 8
BLOCK_BYTES = 2 * WIDTH * 2 * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.mlp.requires_grad_(False)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    """`order` is that of the blocks in the next forward."""

    def __init__(self, depth=DEPTH, tied=True):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(False)
        if tied:
            self.head.weight = self.embedding.weight
        self.order = range(depth)

    def forward(self, ids):
        x = self.embedding(ids)
        for place in self.order:
            x = self.blocks[place](x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def stack(**options):
    seed()
    return Stack(**options)


def policy(store, *built_ins, **keys):
    rules = {name: {"offload_weights": store} for name in ("blocks", "embedding", "head")}
    rules["blocks"] |= keys
    return {"defaults": [*built_ins, "offload_weights"], "rules": rules}


def offloaded(store="disk", *built_ins, **keys):
    model = stack()
    ckconf.apply(model, policy(store, *built_ins, **keys))
    return model


def batch(device="cpu"):
    return (torch.arange(40).view(2, 20) * 7 % VOCABULARY).to(device)


def step(model):
    model.zero_grad()
    loss = model(batch())
    loss.backward()
    return loss


def trained(model, steps=3):
    seed()
    return observe(model, step, steps)


def away(model):
    """The names of the offloaded parameters."""
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, Offloaded)]


def pager_of(model):
    (pager,) = {region.pager for region in regions(model)} - {None}
    return pager


def bytes_on_device(model):
    return sum(part.nbytes for part in pager_of(model).parts if part.data is not None)
