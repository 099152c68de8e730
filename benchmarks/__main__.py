"""Measure ckconf beside its peers, print the tables, and bring docs/benchmarks.md up to date."""

import argparse
import os
import platform
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import compare, depth, publish, transfers
from benchmarks.isolation import in_own_process
from benchmarks.models import MODELS
from tests import cuda_stub


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--models",
        nargs="*",
        choices=[*MODELS, "depth", "gpu"],
        default=[*MODELS, "depth"],
        help="default: all but gpu; with none, the saved results are published",
    )
    parser.add_argument(
        "--candidates", nargs="+", choices=compare.CANDIDATES, help="measure these and keep the other rows"
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed steps for each; 0 measures no time")
    parser.add_argument("--memory-cap", type=int, default=8, metavar="GIB", help="for each model's process")
    parser.add_argument("--output", type=Path, help="put results and picture here, and leave docs/ alone")
    arguments = parser.parse_args()
    if arguments.repeats < 0:
        parser.error("--repeats must not be negative")
    if "gpu" in arguments.models and not torch.cuda.is_available():
        parser.error("--models gpu needs a CUDA device")
    if "gpu" in arguments.models and cuda_stub.is_active() and arguments.output is None:
        parser.error("the stub's times are not a GPU's, so give --output")
    return arguments


def _machine() -> str:
    kernels = torch.backends.cpu.get_cpu_capability()
    processor = f"{os.cpu_count()} {platform.machine()} cores ({kernels})"
    return f"{processor} under {platform.system()}, torch {torch.__version__.partition('+')[0]}"


def main() -> None:
    arguments = _arguments()
    results = publish.Results(arguments.output or publish.ROOT / "benchmarks" / "results")
    for name in arguments.models:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        if name == "gpu":  # uncapped, as CUDA reserves far more address space than it uses
            machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
            results.save(name, machine, list(map(asdict, transfers.transfers(arguments.repeats))))
        elif name == "depth":
            points = in_own_process(arguments.memory_cap, depth.scaling)
            results.save(name, _machine(), list(map(asdict, points)))
        else:
            rows = in_own_process(
                arguments.memory_cap, compare.compare, name, arguments.candidates, arguments.repeats
            )
            earlier = (results.load(name) or {}) if arguments.candidates else {}
            results.save(name, _machine(), earlier | {key: asdict(row) for key, row in rows.items()})

    parts = publish.tables(results)
    print("\n\n".join(f"## {name}\n\n{part}" for name, part in parts.items()))
    docs = publish.ROOT / "docs"
    publish.draw(results.comparisons(), (arguments.output or docs / "images") / "benchmarks.png")
    if arguments.output is None:
        publish.rewrite(docs / "benchmarks.md", parts)


if __name__ == "__main__":
    main()
