"""What a hazard is, and the parts that most are built from."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness.observing import Step, strides_of

D = 8
ROUNDING, BF16_ROUNDING = 1e-5, 1e-2  # for the modes that may sum in another order
ROWS = 512  # small tensors are simply copied, and this many rows take the paths that real models do


@dataclass
class Case:
    model: "Net"
    target: str  # regex that fullmatches the dotted names of the submodules that get the rule
    step: Step  # one training step, backward included
    note: str
    steps: int = 4
    tile_rounding: float = ROUNDING  # tiles round each one's share of a gradient, which shows in 16 bits
    compiled_rounding: float = ROUNDING  # where a graph rounds more than tiles do


CASES: dict[str, Callable[[], Case]] = {}


def case(factory: Callable[[], Case]) -> Callable[[], Case]:
    """Register a factory under its own name."""
    assert factory.__name__ not in CASES
    CASES[factory.__name__] = factory
    return factory


def data(*shape: int, seed: int = 0) -> Tensor:
    """A fixed leaf tensor that requires grad. Leaves the global RNG alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (6, D), generator=generator).requires_grad_()


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape or (D,)))


def mlp(*middle: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(D, D), *middle, nn.Tanh(), nn.Linear(D, D))


class Does(nn.Module):
    """`function(self, x)` as a layer, with attributes; plain tensors among them become buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


class Net(nn.Module):
    """stem -> block -> head -> scalar loss. `call(block, h)` decides how the block is used."""

    def __init__(self, block: nn.Module, call: Callable[..., Tensor] | None = None):
        super().__init__()
        self.stem = nn.Linear(D, D)
        self.block = block
        self.head = nn.Linear(D, 2)
        self.call = call
        self.strides = None  # of the block's latest output

    def logits(self, x, *rest):
        h = self.stem(x)
        h = self.block(h, *rest) if self.call is None else self.call(self.block, h, *rest)
        self.strides = strides_of(h)
        return self.head(h)

    def forward(self, x, *rest):
        return self.logits(x, *rest).square().mean()


def plain_step(model: nn.Module, *shape: int) -> dict[str, Any]:
    x = data(*shape)
    loss = model(x)
    loss.backward()
    return {"loss": loss, "x.grad": x.grad}


def large_step(model: nn.Module) -> dict[str, Any]:
    return plain_step(model, ROWS, D)


def numbered(step: Callable[[nn.Module, int], Any]) -> Step:
    """A step that is told its number, from 1, and that starts with no gradients."""
    numbers = itertools.count(1)

    def run(model):
        model.zero_grad()
        return step(model, next(numbers))

    return run


def around(function, note, call=None, **attributes) -> Case:
    """A case whose block has `Does(function, **attributes)` in its middle."""
    return Case(Net(mlp(Does(function, **attributes)), call), "block", large_step, note)
