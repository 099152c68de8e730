"""Random training runs that change as they go, under every rule of the harness and under none.

    python -m benchmarks.changing_runs 0 5000

Each seed ends as exact, refused, wrong or crashed. It is invalid if torch rejects it without a policy. Every
step is compared before the next begins, so a refusal counts only if no wrong step came before it.
"""

import logging
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ckconf
from benchmarks import changing_model
from benchmarks.changing_model import BLOCK_CHANGES, CLASSES, MLP_CHANGES, PLACES, WIDTH, Block, Mlp, Model
from benchmarks.harness import RULES, Rule, Verdict, copied, judge, observe_step, seed
from benchmarks.harness.holders import HOLDERS
from benchmarks.harness.rules import TILE_MODES, freeze_matrices
from benchmarks.harness.steering import STEERINGS, Steered
from benchmarks.harness.sweeping import Tally, default_dtype, seeds

STEPS = 6  # of which 1, 2 and 4 get the full check
ROWS = (24, 160, 200)  # on both sides of the size up to which tensors are simply copied
TILE_SHARE = 0.4  # of the rows that most batches have, so that there are three tiles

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
    "hook_inside_mlp",
]
LOSS_CHANGES = ["frozen_head", "no_token_selected", "z_loss", "hook_on_logits", "logits_whole", "logits_kept"]
CHANGES = BLOCK_CHANGES + MLP_CHANGES + LOOP_CHANGES + LOSS_CHANGES

# Each micro-batch has one forward or two, and then a backward.
MOMENTS = {
    "throughout": ("forward", "second forward", "backward"),
    "until backward": ("forward", "second forward"),
    "in backward": ("backward",),
    "in the first forward": ("forward",),
    "from the second forward": ("second forward", "backward"),
}


def share_of(key: str) -> float:
    """A rule's share of the runs. The tile modes and `reentrant` have few rules, and a disk is slow."""
    return (2 if RULES[key].modes <= TILE_MODES or key == "reentrant" else 1) * (0.3 if "disk" in key else 1)


@dataclass(frozen=True)
class Knob:
    """State that steers a layer: what holds it, what it does, and when its level is 1 rather than 0."""

    holder: str = "attribute"
    steering: str = "scale_inside"
    steps: range = range(0)
    microbatch: int | None = None  # None for all of them
    when: str = "throughout"

    @staticmethod
    def drawn(draws: random.Random, microbatches: int) -> "Knob":
        start = draws.randrange(STEPS)
        return Knob(
            draws.choice(list(HOLDERS)),
            draws.choice(list(STEERINGS)),
            draws.choice([range(start, start + 1), range(start, STEPS), range(start, STEPS, 2)]),
            draws.choice([None, draws.randrange(microbatches)]),
            draws.choice(list(MOMENTS)),
        )

    def parts_forwards(self, step: int) -> bool:
        """Whether the step needs two forwards, since the level changes between them."""
        moments = MOMENTS[self.when]
        return step in self.steps and ("forward" in moments) != ("second forward" in moments)

    def level(self, step: int, microbatch: int, moment: str) -> int:
        is_due = step in self.steps and self.microbatch in (None, microbatch)
        return int(is_due and moment in MOMENTS[self.when])


