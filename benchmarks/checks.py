"""What the self-checks after the warm-up add to the time of a long run.

    python -m benchmarks.checks [--models llama vit] [--policies full selective]

Two copies of a model differ in speed by more than the checks cost, so the checks are timed themselves, in CPU
time, as a share of their own step. That leaves out what they do to the caches. The share of the full checks
is spread over the first 1,000 steps, which have eight.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

import ckconf
from benchmarks.models import MODELS, build
from ckconf.runtime.modes.selective.tape_check import TapeCheck
from ckconf.runtime.replay import comparison, fingerprint, sample, schedule
from ckconf.runtime.replay.probe import LazyCopy
from ckconf.runtime.replay.sample_check import SampleCheck

STEPS, LONG_RUN = 8, 1000
FUNCTIONS = (sample.sample, sample.quick_sample, fingerprint.fingerprint, fingerprint.differing)
METHODS = (
    (SampleCheck, "matches"),
    (comparison.FirstRunRecord, "add"),
    (TapeCheck, "_conclude"),
    (LazyCopy, "of"),
)


class Stopwatch:
    """Adds up the time inside some functions, which may call each other."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running, start = True, time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.thread_time() - start
                self._is_running = False

        return run


@contextmanager
def timing_checks() -> Iterator[Stopwatch]:
    modules = [module for name, module in sys.modules.items() if name.startswith("ckconf.runtime")]
    places = [(m, f.__name__) for m in modules for f in FUNCTIONS if vars(m).get(f.__name__) is f]
    watch = Stopwatch()
    with ExitStack() as stack:
        for owner, name in (*places, *METHODS):
            stack.enter_context(patch.object(owner, name, watch.timed(getattr(owner, name))))
        yield watch


def shares(name: str, policy: str) -> tuple[float, float]:
    """The checks' share of a sampled step, and of a fully checked one."""
    workload, found = build(name), {True: [], False: []}
    ckconf.apply(workload.model, policy)
    with timing_checks() as watch:
        for step in range(1, STEPS + 1):
            workload.model.zero_grad()
            watch.seconds, start = 0.0, time.thread_time()
            workload.loss(workload.model, workload.batch).backward()
            if step > schedule.WARMUP_STEPS:
                others = time.thread_time() - start - watch.seconds
                found[schedule.is_checked_step(step)].append(watch.seconds / others)
    return statistics.median(found[False]), statistics.median(found[True])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--policies", nargs="+", default=["full", "selective"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    checked = sum(map(schedule.is_checked_step, range(schedule.WARMUP_STEPS + 1, LONG_RUN + 1))) / LONG_RUN
    print("| model | policy | a sampled step | a fully checked step | over 1,000 steps |")
    print("| --- | --- | ---: | ---: | ---: |")
    for name in arguments.models:
        for policy in arguments.policies:
            sampled, full = shares(name, policy)
            figures = " | ".join(
                f"{each:.2%}" for each in (sampled, full, sampled + (full - sampled) * checked)
            )
            print(f"| {name} | `{policy}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
