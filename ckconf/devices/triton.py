"""Triton's launches, which go past torch's dispatcher and so past every dispatch mode."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

_CACHE_FLUSH_BYTES = 256 << 20  # which Triton overwrites between timings, to empty the L2 cache


class Launch(NamedTuple):
    kernel: Any
    run: Callable[..., Any]  # launches the kernel on the same grid
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def _layers(self) -> list[Any]:
        """Any heuristics and autotuners, then the compiled function, and last Python's."""
        layers = [self.kernel]
        while hasattr(layers[-1], "fn"):
            layers.append(layers[-1].fn)
        return layers

    @property
    def name(self) -> str:
        return f"the Triton kernel {getattr(self._layers[-1], '__name__', '')}"

    @property
    def tuning_sizes(self) -> list[int]:
        """What an autotuner allocates to time its configs for a new key, with its `restore_value` copies."""
        for tuner in self._layers:
            if len(getattr(tuner, "configs", ())) > 1:
                given = dict(zip(tuner.arg_names, self.args, strict=False)) | self.kwargs
                restored = map(given.get, tuner.restore_value)
                return [_CACHE_FLUSH_BYTES, *(each.nbytes for each in restored if isinstance(each, Tensor))]
        return []

    @property
    def tensors(self) -> list[Tensor]:
        """Also those in a tuple, and the `base` of a tensor descriptor."""
        values = [*self.args, *self.kwargs.values()]
        values += [item for each in values if isinstance(each, tuple | list) for item in each]
        values = [each if isinstance(each, Tensor) else getattr(each, "base", None) for each in values]
        return [each for each in values if isinstance(each, Tensor)]


Taker = Callable[[Launch], bool]

_takers: list[Taker] = []
_lock = threading.Lock()
_usual: list[Callable[..., Any]] = []  # Triton's own method, while ours stands in its place


@contextmanager
def launches_offered_to(taker: Taker) -> Iterator[None]:
    """Offer every thread's launches to `taker`, before earlier ones. One that it takes does not run.

    Nor does one on the meta device. Triton would hand the GPU null pointers, which ends a CUDA context.
    """
    jit = sys.modules.get("triton.runtime.jit")
    if jit is None:
        yield
        return
    try:
        with _lock:
            _takers.append(taker)
            if not _usual:
                _usual.append(jit.KernelInterface.__getitem__)  # also the base of autotuned kernels
                jit.KernelInterface.__getitem__ = _offering(_usual[0])
        yield
    finally:
        with _lock:
            if taker in _takers:
                _takers.remove(taker)
            if _usual and not _takers:
                jit.KernelInterface.__getitem__ = _usual.pop()


def _offering(usual: Callable[..., Any]) -> Callable[..., Any]:
    def on_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            launch = Launch(kernel, usual(kernel, grid), args, kwargs)
            if any(take(launch) for take in _takers[::-1]) or any(map(_is_meta, launch.tensors)):
                return None
            return launch.run(*args, **kwargs)

        return run

    return on_grid


def _is_meta(tensor: Tensor) -> bool:
    return tensor.is_meta or hasattr(tensor, "fake_mode")
