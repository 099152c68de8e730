"""The memory inside torch's own convolution kernels, which serve where oneDNN does not.

torch says which backend a call takes. Each function here then lists what that backend allocates and frees, in
order.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import convolution_backend

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Channels last if the tensor is so and not contiguous as well."""
    last = _CHANNELS_LAST.get(tensor.dim())
    if last is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=last):
        return last
    return torch.contiguous_format


class _Convolution:
    def __init__(self, input: Tensor, weight: Tensor, output: Tensor, settings: Sequence[Any]) -> None:
        stride, padding, _, self.transposed, _, self.groups = settings
        self.backend, self.channels_last = convolution_backend(input, weight, *settings)
        self.input, self.weight, self.output = input, weight, output
        self.x, self.w, self.y = input.nbytes, weight.nbytes, output.nbytes
        pointwise = prod(weight.shape[2:]) == 1 and max(stride) == 1 and not any(padding)
        # The matrix of unfolded patches, for one example and one group.
        patches = prod((input if self.transposed else output).shape[2:])
        self.columns = 0 if pointwise else prod(weight.shape[1:]) * patches * input.element_size()

    def copied(self, tensor: Tensor) -> int:
        """The bytes of the copy that puts a tensor in the memory format that the backend uses."""
        wanted = _CHANNELS_LAST.get(tensor.dim()) if self.channels_last else None
        return 0 if tensor.is_contiguous(memory_format=wanted or torch.contiguous_format) else tensor.nbytes


def forward_peak(args: Sequence[Any], output: Tensor) -> int:
    """The most that `aten.convolution` holds at once, its result included."""
    conv = _Convolution(args[0], args[1], output, args[3:9])
    steps = _forward(conv)
    return conv.copied(conv.input) + conv.copied(conv.weight) + max(accumulate(steps))


def backward_peak(args: Sequence[Any]) -> int:
    """Likewise for `aten.convolution_backward`."""
    conv = _Convolution(args[1], args[2], args[0], args[4:10])
    steps = _backward(conv, *args[10])
    return sum(map(conv.copied, args[:3])) + max(accumulate(steps), default=0)


def _unfolded(c: _Convolution) -> int:
    """Some backends unfold an example at a time, and the others the whole batch."""
    if c.backend.startswith(("SlowDilated", "SlowTranspose3d")):
        return c.columns
    return c.columns * len(c.input) * (c.groups if c.backend == "Slow3d" else 1)


def _forward(c: _Convolution) -> list[int]:
    if c.groups == 1 or c.backend == "Slow3d":
        return [_unfolded(c) + c.y]
    one_group = c.x // c.groups + _unfolded(c)  # the groups run in turn, and their results are joined
    return [c.y + one_group, -one_group, c.y]


def _backward(c: _Convolution, of_input: bool, of_weight: bool, of_bias: bool) -> list[int]:
    gradients = c.x * of_input + c.w * of_weight
    # The bias's gradient is a sum, which half precision does on a float32 copy.
    in_pieces = len(c.input) > 1 and not c.channels_last and not c.backend.startswith("SlowDilated")
    widened = 2 * c.y if of_bias and in_pieces and c.output.element_size() == 2 else 0
    if c.backend == "Slow3d":
        return [gradients + max(_unfolded(c) or c.x * of_input, widened)]
    inside = max(c.columns if c.transposed else _unfolded(c) * of_weight, widened // c.groups)
    if c.groups == 1:
        return [gradients + inside]
    return [gradients + inside + (c.x + c.y) // c.groups, -inside, gradients]
