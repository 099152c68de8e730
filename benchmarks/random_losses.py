"""Random programs over the logits of two chunked heads, against the same programs with no policy.

    python -m benchmarks.random_losses 0 1500

A program is a few lines, each of which makes new logits from earlier ones or adds a term to the loss.
"""

import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ckconf
from benchmarks.harness import RULES, Places, Verdict, judge, observe_step, seed
from benchmarks.harness.sweeping import Tally, default_dtype, seeds

Line = Callable[[Tensor, Tensor, Tensor], Tensor]  # of some logits, other logits, and a trained scalar


def matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def labels(x: Tensor) -> Tensor:
    return torch.randint(x.shape[-1], x.shape[:-1])


def ban_first_word(x: Tensor, y: Tensor, t: Tensor) -> Tensor:
    x[..., 0] = -9
    return x


MAPS: dict[str, Line] = {
    "halve": lambda x, y, t: x / 2,
    "scale by the scalar": lambda x, y, t: x * t,
    "add a bias": lambda x, y, t: x + torch.randn(x.shape[-1]),
    "add noise": lambda x, y, t: x + torch.randn(x.shape),
    "weigh the rows": lambda x, y, t: x * torch.randn(*x.shape[:-1], 1),
    "soft cap": lambda x, y, t: x.tanh() * 3,
    "log_softmax": lambda x, y, t: x.log_softmax(-1),
    "softmax": lambda x, y, t: x.softmax(-1),
    "detach": lambda x, y, t: x.detach(),
    "data": lambda x, y, t: x.data,
    "clone": lambda x, y, t: x.clone(),
    "contiguous": lambda x, y, t: x.contiguous(),
    "all samples but one": lambda x, y, t: x[1:],
    "one sample": lambda x, y, t: x[:1],
    "shift the tokens": lambda x, y, t: x[..., 1:, :],
    "all words but one": lambda x, y, t: x[..., :-1],
    "every other word": lambda x, y, t: x[..., ::2],
    "add an axis": lambda x, y, t: x[None],
    "drop an axis": lambda x, y, t: x[0],
    "flatten": lambda x, y, t: x.flatten(0, -2),
    "swap the leading axes": lambda x, y, t: x.transpose(0, -2),
    "swap the last axes": lambda x, y, t: x.mT,
    "reverse the axes": lambda x, y, t: x.permute(*reversed(range(x.ndim))),
    "mask": lambda x, y, t: x[torch.randn(x.shape[:-1]) > 0.8],
    "pick words": lambda x, y, t: x[..., [2, 0, 0]],
    "shuffle": lambda x, y, t: x[torch.randperm(len(x))],
    "cumsum": lambda x, y, t: x.cumsum(-1),
    "halve in place": lambda x, y, t: x.div_(2),
    "add in place": lambda x, y, t: x.add_(y),
    "scale in place": lambda x, y, t: x.mul_(t),
    "fill in place": lambda x, y, t: x.masked_fill_(torch.randn(x.shape) > 1, -9),
    "clamp in place": lambda x, y, t: x.clamp_(-1, 1),
    "ban a word": ban_first_word,
    "subtract": lambda x, y, t: x - y,
    "times a constant": lambda x, y, t: x * y.detach(),
    "where": lambda x, y, t: torch.where(y > 0, x, 0.0),
    "rotate": lambda x, y, t: torch.cat([x[1:], x[:1]]),
    "restack": lambda x, y, t: torch.stack(x.unbind(), -2),
    "last chunk": lambda x, y, t: x.chunk(2)[-1],
    "differences": lambda x, y, t: x[1:] - x[:-1],
    "less the peak": lambda x, y, t: x - x.amax(-1, keepdim=True),
    "normalise": lambda x, y, t: x - x.logsumexp(-1, keepdim=True),
    "maximum": lambda x, y, t: torch.max(x, y),
    "flip": lambda x, y, t: x.flip(0),
    "dropout": lambda x, y, t: F.dropout(x),
    "times ones": lambda x, y, t: x * torch.ones_like(y),
}
TERMS: dict[str, Line] = {
    "cross-entropy": lambda x, y, t: F.cross_entropy(matrix(x), labels(x).view(-1)),
    "ignoring a class": lambda x, y, t: F.cross_entropy(
        matrix(x), labels(x).view(-1), ignore_index=0, reduction="sum"
    ),
    "weighted and smoothed": lambda x, y, t: F.cross_entropy(
        matrix(x), labels(x).view(-1), torch.randn(x.shape[-1]).exp(), label_smoothing=0.1
    ),
    "soft targets": lambda x, y, t: F.cross_entropy(matrix(x), matrix(y).softmax(-1)),
    "for each token": lambda x, y, t: F.cross_entropy(x.movedim(-1, 1), labels(x), reduction="none"),
    "nll": lambda x, y, t: F.nll_loss(matrix(x), labels(x).view(-1)),
    "kl": lambda x, y, t: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "mse": lambda x, y, t: F.mse_loss(x, y.expand_as(x) if x.shape != y.shape else y),
    "gather": lambda x, y, t: x.gather(-1, labels(x)[..., None]),
    "index": lambda x, y, t: matrix(x)[torch.arange(len(matrix(x))), labels(x).view(-1)],
    "logsumexp": lambda x, y, t: x.logsumexp(-1),
    "mean": lambda x, y, t: x.mean(),
    "sum of words": lambda x, y, t: x.sum(-1),
    "sum of two axes": lambda x, y, t: x.sum((0, -1)),
    "max": lambda x, y, t: x.max(-1)[0],
    "topk": lambda x, y, t: x.topk(2)[0],
    "var": lambda x, y, t: x.var(-1),
    "norm": lambda x, y, t: x.norm(),
    "argmax": lambda x, y, t: x.argmax(-1) * t,
}
STEPS = 3


