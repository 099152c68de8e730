"""Keeps the stub's made-up values from deciding a test.

The stub must answer "equal", or no training step would get past ckconf's self-check. So each copy to the
host is judged by who asked for it. The machinery of a step may read, since it hands no value on. A test may
not, nor may anything that would give it a verdict.
"""

import ctypes
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tests import cuda_stub

TESTS = ("tests",)
VERDICTS = ("ckconf.verification",)
TORCHS_READERS = ("torch.nn", "torch.optim", "torch.amp", "torch._inductor")
STEPS = (
    *TORCHS_READERS,
    "torch.autograd",
    "ckconf.devices",
    "ckconf.jobs",
    "ckconf.memory",
    "ckconf.planner",
    "ckconf.runtime",
    "ckconf.supervision",
    "transformers",
    "liger_kernel",
)
ONLOOKERS = ("tests.cuda_stub.timeline", "tests.cuda_stub.watching")
REPORTS_LOSSES = ("ckconf.jobs", "ckconf.cli")

_rising = itertools.count(1)


def within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def reader_of(modules: list[str]) -> str:
    """The innermost module of a stack that is not torch, or the clock, passing a request on."""
    passers = ("torch", "tests.cuda_stub.timeline")
    return next((m for m in modules if within(m, TORCHS_READERS) or not within(m, passers)), "")


def may_read(modules: list[str]) -> bool:
    """Whether a stack, given innermost first as its frames' modules, may read from the device."""

    def passes_through(packages: tuple[str, ...]) -> bool:
        return any(within(module, packages) for module in modules)

    if passes_through(VERDICTS) or within(reader_of(modules), TESTS):
        return False
    return passes_through(STEPS) or not passes_through(TESTS)


@contextmanager
def forbidden_reads() -> Iterator[list[str]]:
    """Collect the stack of each read inside the block that could hand a value to a test."""
    stacks: list[str] = []

    def judge(address: int, nbytes: int) -> None:
        caller = sys._getframe().f_back
        frames = [frame for frame, _ in traceback.walk_stack(caller)] if caller else []
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        modules = [module for module in modules if module not in ONLOOKERS]
        if not may_read(modules):
            stacks.append("".join(traceback.format_stack(caller, limit=8)))
        elif nbytes == 4 and within(reader_of(modules), REPORTS_LOSSES):
            # These do reach a test, in summary.json. So no two losses are equal, and none falls.
            ctypes.c_float.from_address(address).value = next(_rising)

    with cuda_stub.on_read(judge):
        yield stacks
