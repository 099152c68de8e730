"""Tells torch's errors apart where torch gives them no type of their own."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, MPS and the CUDA runtime raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    )
