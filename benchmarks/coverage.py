"""For each architecture: are `full` and `selective` exact, and does `full` hold more than its own switch?

python -m benchmarks.coverage             # goes on from where the last run stopped, then prints the totals
python -m benchmarks.coverage --again     # also repeats those that had a fault
python -m benchmarks.coverage T5ForConditionalGeneration timm/convnext
"""

import argparse
import copy
import gc
import json
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

import ckconf
from benchmarks.architectures import NotTiny, Tiny, build, causal_classes, timm_families, transformers_classes
from benchmarks.harness.rules import freeze_matrices
from ckconf.runtime.offload import host
from tests.offload.stand_ins import StandInLink

RESULTS = Path(__file__).parent / "results" / "coverage.jsonl"
POLICIES = ("full", "selective")
WEIGHTS, OPTIMIZER = "offload_weights", "offload_optimizer"  # examined when `--policies` names them
STEPS = 5  # a region checks itself in steps 1, 2 and 4, and takes its usual path in 3 and 5
MEMORY = ("peak", "held")
MOST_OVER_OWN = 1.02

Row = dict[str, Any]


def examine(name: str, policies: Sequence[str] = POLICIES) -> Row:
    """Each policy's verdict, and `full`'s memory over that of the model's own switch."""
    try:
        tiny = build(name)
    except NotTiny:
        return {"name": name}
    row: Row = {"name": name, "inputs": sorted(tiny.batch.keys() - {"labels"})}
    if others := [policy for policy in policies if policy not in (WEIGHTS, OPTIMIZER)]:
        expected = _train(copy.deepcopy(tiny.model), tiny)
        row |= {policy: _verdict(tiny, policy, expected) for policy in others}
    if WEIGHTS in policies:
        row[WEIGHTS] = _verdict_with_frozen_matrices(tiny)
    if OPTIMIZER in policies:
        row[OPTIMIZER] = _verdict_with_an_optimizer(tiny)
    return row | (_memory_over_own(tiny) if row.get("full") == "exact" else {})


def has_fault(row: Row) -> bool:
    is_inexact = any(row.get(policy, "exact") != "exact" for policy in (*POLICIES, WEIGHTS, OPTIMIZER))
    return is_inexact or any(row.get(key, 0) > MOST_OVER_OWN for key in MEMORY)


def _train(model: nn.Module, tiny: Tiny, *, updates: bool = False) -> list[Tensor]:
    """Each step's loss, gradients, buffers and random state."""
    results, optimizer = [], torch.optim.AdamW(model.parameters()) if updates else None
    for step in range(STEPS):
        torch.manual_seed(step)
        np.random.seed(step)  # speech models mask with it
        random.seed(step)
        model.zero_grad()
        loss = tiny.loss(model, tiny.batch)
        loss.backward()
        if optimizer is not None:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        gradients = [torch.empty(0) if each.grad is None else each.grad for each in model.parameters()]
        results += [
            loss.detach(),
            *gradients,
            *(each.clone() for each in model.buffers()),
            torch.get_rng_state(),
        ]
    return results


def _equal(expected: list[Tensor], found: list[Tensor]) -> bool:
    return len(expected) == len(found) and all(
        a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
        for a, b in zip(expected, found, strict=True)
    )


def _verdict(tiny: Tiny, policy: Any, expected: list[Tensor], *, updates: bool = False) -> str:
    model = copy.deepcopy(tiny.model)
    try:
        ckconf.apply(model, policy)
        found = _train(model, tiny, updates=updates)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    if not any(region.calls for region in ckconf.runtime.regions(model)):
        return "no region ran"
    if _equal(expected, found):
        return "exact"
    return (
        "differs"
        if _equal(expected, _train(copy.deepcopy(tiny.model), tiny, updates=updates))
        else "differs with no policy too"
    )


def _verdict_with_frozen_matrices(tiny: Tiny) -> str:
    """The CPU stands in for a GPU, so each weight is really copied, and as late as its events allow."""
    freeze_matrices(model := copy.deepcopy(tiny.model))
    if not any(each.requires_grad for each in model.parameters()):
        next(model.parameters()).requires_grad_()
    tiny, link = tiny._replace(model=model), StandInLink()
    expected = _train(copy.deepcopy(model), tiny)
    with mock.patch.object(host, "link_for", lambda device: link):
        return _verdict(tiny, WEIGHTS, expected)


def _verdict_with_an_optimizer(tiny: Tiny) -> str:
    """Likewise, with every weight trained, and updated on the host."""
    expected, link = _train(copy.deepcopy(tiny.model), tiny, updates=True), StandInLink()
    with mock.patch.object(host, "link_for", lambda device: link):
        return _verdict(tiny, {"defaults": [WEIGHTS, OPTIMIZER]}, expected, updates=True)


