"""Compare the estimate with the allocator's peak, and bring the tables in docs/accuracy.md up to date.

Each figure is saved as it comes, and a run works out only those that are missing, so it can be interrupted.
"""

import argparse
import platform
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.estimate_models import ARCHITECTURES, CONVOLUTIONAL
from benchmarks.estimate_peaks import COLUMNS, PRECISIONS, Peaks
from benchmarks.publish import ROOT, markdown, rewrite
from benchmarks.saved import load, save

# The built-in `policy` has the very rules of `full`.
POLICIES = ("none", "full", "selective", "every_other", "sqrt", "nested", "offload", "disk")


class Cell(NamedTuple):
    """One configuration, and each tool's error as a share of the measured peak."""

    model: str
    policy: str
    precision: str
    optimizer: str
    errors: dict[str, float | None]  # None where the tool fails


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate_accuracy", description=__doc__)
    narrowed = {"models": ARCHITECTURES, "policies": POLICIES, "precisions": PRECISIONS, "columns": COLUMNS}
    for name, choices in narrowed.items():
        parser.add_argument(f"--{name}", nargs="*", choices=choices, default=list(choices))
    parser.add_argument("--redo", action="store_true", help="work out the saved figures again")
    parser.add_argument("--output", type=Path, help="put the results here, and leave docs/ alone")
    return parser.parse_args()


def _machine() -> str:
    kernels = torch.backends.cpu.get_cpu_capability()
    return f"one {platform.machine()} core ({kernels}), torch {torch.__version__.partition('+')[0]}"


def _fill(path: Path, model: str, arguments: argparse.Namespace) -> None:
    saved, machine = load(path), _machine()
    if saved.get("machine") != machine:
        saved = {"machine": machine}
    for precision, policy in product(arguments.precisions, arguments.policies):
        row = saved.setdefault(f"{policy} {precision}", {})
        for column in arguments.columns:
            if column not in row or arguments.redo:
                row[column] = COLUMNS[column](model, policy, precision)
                save(path, saved)
                print(model, policy, precision, column, row[column], file=sys.stderr, flush=True)


def _cells(model: str, saved: dict[str, Any]) -> Iterator[Cell]:
    for policy, precision in product(POLICIES, PRECISIONS):
        row = saved.get(f"{policy} {precision}", {})
        for index, optimizer in enumerate(Peaks._fields if "measured" in row else ()):
            real = row["measured"][index]
            errors = {tool: peaks and peaks[index] / real - 1 for tool, peaks in row.items()}
            yield Cell(model, policy, precision, optimizer, errors)


def _summary(cells: list[Cell], tool: str) -> list[object]:
    tried = [cell.errors[tool] for cell in cells if tool in cell.errors]
    known = [error for error in tried if error is not None]
    if not known:
        return [0, *["fails" if tried else ""] * 2]
    return [len(known), f"{median(map(abs, known)):.2%}", f"{max(known, key=abs):+z.2%}"]


def _table(title: str, groups: dict[str, list[Cell]]) -> str:
    header = [title, "ckconf: steps", "median", "worst", "`MemTracker`: steps", "median", "worst"]
    rows = (
        [label, *_summary(cells, "estimated"), *_summary(cells, "memtracker")]
        for label, cells in groups.items()
        if cells
    )
    return markdown(header, rows)


def tables(directory: Path) -> str:
    saved = {model: load(directory / f"{model}.json") for model in ARCHITECTURES}
    cells = [cell for model in saved for cell in _cells(model, saved[model])]
    by_model = {model: [cell for cell in cells if cell.model == model] for model in saved}
    by_model["**transformers**"] = [cell for cell in cells if cell.model not in CONVOLUTIONAL]
    by_model["**convolutional**"] = [cell for cell in cells if cell.model in CONVOLUTIONAL]
    by_model["**all**"] = cells
    by_setting = {f"`{policy}`": [cell for cell in cells if cell.policy == policy] for policy in POLICIES}
    for precision, (optimizer, label) in product(
        PRECISIONS, {"plain": "no optimizer", "adamw": "AdamW"}.items()
    ):
        chosen = [cell for cell in cells if (cell.precision, cell.optimizer) == (precision, optimizer)]
        by_setting[f"{precision}, {label}"] = chosen
    machines = "; ".join(sorted({each["machine"] for each in saved.values() if each}))
    return f"Measured on {machines}.\n\n{_table('model', by_model)}\n\n{_table('setting', by_setting)}"


def main() -> None:
    arguments = _arguments()
    torch.set_num_threads(1)
    directory = (arguments.output or ROOT / "benchmarks" / "results") / "estimate_cpu"
    for model in arguments.models:
        _fill(directory / f"{model}.json", model, arguments)
    text = tables(directory)
    print(text)
    if arguments.output is None:
        rewrite(ROOT / "docs" / "accuracy.md", {"cpu": text})


if __name__ == "__main__":
    main()
