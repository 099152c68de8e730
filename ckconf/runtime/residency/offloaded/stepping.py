"""Whether an optimizer's step is running, and holding Ctrl-C back until it is over.

A step on the host takes seconds, and one that stopped halfway would leave some layers updated. torch calls
no hook when a step raises, so nothing here depends on one: the stack says whether a step is running.
"""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckconf._torch.optimizers import step_code


def steps_running(frame: FrameType | None = None) -> int:
    """On this thread. An optimizer may call another's step, or its base class's."""
    count, code, frame = 0, step_code(), frame or sys._getframe()
    while frame is not None:
        count, frame = count + (frame.f_code is code), frame.f_back
    return count


def is_stepping() -> bool:
    return steps_running() > 0


class _Deferral:
    """A handler of SIGINT. A second Ctrl-C is not held back."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.is_pending = handler, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if steps_running(frame) and not self.is_pending:
            self.is_pending = True
            return
        signal.signal(signal.SIGINT, self.handler)
        self.handler(number, frame)


def _is_outermost_step() -> bool:
    return threading.current_thread() is threading.main_thread() and steps_running() == 1


def defer_interrupts() -> None:
    """Call as a step begins."""
    if callable(handler := signal.getsignal(signal.SIGINT)) and _is_outermost_step():
        signal.signal(
            signal.SIGINT, _Deferral(handler.handler if isinstance(handler, _Deferral) else handler)
        )


def deliver_interrupts() -> None:
    """Call as a step ends."""
    deferral = signal.getsignal(signal.SIGINT)
    if isinstance(deferral, _Deferral) and _is_outermost_step():
        signal.signal(signal.SIGINT, deferral.handler)
        if deferral.is_pending:
            deferral.handler(signal.SIGINT, sys._getframe())
