"""Undoes what a region has changed, even if Ctrl-C arrives halfway through the undoing.

Python can raise `KeyboardInterrupt` between any two lines, also inside `__enter__` and `__exit__`.
"""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from ckconf._torch.settings import ThreadState

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Pending(threading.local):
    def __init__(self) -> None:
        self.actions: list[Callable[[], Any]] = []
        self.replaying: str | None = None


_pending = _Pending()


def replaying() -> str | None:
    """The path of the region that this thread is recomputing."""
    return _pending.replaying


def set_replaying(path: str | None) -> None:
    _pending.replaying = path


class Undo:
    """Like an `ExitStack`, but a callback is added before the change that it undoes, and may run twice."""

    __slots__ = ("_actions", "_start")

    def __enter__(self) -> "Undo":
        self._actions = _pending.actions
        self._start = len(self._actions)
        return self

    def __exit__(self, *_: object) -> None:
        _run(self._actions, self._start)

    def callback(self, function: Callable[..., Any], *args: Any) -> None:
        self._actions.append(partial(function, *args))


def _run(actions: list[Callable[[], Any]], start: int) -> None:
    while len(actions) > start:
        try:
            actions[-1]()
        except Exception:
            actions.pop()
            _run(actions, start)
            raise
        actions.pop()


def undo_since(start: int, path: str | None) -> None:
    """Carry out the `Undo`s that were left after `mark` gave these."""
    _run(_pending.actions, start)
    _pending.replaying = path


def mark() -> tuple[int, str | None]:
    return len(_pending.actions), _pending.replaying


def interruptible(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Whatever ends `function`, its `Undo`s are carried out and it leaves no hook or mode active."""

    @wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        marked, state = mark(), ThreadState()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            undo_since(*marked)
            state.restore(error)
            raise

    return guarded
