"""What a script does on its accelerators before a meter is there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Prelude:
    """The allocator's own counters know, unless the script resets them."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.ran_out = False

    @contextmanager
    def before_reset(self) -> Iterator[None]:
        self.read()
        yield

    def read(self) -> None:
        for allocator in torch.cuda, torch.xpu:
            for index in range(allocator.device_count()) if allocator.is_initialized() else ():
                stats = allocator.memory_stats(index)
                self.peak_bytes = max(self.peak_bytes, stats.get("allocated_bytes.all.peak", 0))
                self.ran_out |= stats.get("num_ooms", 0) > 0
