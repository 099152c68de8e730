"""Compare estimates for a card with torch's CUDA allocator, and update the tables in docs/accuracy.md.

Run it on a GPU, or under `tests/cuda_stub/run`. Each figure is saved as it comes, and a run works out only
those that are missing, so it can be interrupted.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

import ckconf
from benchmarks import saved
from benchmarks.card_models import FITTED, HELD_OUT, MODELS, build
from benchmarks.publish import ROOT, markdown, rewrite
from tests import cuda_stub
from tests.memory import cuda_truth

# The built-in `policy` has the very rules of `full`.
POLICIES = [
    "none",
    "full",
    "selective",
    "every_other",
    "sqrt",
    "nested",
    "offload",
    "disk",
    "chunked_loss",
    "long_context",
]
ALLOCATORS = {"default": "expandable_segments:False", "expandable": "expandable_segments:True"}
_ROOMY = 2**40

Row = dict[str, Any]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cards", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--policies", nargs="*", default=POLICIES)
    parser.add_argument(
        "--edge", action="store_true", help="check `fits` near the least capacity that trains"
    )
    parser.add_argument("--allocator", choices=ALLOCATORS, default="default")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no step after this long")
    parser.add_argument(
        "--redo", nargs="?", const="all", choices=["all", "estimates"], help="work out saved figures again"
    )
    parser.add_argument("--output", type=Path, help="put the results here, and leave docs/ alone")
    arguments = parser.parse_args()
    if arguments.models and not torch.cuda.is_available():
        parser.error("it needs a GPU, or tests/cuda_stub/run")
    if arguments.edge and not cuda_stub.is_active():
        parser.error("--edge needs tests/cuda_stub/run, whose capacity can be set")
    return arguments


def _device() -> str:
    """Names the file of results."""
    if cuda_stub.is_active():
        return "stub, sm{}{}".format(*torch.cuda.get_device_capability())
    return torch.cuda.get_device_name()


def _estimate(model: str, policy: str, allocator: str) -> ckconf.memory.Estimate:
    """As a laptop would make it: from the meta device, with only the card's row of data."""
    return ckconf.estimate(*build(model, "meta"), policy, target="cuda", allocator=ALLOCATORS[allocator])


def _peaks(model: str, policy: str, allocator: str, earlier: Row) -> Row:
    try:
        estimate = _estimate(model, policy, allocator)
    except ckconf.PolicyError as error:  # as for a model with no head
        return {"refused": str(error)}
    row = earlier | {"estimated": [estimate.peak_bytes, estimate.reserved_bytes]}
    with suppress(torch.OutOfMemoryError):
        row["measured"] = row.get("measured") or cuda_truth.train(partial(build, model, "cuda"), policy)
    return row


def _edge(model: str, policy: str, allocator: str) -> Row:
    """Trains at the least capacity that `fits` allows, a little above, and so far below that it must fail."""
    estimate = _estimate(model, policy, allocator)
    least = estimate.least_capacity(_ROOMY)
    pairs = []
    for capacity in (int(least / 1.05), least, int(least * 1.015)):
        with cuda_stub.capacity(capacity):
            trains = cuda_truth.trains(partial(build, model, "cuda"), policy)
        pairs.append({"capacity": capacity, "fits": estimate.fits_in(capacity), "trains": trains})
    return {"pairs": pairs}


def _fill(path: Path, arguments: argparse.Namespace) -> None:
    rows, stop = saved.load(path), time.monotonic() + arguments.seconds
    rows["machine"] = f"{_device()}, torch {torch.__version__.partition('+')[0]}"
    kind = "edge" if arguments.edge else "peaks"
    for policy, model in product(arguments.policies, arguments.models):
        key = "|".join([kind, model, policy, arguments.allocator])
        if (key not in rows or arguments.redo) and time.monotonic() < stop:
            step = model, policy, arguments.allocator
            earlier = rows.get(key, {}) if arguments.redo == "estimates" else {}
            rows[key] = _edge(*step) if arguments.edge else _peaks(*step, earlier)
            saved.save(path, rows)
            print(key, _errors(rows[key]) or rows[key], file=sys.stderr, flush=True)


def _errors(row: Row) -> list[float]:
    """Of the allocated and the reserved bytes."""
    return [
        ours / real - 1 for ours, real in zip(row.get("estimated", ()), row.get("measured", ()), strict=False)
    ]


def _rows(files: list[Row], kind: str) -> Iterator[tuple[str, Row]]:
    for key, row in (item for each in files for item in each.items()):
        if key.startswith(f"{kind}|"):
            yield key.split("|")[1], row


def _accuracy(files: list[Row]) -> str:
    errors = [(model, _errors(row)) for model, row in _rows(files, "peaks") if "measured" in row]
    groups: dict[str, Any] = {}
    for title, models in {"**fitted**": FITTED, "**held out**": HELD_OUT}.items():
        groups |= {model: [model] for model in models} | {title: models}

    def summary(found: list[list[float]]) -> Iterator[str]:
        for column in zip(*found, strict=True):
            yield from (f"{median(map(abs, column)):.2%}", f"{max(column, key=abs):+z.2%}")

    chosen = {title: [pair for model, pair in errors if model in models] for title, models in groups.items()}
    header = ["model", "steps", "allocated: median", "worst", "reserved: median", "worst"]
    return markdown(
        header, ([title, len(found), *summary(found)] for title, found in chosen.items() if found)
    )


def _verdicts(files: list[Row]) -> str:
    steps = [row["pairs"] for _, row in _rows(files, "edge")]
    pairs = [pair for step in steps for pair in step]
    counts = [
        [fits, *(sum((p["fits"], p["trains"]) == (fits, trains) for p in pairs) for trains in (True, False))]
        for fits in (True, False)
    ]
    return (
        f"{len(pairs)} pairs of step and capacity, from {len(steps)} steps:\n\n"
        f"{markdown(['`fits`', 'trained', 'ran out of memory'], counts)}\n\n"
        f"Steps that trained though 5% more did not `fit`: {sum(s[0]['trains'] for s in steps)}."
    )


def tables(paths: list[Path]) -> dict[str, str]:
    files = [saved.load(path) for path in paths]
    machines = "; ".join(each["machine"] for each in files)
    return {"accuracy": f"Measured on: {machines}.\n\n{_accuracy(files)}", "fits": _verdicts(files)}


def main() -> None:
    arguments = _arguments()
    torch.set_num_threads(1)
    directory = (arguments.output or ROOT / "benchmarks" / "results") / "cards"
    if arguments.models:
        cuda_truth.set_allocator(ALLOCATORS[arguments.allocator])
        _fill(directory / f"{_device().replace(', ', '-').replace(' ', '-')}.json", arguments)
    under_stub = sorted(directory.glob("stub-*.json"))
    on_gpus = sorted(set(directory.glob("*.json")) - set(under_stub))
    sections = {f"stub {name}": text for name, text in tables(under_stub).items()} if under_stub else {}
    sections |= {"gpu accuracy": tables(on_gpus)["accuracy"]} if on_gpus else {}
    print(*sections.values(), sep="\n\n")
    if arguments.output is None:
        rewrite(ROOT / "docs" / "accuracy.md", sections)


if __name__ == "__main__":
    main()
