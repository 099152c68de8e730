"""On a real GPU: run the CUDA tests, the offload benchmarks and the accuracy table, and write their figures.

Each part has a process of its own and a share of the time. One that fails does not stop the others.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

from benchmarks.publish import ROOT, markdown, rewrite
from tests import cuda_stub

_GRACE_SECONDS = 10
_LAST_STEP_SECONDS = 45  # left for the accuracy table's last step, and for writing its page


class Outcome(NamedTuple):
    ok: bool
    summary: str
    seconds: float


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the parts together")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, help="put the results here, and leave docs/ alone")
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be over 0")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if cuda_stub.is_active() and arguments.output is None:
        parser.error("the stub's figures are not a GPU's, so give --output")
    return arguments


def run_module(seconds: float, *command: object) -> Outcome:
    """Runs `python -m COMMAND`, and stops it when its time is up."""
    start = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", *map(str, command)], cwd=ROOT) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # on which pytest still reports
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            return Outcome(False, "ran out of time", time.monotonic() - start)
    return Outcome(not status, f"exit status {status}" if status else "done", time.monotonic() - start)


def run_tests(seconds: float, *selection: object) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        outcome = run_module(seconds, "pytest", "-q", f"--junitxml={report}", *selection)
        if not report.exists():
            return outcome
        counts = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    return outcome._replace(summary=f"{outcome.summary}: {passed} passed, {failed} failed, {skipped} skipped")


def _tests(seconds: float, output: list[object]) -> Outcome:
    return run_tests(seconds, "-m", "cuda or gpu")


def _offload(seconds: float, output: list[object]) -> Outcome:
    return run_module(seconds, "benchmarks", "--models", "gpu", "--repeats", 3, *output)


def _weights(seconds: float, output: list[object]) -> Outcome:
    return run_module(seconds, "benchmarks.weights", "time", *output)


def _optimizer(seconds: float, output: list[object]) -> Outcome:
    return run_module(seconds, "benchmarks.weights", "tuning-time", *output)


def _accuracy(seconds: float, output: list[object]) -> Outcome:
    """It does as many steps as there is time for, and the next run goes on from there."""
    return run_module(seconds, "benchmarks.cards", "--seconds", max(seconds - _LAST_STEP_SECONDS, 0), *output)


# Each part with its share of the time. What one leaves goes to those after it.
PARTS = {
    "offload": (_offload, 0.2),
    "weights": (_weights, 0.15),
    "optimizer": (_optimizer, 0.08),
    "tests": (_tests, 0.47),
    "accuracy": (_accuracy, 0.1),
}


def main() -> int:
    arguments = _arguments()
    deadline = time.monotonic() + 60 * arguments.minutes
    output = [] if arguments.output is None else ["--output", arguments.output.resolve()]
    waiting = {name: part for name, part in PARTS.items() if name in arguments.parts}
    outcomes = {}
    for name, (run, share) in list(waiting.items()):
        seconds = (deadline - time.monotonic()) * share / sum(each for _, each in waiting.values())
        print(f"\n== {name}, in at most {seconds:.0f} s", file=sys.stderr, flush=True)
        outcomes[name] = run(seconds, output)
        del waiting[name]

    machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    rows = ([name, outcome.summary, f"{outcome.seconds:.0f}"] for name, outcome in outcomes.items())
    text = f"On {machine}:\n\n{markdown(['part', 'outcome', 'seconds'], rows)}"
    print(f"\n{text}")
    if arguments.output is None:
        rewrite(ROOT / "docs" / "testing.md", {"gpu run": text})
    return int(not all(outcome.ok for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
