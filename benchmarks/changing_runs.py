"""Random training runs that change as they go, with and without a policy.

    python -m benchmarks.changing_runs 0 5000

Each seed ends as exact, refused, wrong or crashed. It is invalid if autograd rejects it without a policy.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import ckconf

WIDTH, STEPS = 8, 7  # steps 1, 2 and 4 are checked, and the others are not
ROWS = (24, 160, 200)  # on both sides of the size up to which tensors are simply copied
MISSING = torch.tensor([-1e9])  # for a gradient that is None

# What a block does, and what the loop around it does, from some step to a later one.
BLOCK_CHANGES = [
    "loss_returned",
    "loss_in_attribute",
    "same_output_twice",
    "output_and_view",
    "input_returned",
    "overwrites_input",
    "writes_buffer",
    "replaces_attribute",
    "reads_attribute",
    "python_random",
    "dropout",
    "hook_on_input",
    "hook_on_output",
    "hook_on_weight",
]
LOOP_CHANGES = [
    "frozen",
    "frozen_stem",
    "evaluating",
    "same_input_twice",
    "input_and_view",
    "overwrites_output",
    "residual_in_place",
    "idle_forwards",
    "two_forwards",
    "two_backwards",
    "skipped",
    "rows_vary",
]
RULES: list[dict[str, Any]] = [
    {"mode": "full"},
    {"mode": "full", "group": 2},
    {"mode": "full", "offload": "cpu", "drop_output": True},
    {"mode": "selective"},
    {"mode": "selective", "keep": ["attention"], "group": 2},
    {"mode": "reentrant"},
    {"mode": "reentrant"},
]


class Block(nn.Module):
    def __init__(self, is_chained: bool) -> None:
        super().__init__()
        self.is_chained = is_chained  # its second output follows from its first, so it cannot be `reentrant`
        self.linear, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("memory", torch.randn(160, WIDTH))
        self.latest = torch.randn(160, WIDTH)
        self.changes: frozenset[str] = frozenset()
        self.loss: Tensor | None = None

    def forward(self, x: Tensor, side: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        does = self.changes.__contains__
        if does("hook_on_input") and x.requires_grad:
            x.register_hook(lambda gradient: None if gradient is None else gradient * 0.5)
        if does("hook_on_weight") and self.linear.bias.requires_grad:
            self.linear.bias.register_hook(lambda gradient: None if gradient is None else gradient * 0.9)
        if does("overwrites_input"):
            x.mul_(0.5)
        hidden = self.norm(self.linear((x + side).tanh())) + self.memory.mean(0)
        if does("writes_buffer"):
            self.memory.mul_(0.9)
        if does("reads_attribute"):
            hidden = hidden + self.latest.mean(0)
        if does("replaces_attribute"):
            self.latest = hidden.detach().sin()
        if does("python_random"):
            hidden = hidden * random.random()
        y = x + nn.functional.dropout(hidden.sin(), 0.2 * does("dropout"))
        if does("hook_on_output") and y.requires_grad:
            y.register_hook(lambda gradient: None if gradient is None else gradient.clamp(-1e-3, 1e-3))
        if does("loss_in_attribute"):
            self.loss = self.router(hidden).square().mean()
        loss = self.router(hidden.cos()).square().mean() if does("loss_returned") else None
        if does("same_output_twice"):
            return y, y, loss
        if does("output_and_view"):
            return y, y[:1], loss
        return y, side if does("input_returned") else (y if self.is_chained else hidden.tanh()) * 0.5, loss


@dataclass
class Run:
    """`changes` has each one's name, its block, and the steps that it lasts for."""

    seed: int
    depth: int
    rule: dict[str, Any]
    changes: list[tuple[str, int, range]]
    is_chained: bool

    @staticmethod
    def drawn(draws: random.Random) -> "Run":
        depth, changes = draws.randint(1, 2), []
        for name in draws.sample(BLOCK_CHANGES + LOOP_CHANGES, draws.randint(1, 5)):
            start = draws.randrange(STEPS)
            changes.append((name, draws.randrange(depth), range(start, start + draws.choice([1, 2, STEPS]))))
        return Run(draws.getrandbits(32), depth, draws.choice(RULES), changes, draws.random() < 0.25)

    def active(self, step: int, block: int | None = None) -> frozenset[str]:
        return frozenset(name for name, at, steps in self.changes if step in steps and block in (at, None))

    def train(self, *, with_policy: bool) -> list[Tensor]:
        """The loss, gradients, buffers and random state after each step, in one vector."""
        torch.manual_seed(self.seed)
        random.seed(self.seed)
        model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), *(Block(self.is_chained) for _ in range(self.depth))])
        if with_policy:
            ckconf.apply(model, {"rules": {"blocks": {"match": {"type": "Block"}, **self.rule}}})
        return [self._step(model, step) for step in range(STEPS)]

    def _step(self, model: Any, step: int) -> Tensor:
        does = self.active(step).__contains__
        model.zero_grad()
        model[0].requires_grad_(not does("frozen_stem"))
        for place, block in enumerate(model[1:]):
            block.changes = self.active(step, place)
            block.requires_grad_("frozen" not in block.changes).train("evaluating" not in block.changes)
        for _ in range(9 * does("idle_forwards") * (step % 3 == 0)):
            self._loss(model, step)
        loss = sum(self._loss(model, step) for _ in range(1 + does("two_forwards")))
        assert isinstance(loss, Tensor)
        for remaining in range(does("two_backwards"), -1, -1) if loss.requires_grad else ():
            loss.backward(retain_graph=bool(remaining))
        state = [
            loss,
            *(p.grad for p in model.parameters()),
            *model.buffers(),
            torch.rand(()) + random.random(),
        ]
        return torch.cat([MISSING if tensor is None else tensor.detach().flatten() for tensor in state])

    def _loss(self, model: Any, step: int) -> Tensor:
        rows = ROWS[step % len(ROWS)] if "rows_vary" in self.active(step) else ROWS[1]
        x = model[0](torch.randn(rows, WIDTH))
        side, losses = x * 2, []
        for block in model[1:]:
            does = block.changes.__contains__
            if does("skipped"):
                continue
            block.loss = None
            side = x if does("same_input_twice") else x[:1] if does("input_and_view") else side
            y, side, loss = block(x, side)
            x = x.add_(y) if does("residual_in_place") else y
            if does("overwrites_output"):
                x.mul_(0.7)
            losses += [each for each in (loss, block.loss) if each is not None]
        return sum(losses, x.square().mean() + (side - 1).square().mean())

    def verdict(self) -> str:
        try:
            expected = self.train(with_policy=False)
        except RuntimeError:
            return "invalid"
        try:
            with warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning):
                found = self.train(with_policy=True)
        except ckconf.RecomputeError as refusal:
            cause = re.sub(r"\. [A-Z].*", "", str(refusal).partition("exactly: ")[2])
            return f"refused under {self.rule['mode']}: {cause}"
        except Exception as error:
            return f"crashed: {error!r}"
        rounding = 1e-4 if self.rule["mode"] == "reentrant" else 0.0
        for step, (truth, state) in enumerate(zip(expected, found, strict=True), 1):
            if truth.shape != state.shape or not torch.allclose(state, truth, rounding, rounding / 10):
                return f"wrong at step {step}"
        return "exact"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    for seed in range(arguments.first, arguments.stop):
        run = Run.drawn(random.Random(seed))
        counts[verdict := run.verdict()] += 1
        if verdict.startswith(("wrong", "crashed")):
            print(f"seed {seed}: {verdict}: {run}", flush=True)
    for verdict, count in counts.most_common():
        print(f"{count:6} {verdict}")
    return any(verdict.startswith(("wrong", "crashed")) for verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
