"""Cleaning up after an object without losing a Ctrl-C.

A signal's handler runs in whatever Python code comes next. In backward that is often a finalizer, and
Python ignores what a finalizer raises. No `try` covers the entry to a `__del__`, but one can cover the
point at which a generator waits to be closed.
"""

import sys
import threading
from collections.abc import Callable, Iterator

from ckconf._torch.autograd import after_backward, in_backward


class _Caught(threading.local):
    error: BaseException | None = None


_caught = _Caught()


def finalizer(clean_up: Callable[[], None]) -> object:
    """An object that calls `clean_up` when it is freed, and once more if that call is interrupted.

    The interrupt is raised at the end of the running backward, or by the next `raise_interrupt`.
    """
    waiting = _wait_to_be_closed(clean_up)
    next(waiting)
    return waiting


def raise_interrupt() -> None:
    """Raise what a finalizer on this thread has caught, if anything."""
    if (error := _caught.error) is not None:
        _caught.error = None
        raise error


def _wait_to_be_closed(clean_up: Callable[[], None]) -> Iterator[None]:
    try:
        try:  # noqa: SIM105 (`suppress` is Python code too)
            yield
        except GeneratorExit:
            pass
        if not sys.is_finalizing():
            clean_up()
    except BaseException as error:
        _caught.error = error.with_traceback(None)  # its frames hold tensors
        if in_backward():
            after_backward(raise_interrupt)
        clean_up()