@dataclass(frozen=True, kw_only=True)
class Run:
    """`changes` has each one's name, its block, and the steps that it lasts for.

    `knobs` are by the number of a block, or for the "head", which is a plain `nn.Linear` if it has none.
    """

    rule: str
    seed: int = 0
    depth: int = 2
    changes: list[tuple[str, int, range]] = field(default_factory=list)
    knobs: dict[int | str, Knob] = field(default_factory=dict)
    microbatches: int = 1
    is_chained: bool = False
    dtype: torch.dtype = torch.float32

    @staticmethod
    def drawn(number: int) -> "Run":
        draws = random.Random(number)
        (key,) = draws.choices(list(RULES), [share_of(key) for key in RULES])
        depth = 2 if "group" in (RULES[key].block or ()) else draws.choice([1, 1, 1, 2])
        microbatches, changes = draws.choice([1, 1, 1, 2]), []
        for name in draws.sample(CHANGES, draws.randint(0, 5)):
            start = draws.randrange(STEPS)
            changes.append((name, draws.randrange(depth), range(start, start + draws.choice([1, 2, STEPS]))))
        has_rule = RULES[key].keys.keys()
        places: list[int | str] = [draws.randrange(depth)] if has_rule - {"head"} else []
        places += ["head"] * ("head" in has_rule)
        return Run(
            rule=key,
            seed=draws.getrandbits(32),
            depth=depth,
            changes=changes,
            knobs={place: Knob.drawn(draws, microbatches) for place in places if draws.random() < 0.7},
            microbatches=microbatches,
            is_chained=draws.random() < 0.25,
            dtype=draws.choice([torch.float32, torch.float64]),
        )

    def active(self, step: int, block: int | None = None) -> frozenset[str]:
        return frozenset(name for name, at, steps in self.changes if step in steps and block in (at, None))

    def verdict(self, tiled_steps: Counter[str] | None = None) -> Verdict:
        """`tiled_steps` is told in how many steps an "mlp" or the "head" went by tiles."""
        return self._verdict(RULES[self.rule], tiled_steps)

    def is_exact_without_tiles(self) -> bool:
        return self._verdict(RULES[self.rule].with_full_for_tiles()).kind == "exact"

    def _verdict(self, rule: Rule, tiled_steps: Counter[str] | None = None) -> Verdict:
        with (
            default_dtype(self.dtype),
            warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning),
        ):
            try:
                expected = list(Training(self).steps())
            except RuntimeError:
                return Verdict("invalid")
            training = Training(self, tiled_steps)
            if rule.offloads_weights:  # each step thaws them, or not, as it does without a policy
                freeze_matrices(training.model.blocks)
                freeze_matrices(training.model.head)
            ckconf.apply(training.model, rule.policy(PLACES, int(ROWS[1] * TILE_SHARE)))
            rounding = 1e-9 if self.dtype == torch.float64 else 2e-5
            return judge(expected, training.steps(), 0.0 if rule.is_bitwise else rounding)


class Training:
    """A run's model and its loop."""

    def __init__(self, run: Run, tiled_steps: Counter[str] | None = None) -> None:
        seed(run.seed)
        knobs = [run.knobs.get(place, Knob()) for place in range(run.depth)]
        blocks = [Block(Mlp(knob.holder, knob.steering), run.is_chained) for knob in knobs]
        knob = run.knobs.get("head")
        head = Steered(knob.holder, knob.steering, WIDTH, CLASSES) if knob else nn.Linear(WIDTH, CLASSES)
        self.run, self.model, self.step = run, Model(blocks, head), 0
        self.tiled_steps = Counter() if tiled_steps is None else tiled_steps
        self.holders = {place: (head if place == "head" else blocks[place].mlp).holder for place in run.knobs}
        self.levels: dict[int | str, int] = {}
        self.arguments: dict[int | str, object] = {}
        self.logits: Tensor | None = None

    def steps(self) -> Iterator[dict[str, Any]]:
        """Each step's record, which is taken where an optimizer would read the gradients."""
        optimizer = torch.optim.SGD(self.model.parameters(), 0.02)
        for self.step in range(STEPS):
            with logged_rows() as rows:
                record = observe_step(self.model, lambda _: self._accumulate())
            # Trials on a few rows are no tiles, and one call on all rows shows that a module ran whole.
            self.tiled_steps["mlp"] += max(rows, default=0) == int(ROWS[1] * TILE_SHARE)
            self.tiled_steps["head"] += type(self.logits) is not Tensor and not self._goes_whole()
            if "logits_kept" not in self.run.active(self.step):
                self.logits = None
            optimizer.step()
            yield {**record, "logits": copied(self.logits)}

    def _goes_whole(self) -> bool:
        return bool({"hook_on_logits", "logits_whole"} & self.run.active(self.step))

    def _accumulate(self) -> list[Tensor]:
        model, does = self.model, self.run.active(self.step).__contains__
        model.zero_grad()
        model.stem.requires_grad_(not does("frozen_stem"))
        model.head.requires_grad_(not does("frozen_head"))
        for place, block in enumerate(model.blocks):
            block.changes = block.mlp.changes = self.run.active(self.step, place)
            block.requires_grad_("frozen" not in block.changes).train("evaluating" not in block.changes)
        for _ in range(9 * does("idle_forwards") * (self.step % 3 == 0)):
            self._turn_knobs(0, "forward")
            self._loss()
        return [self._microbatch(number) for number in range(self.run.microbatches)]

    def _microbatch(self, number: int) -> Tensor:
        does = self.run.active(self.step).__contains__
        self._turn_knobs(number, "forward")
        loss = self._loss()
        if does("two_forwards") or any(knob.parts_forwards(self.step) for knob in self.run.knobs.values()):
            self._turn_knobs(number, "second forward")
            loss = loss + self._loss()
        self._turn_knobs(number, "backward")
        for remaining in range(does("two_backwards"), -1, -1) if loss.requires_grad else ():
            loss.backward(retain_graph=bool(remaining))
        return loss

    def _turn_knobs(self, microbatch: int, moment: str) -> None:
        for place, knob in self.run.knobs.items():
            level = knob.level(self.step, microbatch, moment)
            if self.levels.get(place) != level:
                self.levels[place], self.arguments[place] = level, self.holders[place].set(level)

    def _loss(self) -> Tensor:
        rows = ROWS[self.step % len(ROWS)] if "rows_vary" in self.run.active(self.step) else ROWS[1]
        x = self.model.stem(torch.randn(rows, WIDTH))
        side, losses = x * 2, []
        for place, block in enumerate(self.model.blocks):
            does = block.changes.__contains__
            if does("skipped"):
                continue
            block.loss = block.mlp.loss = None
            side = x if does("same_input_twice") else x[:1] if does("input_and_view") else side
            with penalised(block.mlp.up, losses) if does("hook_inside_mlp") else ExitStack():
                y, side, loss = block(x, side, self.arguments.get(place))
            x = x.add_(y) if does("residual_in_place") else y
            if does("overwrites_output"):
                x.mul_(0.7)
            losses += [each for each in (loss, block.loss, block.mlp.loss) if each is not None]
        return sum(losses, self._head_loss(x) + (side - 1).square().mean())

    def _head_loss(self, x: Tensor) -> Tensor:
        does, labels = self.run.active(self.step).__contains__, torch.randint(CLASSES, (len(x),))
        arguments = [self.arguments["head"]] if "head" in self.run.knobs else []
        self.logits = logits = self.model.head(x, *arguments)
        if does("hook_on_logits") and logits.requires_grad:
            logits.register_hook(changing_model.halved)
        if does("no_token_selected"):
            logits, labels = logits[labels < 0], labels[labels < 0]
        loss = F.cross_entropy(logits, labels, reduction="sum") / 16
        if does("z_loss"):
            loss = loss + 1e-3 * logits.logsumexp(-1).square().sum()
        return loss + 1e-2 * self.logits.norm() if does("logits_whole") else loss


