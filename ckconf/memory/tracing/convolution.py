"""The memory inside a convolution on the CPU, which no dispatch mode sees.

torch says which backend a call takes. Each function here then lists what that backend allocates and frees, in
order. oneDNN's small scratchpads are left out.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import convolution_backend

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ROWS_OF_PATCHES = 64  # that oneDNN unfolds at a time for a depthwise kernel, channels last


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Channels last if the tensor is so and not contiguous as well."""
    last = _CHANNELS_LAST.get(tensor.dim())
    if last is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=last):
        return last
    return torch.contiguous_format


class _Convolution:
    has_bias = False

    def __init__(self, input: Tensor, weight: Tensor, output: Tensor, settings: Sequence[Any]) -> None:
        stride, padding, dilation, self.transposed, _, self.groups = settings
        self.backend, self.channels_last = convolution_backend(input, weight, *settings)
        self.input, self.weight, self.output = input, weight, output
        self.x, self.w, self.y = input.nbytes, weight.nbytes, output.nbytes
        self.kernel = weight.shape[2:]
        self.strided, self.dilated = max(stride) > 1, max(dilation) > 1
        self.pointwise = prod(self.kernel) == 1 and not self.strided and not any(padding)
        self.depthwise = self.groups == input.shape[1] == output.shape[1] > 1
        # The matrix of unfolded patches, for one example and one group.
        patches = prod((input if self.transposed else output).shape[2:])
        self.columns = 0 if self.pointwise else prod(weight.shape[1:]) * patches * input.element_size()

        # oneDNN works on channels in blocks as wide as a vector register, padded with zeros.
        block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
        ins, outs = input.shape[1], output.shape[1]
        in_padding, out_padding = (-(-count // block) * block / count for count in (ins, outs))
        self.is_volume = input.dim() == 5
        self.is_blocked = (
            self.groups == 1
            or (self.depthwise and not self.is_volume)
            or ins % (block * self.groups) == outs % (block * self.groups) == 0
        )
        self.is_stem = self.groups == 1 and ins < 8
        self.is_to_image = self.transposed and self.groups == 1 and outs <= 3  # a stem, run in reverse
        # Where it has no direct kernel, it unfolds an example at a time, or a slice of a volume.
        self.scratch = self.columns // (output.shape[2] if self.is_volume else 1) * torch.get_num_threads()
        self.overhangs = any(size < width for size, width in zip(input.shape[2:], self.kernel, strict=True))
        self.lacks_weight_kernel = (
            not self.is_blocked
            or self.dilated
            or self.overhangs
            or self.kernel[-1] > (3 if self.depthwise else 13)
            or (self.is_volume and padding[0] > 0 and block == 8)
        )
        self.blocked_x, self.blocked_y = int(self.x * in_padding), int(self.y * out_padding)
        self.blocked_w = int(self.w * out_padding * (1 if self.depthwise else in_padding))

    def copied(self, tensor: Tensor) -> int:
        """The bytes of the copy that puts a tensor in the memory format that the backend uses."""
        wanted = _CHANNELS_LAST.get(tensor.dim()) if self.channels_last else None
        return 0 if tensor.is_contiguous(memory_format=wanted or torch.contiguous_format) else tensor.nbytes


def forward_peak(args: Sequence[Any], output: Tensor) -> int:
    """The most that `aten.convolution` holds at once, its result included."""
    conv = _Convolution(args[0], args[1], output, args[3:9])
    conv.has_bias = args[2] is not None
    steps = _onednn_forward(conv) if conv.backend.startswith("Mkldnn") else _native_forward(conv)
    return conv.copied(conv.input) + conv.copied(conv.weight) + max(accumulate(steps))


def backward_peak(args: Sequence[Any]) -> int:
    """Likewise for `aten.convolution_backward`."""
    conv = _Convolution(args[1], args[2], args[0], args[4:10])
    of_input, of_weight, of_bias = args[10]
    if conv.backend.startswith("Mkldnn"):
        steps = _onednn_input_gradient(conv) * of_input + _onednn_weight_gradient(conv) * (
            of_weight or of_bias
        )
    else:
        steps = _native_backward(conv, of_input, of_weight, of_bias)
    return sum(map(conv.copied, args[:3])) + max(accumulate(steps), default=0)


def _onednn_forward(c: _Convolution) -> list[int]:
    one_example_a_thread = c.x // len(c.input) * torch.get_num_threads()
    if c.channels_last:
        return [c.y + c.blocked_w + one_example_a_thread * (c.transposed and c.strided)]
    if c.depthwise and c.is_volume and not c.dilated:  # computed channels last, and converted twice
        return [c.x + c.w + c.y, -c.x - c.w, 2 * c.y]
    if not c.is_blocked:
        return [c.scratch + c.y, -c.scratch, c.y]
    reordered = c.w if c.is_stem and not c.transposed else c.blocked_x + c.blocked_w
    if c.transposed and c.strided:
        held = c.x + c.blocked_w + one_example_a_thread
        return [held + c.y, -held, 2 * c.y]
    if c.transposed and c.has_bias:
        reordered += c.blocked_y
    return [reordered + c.blocked_y, -reordered, c.y]


def _onednn_input_gradient(c: _Convolution) -> list[int]:
    if c.channels_last:
        return [c.x + c.blocked_w, -c.blocked_w]
    if not c.is_blocked or (c.strided and c.dilated):
        return [c.x + c.scratch, -c.scratch, c.x, -c.x]
    reordered = c.w if c.is_to_image else c.blocked_y + c.blocked_w
    if (
        c.strided and (c.groups == 1 or c.weight.shape[1] > 8) and not c.transposed
    ):  # computed channels last, and converted twice
        return [reordered + c.x, -reordered, 2 * c.x, -2 * c.x]
    return [reordered + c.blocked_x, -reordered, c.x, -c.blocked_x]


def _onednn_weight_gradient(c: _Convolution) -> list[int]:
    if c.channels_last and not c.dilated and not c.overhangs:
        return [2 * c.w + (_ROWS_OF_PATCHES * c.w if c.depthwise and c.lacks_weight_kernel else c.blocked_w)]
    if c.lacks_weight_kernel:
        scratch = c.scratch + 4 * c.w * torch.get_num_threads()
        return [c.w + scratch, -scratch, c.w]
    is_rgb = c.is_stem and c.input.shape[1] == 3
    weight = c.w if is_rgb or c.is_to_image else c.blocked_w
    reordered = (0 if c.is_to_image else c.blocked_y) + (0 if is_rgb else c.blocked_x)
    return [reordered + weight, -reordered, c.w]


def _unfolded(c: _Convolution) -> int:
    """Some backends unfold an example at a time, and the others the whole batch."""
    if c.backend.startswith(("SlowDilated", "SlowTranspose3d")):
        return c.columns
    return c.columns * len(c.input) * (c.groups if c.backend == "Slow3d" else 1)


def _native_forward(c: _Convolution) -> list[int]:
    if c.groups == 1 or c.backend == "Slow3d":
        return [_unfolded(c) + c.y]
    one_group = c.x // c.groups + _unfolded(c)  # the groups run in turn, and their results are joined
    return [c.y + one_group, -one_group, c.y]


def _native_backward(c: _Convolution, of_input: bool, of_weight: bool, of_bias: bool) -> list[int]:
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