@dataclass(frozen=True)
class Program:
    """Each line has its name, and how far back among the logits so far its two operands are."""

    seed: int
    lines: list[tuple[str, int, int]]
    rows: int
    heads: tuple[int, int]  # which head makes each of the first two logits
    is_frozen: bool  # the second head
    changes: bool  # the last step leaves out the first line

    @staticmethod
    def drawn(number: int) -> "Program":
        draws = random.Random(number)
        tables = [MAPS if draws.random() < 0.7 else TERMS for _ in range(draws.randint(1, 7))]
        lines = [
            (draws.choice(list(table)), draws.choice([1, 1, 1, 2, 3]), draws.randint(1, 3))
            for table in (*tables, TERMS)
        ]
        heads = draws.randrange(2), draws.randrange(2)
        return Program(number, lines, draws.randint(1, 5), heads, draws.random() < 0.5, draws.random() < 0.3)

    def verdict(self) -> Verdict:
        with default_dtype(torch.float64), warnings.catch_warnings(action="ignore"):
            try:
                expected = list(self._steps(None))
            except (RuntimeError, IndexError, ValueError, TypeError):
                return Verdict("invalid")
            policy = RULES["chunked_loss"].policy(Places(block="", part="", head=r"heads\.\d"), self.rows)
            return judge(expected, self._steps(policy), 1e-8)

    def _steps(self, policy: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        seed(self.seed)
        heads = nn.ModuleList([nn.Linear(6, 20), nn.Linear(6, 20).requires_grad_(not self.is_frozen)])
        model = nn.ModuleDict({"body": nn.Linear(6, 6), "heads": heads})
        model.scalar = nn.Parameter(torch.tensor(1.3))
        if policy:
            ckconf.apply(model, policy)
        for step in range(1, STEPS + 1):
            lines = self.lines[self.changes and step == STEPS :]
            yield observe_step(model, lambda model, lines=lines: self._step(model, lines))

    def _step(self, model: Any, lines: list[tuple[str, int, int]]) -> dict[str, Any]:
        model.zero_grad()
        made, terms = [model.heads[head](model.body(torch.randn(3, 4, 6))) for head in self.heads], []
        for name, *distances in lines:
            value = (MAPS | TERMS)[name](*(made[-min(back, len(made))] for back in distances), model.scalar)
            if name in MAPS:
                made.append(value)
            else:
                terms.append((value * torch.randn(value.shape)).sum())
        loss = torch.stack(terms).sum()
        if not loss.isfinite():
            raise ValueError("a mean of no rows, or a variance of one word")
        loss.backward()
        return {"terms": terms, "logits": made[-1]}


def main() -> int:
    tally = Tally()
    for number in seeds(__doc__):
        program = Program.drawn(number)
        tally.add(number, program, "chunked_loss", program.verdict())
    print(tally)
    return tally.has_faults


if __name__ == "__main__":
    sys.exit(main())