@contextmanager
def penalised(layer: nn.Module, losses: list[Tensor]) -> Iterator[None]:
    """Adds a term to `losses` for each time that the layer's hook fires inside the block."""
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _, args, output: outputs.append(output)):
        yield
    losses += [output.square().mean() for output in outputs]


@contextmanager
def logged_rows() -> Iterator[list[int]]:
    """The rows of each input that an `Mlp` gets inside the block."""
    rows: list[int] = []

    def take(record: Any) -> bool:
        rows.extend(record.args)
        return False

    logger = logging.getLogger(changing_model.__name__)
    logger.setLevel(logging.DEBUG)
    logger.addFilter(take)
    try:
        yield rows
    finally:
        logger.removeFilter(take)


def main() -> int:
    tally, tiles = Tally(), {"tiled": Counter[str](), "chunked_loss": Counter[str]()}
    needless = []
    for number in seeds(__doc__):
        run, tiled_steps = Run.drawn(number), Counter[str]()
        verdict, modes = run.verdict(tiled_steps), RULES[run.rule].modes
        tally.add(number, run, "+".join(sorted(modes)), verdict)
        is_tile_refusal = verdict.kind == "refused" and modes & tiles.keys()
        if is_tile_refusal and "cannot be tiled" not in verdict.detail and run.is_exact_without_tiles():
            needless.append(number)
        for mode, layer in (("tiled", "mlp"), ("chunked_loss", "head")):
            if mode in modes and verdict.kind == "exact":
                count = tiled_steps[layer]
                tiles[mode].update(runs=1, some=int(count > 0), most=int(count > STEPS / 2))
    print(tally)
    for mode, counts in tiles.items():
        print(
            f"Of {counts['runs']} exact runs with {mode}, tiles ran in {counts['some']}, "
            f"and in most steps of {counts['most']}."
        )
    print(f"Refused with tiles, but exact with `full` in their place: {len(needless)}", needless[:20] or "")
    return tally.has_faults


if __name__ == "__main__":
    sys.exit(main())
