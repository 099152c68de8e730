"""A Triton kernel goes past the dispatcher, but its tensors come from torch. So its launch is skipped."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from ckconf.memory.tracing.arguments import leaves
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of

NOT_RUN = "a Triton kernel only works on the tensors that it is given, and its FLOPs are few"


@contextmanager
def launches_skipped() -> Iterator[None]:
    if find_spec("triton") is None:
        yield
        return
    from triton.runtime.jit import KernelInterface  # also the base of autotuned kernels

    usual = KernelInterface.__getitem__

    def on_grid(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            # A tensor descriptor has its tensor as `base`.
            given = [getattr(each, "base", each) for each in (*args, *kwargs.values())]
            tensors = leaves(given, ShapeTensor)
            return _skip(tensors) if tensors else usual(kernel, grid)(*args, **kwargs)

        return launch

    with patch.object(KernelInterface, "__getitem__", on_grid):
        yield


def _skip(tensors: list[ShapeTensor]) -> None:
    """Forgets the values of those that the kernel may well have written."""
    info_of(tensors[0]).tracer.assume(NOT_RUN)
    for tensor in tensors:
        info = info_of(tensor)
        if info.recipe is not None and info.recipe.is_blank:
            info.recipe = None
