"""CUDA's current stream, at a tenth of the public function's cost."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.missing import WEIGHTS, needed_for, private_or
from ckconf._torch.tensors import hidden_from_modes

StreamKey = tuple[int, int, int]  # the stream's id, and its device's index and type


def _public_key(index: int) -> StreamKey:
    stream = torch.cuda.current_stream(index)
    return stream.stream_id, stream.device_index, stream.device_type


_current_key: Callable[[int], StreamKey] = private_or("torch._C._cuda_getCurrentStream", _public_key)


def stream_key(tensor: Tensor) -> StreamKey | None:
    """The stream on which an op would read the tensor now. None unless it is a plain tensor on a GPU."""
    if type(tensor) is not Tensor or not tensor.is_cuda:
        return None
    return _current_key(tensor.get_device())


def stream_with(key: StreamKey) -> Any:
    return torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def wait_to_read(tensor: Tensor, earlier: StreamKey) -> None:
    """Make it safe for the current stream to read a tensor that another may be writing, or may free."""
    if (key := stream_key(tensor)) is not None and key != earlier:
        (stream := stream_with(key)).wait_stream(stream_with(earlier))
        with hidden_from_modes():
            tensor.record_stream(stream)


def on_stream(key: StreamKey | None) -> AbstractContextManager[Any]:
    if key is None or key == _current_key(key[1]):
        return nullcontext()
    return torch.cuda.stream(stream_with(key))


@needed_for(WEIGHTS)
def free_idle_pinned_memory() -> None:
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()
