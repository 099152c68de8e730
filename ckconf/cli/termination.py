"""SIGTERM, which a scheduler's time limit and `docker stop` send, as an exception."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    def __str__(self) -> str:
        return super().__str__() or "SIGTERM."


class Termination:
    def __init__(self) -> None:
        self.is_asked = False
        self._on_deferring: Callable[[], None] | None = None

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Within the block, SIGTERM raises `Terminated`."""
        if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
            yield
            return
        earlier = signal.signal(signal.SIGTERM, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)

    @contextmanager
    def deferred(self, on_signal: Callable[[], None]) -> Iterator[None]:
        """Within the block, SIGTERM only calls `on_signal` and sets `is_asked`."""
        self._on_deferring = on_signal
        try:
            yield
        finally:
            self._on_deferring = None

    def _handle(self, *_: object) -> None:
        # A scheduler and a launcher may each send one, and the second must not cut the saving short.
        if self.is_asked:
            return
        self.is_asked = True
        if self._on_deferring is None:
            raise Terminated
        self._on_deferring()
