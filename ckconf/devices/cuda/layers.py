"""What CUDA's convolutions and norms allocate inside."""

from itertools import pairwise

import torch
from torch import Tensor

from ckconf._torch.estimating import suggest_memory_format
from ckconf.cards import Card
from ckconf.devices.cuda.reductions import reduce
from ckconf.devices.requests import OpCall

_FLOAT32 = 4


def copy_bytes(tensor: Tensor | None, layout: torch.memory_format = torch.contiguous_format) -> int:
    """The size of the copy that `contiguous` makes, if any."""
    return 0 if tensor is None or tensor.is_contiguous(memory_format=layout) else tensor.nbytes


def convolution_layout(input: Tensor, weight: Tensor) -> torch.memory_format:
    """cuDNN works channels last if either tensor is so."""
    suggested = {suggest_memory_format(input), suggest_memory_format(weight)} - {torch.contiguous_format}
    return suggested.pop() if suggested and input.dtype != torch.float64 else torch.contiguous_format


def convolution(call: OpCall, card: Card) -> None:
    input, weight = call.args[:2]
    layout = convolution_layout(input, weight)
    call.take(copy_bytes(input, layout))
    call.make()
    call.take(copy_bytes(weight, layout))


def convolution_backward(call: OpCall, card: Card) -> None:
    grad, input, weight = call.args[:3]
    transposed, groups = call.args[7], call.args[9]
    layout = convolution_layout(input, weight)
    call.take(copy_bytes(input, layout))
    dense_grad = call.take(copy_bytes(grad, layout))
    if groups > 1 and groups == input.shape[1] and not transposed and layout == torch.contiguous_format:
        call.make(1)  # torch's own depthwise kernel
    call.make(0)
    if call.results[0] is not None:
        call.borrow(copy_bytes(weight, layout))
    call.make(1)
    call.free(dense_grad)
    if call.results[2] is not None:
        call.make(2)
        reduce(call, card, grad, [0, *range(2, grad.dim())], _FLOAT32)


def row_norm_backward(call: OpCall, card: Card) -> None:
    """Layer and RMS norm. With very many short rows, the weights' gradients are summed in two stages."""
    grad, input = call.args[:2]
    call.take(copy_bytes(input))
    call.make(0)
    of_weights = [position for position, each in enumerate(call.results) if position and each is not None]
    width = torch.Size(call.args[2]).numel()
    rows, warps = input.numel() // max(width, 1), -(-width // 32)
    in_stages = rows > 64 * 1024 and width // 32 < card.multiprocessors // 2
    if not in_stages and of_weights:
        call.make(*of_weights)
    call.take(copy_bytes(grad))
    if in_stages:
        partial = input.new_empty(min(-(-rows // 32), 32 * 1024 // warps), width)
        call.take(*[partial.nbytes] * len(of_weights))
        for position in of_weights:
            call.make(position)
            reduce(call, card, partial, [0], _FLOAT32)


def batch_norm(call: OpCall, card: Card) -> None:
    input, training = call.args[0], call.args[5]
    call.make()
    if not training or input.is_contiguous():
        return
    if _has_channels_last(input):
        call.take(4 * _partial_statistics(input))
    else:
        call.take(0 if input.dtype == torch.float32 else input.numel() * _FLOAT32)
        reduce(call, card, input, [0, *range(2, input.dim())], 4 * _FLOAT32)


def batch_norm_backward(call: OpCall, card: Card) -> None:
    grad, input = call.args[:2]
    if _has_channels_last(input) and _has_channels_last(grad):
        call.make(1, 2)
        call.borrow(2 * _partial_statistics(input))
    elif input.dim() > 3:  # it sees each channel's values as one row
        call.take(*(0 if _flattens(each) else each.nbytes for each in (input, grad)))


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous() and (tensor.dim() != 3 or tensor.is_contiguous())


def _flattens(tensor: Tensor) -> bool:
    inner = [(n, step) for n, step in zip(tensor.shape[2:], tensor.stride()[2:], strict=True) if n > 1]
    return all(outer[1] == n * step for outer, (n, step) in pairwise(inner))


def _partial_statistics(input: Tensor) -> int:
    """The bytes of one float32 for each channel and each thread block that shares it."""
    channels = input.shape[1]
    per_block = 16 * (512 // min(1 << (channels.bit_length() - 1), 32))
    blocks = min(-(-input.numel() // (channels * per_block)), 128)
    return channels * blocks * _FLOAT32 if blocks >= 8 else 0
