"""Models as users would give them to model=custom."""

import itertools
from dataclasses import dataclass

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(self.norm(x)).tanh(), 0.1))


class Net(nn.Module):
    def __init__(self, block=Block, depth=3, width=16):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.Sequential(*(block(width) for _ in range(depth)))
        self.spare_head = nn.Linear(width, 1)

    def error(self, x, y):
        return (self.blocks(self.stem(x)) - y).square().mean()


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def pairs(rows):
    return [Pair(x := torch.randn(count, 16), x.roll(1, 1)) for count in rows]


def loss(model, batch):
    return model.error(batch.x, batch.y)


def regression(batch_size, depth=3):
    print("a factory may print")
    return Net(depth=depth), loss, pairs([32 * batch_size] * 4)


def lazy(meta):
    with torch.device("meta" if meta else "cpu"):
        return Net(), loss, pairs([256] * 2)


def growing():
    return Net(), loss, pairs([256, 128, 200, 8192])


def sized_by_rank(rank):
    return Net(), loss, pairs([256 * 32**rank] * 2)


def two_batches():
    return Net(), loss, iter(pairs([256] * 2))


def model_alone():
    return Net()


def bare_criterion():
    return Net(), nn.MSELoss(), pairs([256])


def unsized():
    return nn.LazyLinear(16), loss, pairs([256])


def broken():
    return {}["weights"]


_calls = itertools.count()


class Drifting(Block):
    """Reads a global counter, which no guard can put back."""

    def forward(self, x):
        return super().forward(x * (1 + next(_calls)))


def drifting():
    return Net(Drifting), loss, pairs([256])
