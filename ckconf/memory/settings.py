"""Puts back the global settings of torch that a trial step has changed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ckconf._torch.settings import LAZY_SETTINGS, OP_SETTINGS

_UNREADABLE = object()
_FLAGS = {
    torch.backends.cudnn: ("allow_tf32", "benchmark"),
    torch.backends.cuda.matmul: (
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_reduced_precision_reduction",
    ),
}
# Those that come first are put back last: the older switches for TF32 also set the newer ones.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    *(each for place, each in enumerate(OP_SETTINGS) if place not in LAZY_SETTINGS),
    *((partial(getattr, on, name), partial(setattr, on, name)) for on in _FLAGS for name in _FLAGS[on]),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
]


@contextmanager
def settings_kept() -> Iterator[None]:
    with ExitStack() as stack:
        for get, put in _SETTINGS:
            stack.callback(_put_back, get, put, _read(get))
        yield


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # an older switch for TF32, where a newer one says otherwise
        return _UNREADABLE


def _put_back(get: Callable[[], Any], put: Callable[[Any], Any], value: Any) -> None:
    if value is not _UNREADABLE and _read(get) != value:
        put(value)
