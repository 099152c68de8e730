"""CUDA's current stream, at a tenth of the public function's cost."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

StreamKey = tuple[int, int, int]  # the stream's id, and its device's index and type


def stream_key(tensor: Tensor) -> StreamKey | None:
    """The stream on which an op would read the tensor now. None unless it is a plain tensor on a GPU."""
    if type(tensor) is not Tensor or not tensor.is_cuda:
        return None
    return torch._C._cuda_getCurrentStream(tensor.get_device())


def stream_with(key: StreamKey) -> Any:
    return torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def on_stream(key: StreamKey | None) -> AbstractContextManager[Any]:
    if key is None or key == torch._C._cuda_getCurrentStream(key[1]):
        return nullcontext()
    return torch.cuda.stream(stream_with(key))
