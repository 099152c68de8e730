"""The resets of an accelerator's memory statistics. Every public function for that ends in one of these."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from unittest.mock import patch

import torch

from ckconf._torch.missing import explained

_RESETS = (
    *("_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"),
    *("_xpu_resetPeakMemoryStats", "_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats"),
)


@contextmanager
def around_resets(around: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Within the block, each reset runs inside `around()`."""

    def wrapped(reset: Callable[..., None]) -> Callable[..., None]:
        def run(*args: object) -> None:
            with around():
                reset(*args)

        return run

    with ExitStack() as stack:
        with explained("measuring a run"):
            for name in _RESETS:
                if reset := getattr(torch._C, name, None):  # a build has those of its own devices
                    stack.enter_context(patch.object(torch._C, name, wrapped(reset)))
        yield
