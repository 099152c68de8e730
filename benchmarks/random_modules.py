"""Random modules under `tiled` with `optional: true`, against the same modules with no policy.

    python -m benchmarks.random_modules 0 1000

Some of a module's ops mix rows, and some change at the fourth step. Every batch has another shape.
"""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ckconf
from benchmarks.harness import RULES, Places, Verdict, judge, observe_step, seed
from benchmarks.harness.holders import HOLDERS
from benchmarks.harness.sweeping import Tally, default_dtype, seeds

WIDTH, STEPS = 6, 5
Op = Callable[[Any, Tensor, Tensor, Any], Tensor]  # of the module, the last tensor, an earlier one, a level

STEADY: dict[str, Op] = {
    "first layer": lambda m, x, y, level: m.first(x),
    "second layer": lambda m, x, y, level: m.second(x),
    "flattened layer": lambda m, x, y, level: m.first(x.flatten(0, 1)).view_as(x),
    "weight": lambda m, x, y, level: x @ m.first.weight,
    "bias": lambda m, x, y, level: x * m.second.bias,
    "norm": lambda m, x, y, level: m.norm(x),
    "tanh": lambda m, x, y, level: x.tanh(),
    "gate": lambda m, x, y, level: F.silu(x) * y,
    "residual": lambda m, x, y, level: x + y,
    "softmax": lambda m, x, y, level: x.softmax(-1),
    "dropout": lambda m, x, y, level: F.dropout(x, 0.2),
    "noise": lambda m, x, y, level: x + torch.randn_like(x),
    "cumsum": lambda m, x, y, level: x.cumsum(-1),
    "roll": lambda m, x, y, level: x.roll(1, -1),
    "sort": lambda m, x, y, level: x.sort()[0],
    "in place": lambda m, x, y, level: (x * 1).relu_(),
    "times a constant": lambda m, x, y, level: x * y.detach(),
    "centre each row": lambda m, x, y, level: x - x.mean(-1, keepdim=True),
    "swap halves": lambda m, x, y, level: torch.cat(x.chunk(2, -1)[::-1], -1),
    "centre the tokens": lambda m, x, y, level: x - x.mean(1, keepdim=True),
    "over the peak": lambda m, x, y, level: x / (1 + x.abs().amax()),
    "flip the samples": lambda m, x, y, level: x.flip(0),
    "times the length": lambda m, x, y, level: x * x.shape[1],
}
CHANGING: dict[str, Op] = {
    "late dropout": lambda m, x, y, level: F.dropout(x, 0.3 * float(level)),
    "late tanh": lambda m, x, y, level: x.tanh() if level else x,
    "late layer": lambda m, x, y, level: (m.first if level else m.second)(x),
    "late centring": lambda m, x, y, level: x - x.mean(1, keepdim=True) if level else x,
    "late scale": lambda m, x, y, level: x * (1 + level),
}
OPS = STEADY | CHANGING
# What is left out gives another level on each read, so that `full` could not run it twice either.
STEADY_HOLDERS = [name for name in HOLDERS if name not in ("iterator", "generator")]


class Interpreter(nn.Module):
    def __init__(self, ops: list[tuple[str, int]], holder: str) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.holder = nn.LayerNorm(WIDTH), HOLDERS[holder]()
        self.ops = tuple((OPS[name], back) for name, back in ops)

    def forward(self, x: Tensor, argument: object) -> Tensor:
        made, level = [x], self.holder(argument)
        for op, back in self.ops:
            made.append(op(self, made[-1], made[-min(back, len(made))], level))
        return made[-1]


@dataclass(frozen=True)
class Program:
    """Each op has its name, and how far back among the tensors so far its second operand is."""

    seed: int
    ops: list[tuple[str, int]]
    holder: str
    rows: int
    shapes: list[tuple[int, int]]  # the samples and tokens of each step

    @staticmethod
    def drawn(number: int) -> "Program":
        draws = random.Random(number)
        tables = [CHANGING if draws.random() < 0.2 else STEADY for _ in range(draws.randint(1, 5))]
        ops = [(draws.choice(list(table)), draws.randint(1, 3)) for table in tables]
        holder = draws.choice(STEADY_HOLDERS) if CHANGING in tables else "attribute"
        shapes = [(draws.randint(1, 3), draws.randint(1, 6)) for _ in range(STEPS)]
        return Program(number, ops, holder, draws.randint(3, 8), shapes)

    def verdict(self) -> Verdict:
        policy = RULES["tiled-optional"].policy(Places(block="", part="1", head=""), self.rows)
        with default_dtype(torch.float64):
            return judge(list(self._steps(None)), self._steps(policy), 1e-8)

    def _steps(self, policy: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        seed(self.seed)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Interpreter(self.ops, self.holder))
        if policy:
            ckconf.apply(model, policy)

        def train(shape: tuple[int, int], level: int, model: Any) -> Tensor:
            model.zero_grad()
            output = model[1](model[0](torch.randn(*shape, WIDTH)), model[1].holder.set(level))
            output.backward(torch.randn(output.shape))
            return output

        for step, shape in enumerate(self.shapes, 1):
            yield observe_step(model, partial(train, shape, int(step > 3)))


def main() -> int:
    tally = Tally()
    for number in seeds(__doc__):
        program = Program.drawn(number)
        tally.add(number, program, "tiled", program.verdict())
    print(tally)
    return tally.has_faults


if __name__ == "__main__":
    sys.exit(main())