def _memory_over_own(tiny: Tiny) -> Row:
    """Empty if the model has no checkpointing of its own that works.

    A tiny model's `peak` is much of it weights and gradients. What is `held` from forward to backward is
    what grows with a real one's depth and batch.
    """
    model: Any = copy.deepcopy(tiny.model)

    def loss(model: nn.Module, batch: Any) -> Tensor:
        torch.manual_seed(0)  # so that both drop the same layers
        np.random.seed(0)
        return tiny.loss(model, batch)

    step = ckconf.Step(tiny.batch, loss)
    try:
        if hasattr(model, "set_grad_checkpointing"):
            model.set_grad_checkpointing()
        else:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with _random_state_uncounted():
            own = ckconf.measure(model, step)
    except Exception:
        return {}
    ckconf.apply(model, "full")
    with _random_state_uncounted():  # the switch stays on outside the blocks
        full = ckconf.measure(model, step)
    return {
        "peak": round(full.peak_bytes / own.peak_bytes, 3),
        "held": round(full.activation_bytes / own.activation_bytes, 3),
    }


@contextmanager
def _random_state_uncounted() -> Iterator[None]:
    """torch's checkpoint holds 5 KB of it for each call, which in a tiny model would flatter ckconf."""
    generator = torch.default_generator
    with (
        mock.patch("torch.get_rng_state", generator.clone_state),
        mock.patch("torch.set_rng_state", lambda saved: generator.set_state(saved.get_state())),
    ):
        yield


def summary(rows: list[Row]) -> str:
    exactness = "library | tried | built | `full` exact | `selective` exact"
    lines = [f"| {exactness} | own switch | peak within 2% | held within 2% |", "| --- " * 8 + "|"]
    for library, is_timm in (("transformers", False), ("timm", True)):
        tried = [row for row in rows if row["name"].startswith("timm/") == is_timm]
        built = [row for row in tried if "inputs" in row or has_fault(row)]
        exact = [sum(row.get(policy) == "exact" for row in built) for policy in POLICIES]
        compared = [row for row in built if "peak" in row]
        within = [sum(row[key] <= MOST_OVER_OWN for row in compared) for key in MEMORY]
        counts = [len(tried), len(built), *exact, len(compared), *within]
        lines.append(f"| {library} | {' | '.join(map(str, counts))} |")
    for key in (WEIGHTS, OPTIMIZER):
        if verdicts := [row[key] for row in rows if key in row]:
            lines.append(
                f"`{key}` is exact in {verdicts.count('exact')} of the {len(verdicts)} that it has met"
            )
    return "\n".join([*lines, *(json.dumps(row) for row in rows if has_fault(row))])


def _read(path: Path) -> dict[str, Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def _record(row: Row, path: Path) -> None:
    with FileLock(Path(tempfile.gettempdir()) / "ckconf-coverage.lock"):
        rows = _read(path) | {row["name"]: row}
        draft = path.with_suffix(".tmp")
        draft.write_text("".join(f"{json.dumps(rows[name])}\n" for name in sorted(rows)))
        draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="examine these again, and no others")
    parser.add_argument("--again", action="store_true", help="also repeat those that had a fault")
    parser.add_argument("--policies", nargs="+", default=POLICIES, help="leave the others' results alone")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no model after this long")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to go on from")
    parser.add_argument(
        "--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="be process I of N, from 0"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    warnings.simplefilter("ignore")
    rows = _read(options.results)
    everything = list(dict.fromkeys([*causal_classes(), *transformers_classes(), *timm_families()]))
    random.Random(0).shuffle(everything)  # so that a part of the sweep is a sample of the whole
    index, shards = options.shard
    waiting = [
        name
        for name in everything[index::shards]
        if name not in rows
        or ("inputs" in rows[name] and not rows[name].keys() >= set(options.policies))
        or (options.again and has_fault(rows[name]))
    ]
    for name in options.names or waiting:
        if time.monotonic() > deadline:
            break
        print(name, file=sys.stderr)
        redone = {*options.policies, *(MEMORY if "full" in options.policies else ())}
        kept = {key: value for key, value in rows.get(name, {"name": name}).items() if key not in redone}
        _record(kept | dict.fromkeys(options.policies, "the process ended"), options.results)
        _record(kept | examine(name, options.policies), options.results)
        gc.collect()
        gc.freeze()  # the modules that it imported, which would slow each later collection
    rows = _read(options.results)
    print(summary(list(rows.values())))
    print(f"{len(set(everything) - rows.keys())} are still to be examined")


if __name__ == "__main__":
    main()
