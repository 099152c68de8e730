"""The scratch memory of torch's own CPU kernels. Each rule is tested against the allocator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.ops import OpOverload, aten
from ckconf.devices.cpu import convolution

_FLOAT32 = 4


@dataclass(frozen=True)
class KernelCall:
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Tensor]

    @property
    def output_bytes(self) -> int:
        return sum(each.nbytes for each in self.outputs)


_Rule = Callable[[KernelCall], int]


def scratch_bytes(op: OpOverload, call: KernelCall) -> int:
    rule = _RULES.get(op.overloadpacket, _promoted_operands if torch.Tag.pointwise in op.tags else None)
    return max(rule(call), 0) if rule else 0


def _made_contiguous(*positions: int) -> _Rule:
    return lambda call: sum(call.args[i].nbytes for i in positions if not call.args[i].is_contiguous())


def _made_dense(*positions: int) -> _Rule:
    """For ops that also work channels last, if the last of these arguments is."""

    def rule(call: KernelCall) -> int:
        wanted = convolution.memory_format_of(call.args[positions[-1]])
        tensors = [call.args[position] for position in positions]
        return sum(each.nbytes for each in tensors if not each.is_contiguous(memory_format=wanted))

    return rule


def _promoted_operands(call: KernelCall) -> int:
    """A CPU kernel takes one dtype, so operands of another are converted first."""
    operands = [each for each in call.args if isinstance(each, Tensor) and each.dim()]
    if not operands:
        return 0
    result = call.outputs[0]
    common = reduce(torch.promote_types, [each.dtype for each in operands], result.dtype)
    converted = sum(each.numel() for each in operands if each.dtype != common)
    if result.dtype not in (common, torch.bool):  # in place, into a narrower tensor
        converted += result.numel()
    return converted * common.itemsize


def _matrices(*positions: int) -> _Rule:
    """BLAS takes a matrix with rows or with columns in one piece. Any other is copied."""

    def suits_blas(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows) or 1 in (rows, columns)

    def rule(call: KernelCall) -> int:
        unsuited = [call.args[position] for position in positions if not suits_blas(call.args[position])]
        return sum(each.shape[-2:].numel() * each.element_size() for each in unsuited)

    return rule


def _converted_input(call: KernelCall) -> int:
    source, result = call.args[0], call.outputs[0]
    return 0 if source.dtype == result.dtype else source.numel() * result.element_size()


def _sum(call: KernelCall) -> int:
    source = call.args[0]
    dims = (
        {dim % source.dim() for dim in call.args[1] or ()} if len(call.args) > 1 and source.dim() else set()
    )
    long_dims = [dim for dim, size in enumerate(source.shape) if size > 1]
    in_pieces = sum(
        dim in dims and before not in dims for before, dim in zip([-1, *long_dims], long_dims, strict=False)
    )
    if call.outputs[0].element_size() == 2 and in_pieces > 1:  # partial sums would lose precision
        return source.numel() * _FLOAT32
    return _converted_input(call)


def _mean(call: KernelCall) -> int:
    return call.args[0].numel() * _FLOAT32 if call.outputs[0].element_size() == 2 else _converted_input(call)


def _batch_norm_backward(call: KernelCall) -> int:
    """The result is allocated twice over."""
    return call.args[1].nbytes if call.args[9][0] else 0


def _attention_tiles(query: Tensor, key: Tensor) -> tuple[int, int]:
    """Flash attention gives each thread a tile of this many queries by this many keys."""
    length = query.shape[2]
    return min(256 if length >= 768 else 64 if length >= 192 else 32, length), min(512, key.shape[2])


def _attention(call: KernelCall) -> int:
    query = call.args[0]
    rows, columns = _attention_tiles(query, call.args[1])
    in_half = rows * columns * 2 if query.element_size() == 2 else 0
    return torch.get_num_threads() * (rows * (columns + 2 + query.shape[3]) * _FLOAT32 + in_half)


def _attention_backward(call: KernelCall) -> int:
    grad, query, key = call.args[:3]
    rows, columns = _attention_tiles(query, key)
    tiles = 2 * rows * columns * (_FLOAT32 + 2 * (query.element_size() == 2))
    return torch.get_num_threads() * tiles + (0 if grad.transpose(1, 2).is_contiguous() else grad.nbytes)


def _nearest_upsampling(call: KernelCall) -> int:
    """Images of more than three channels are converted to channels last, and back."""
    image = call.args[0]
    return image.nbytes + call.output_bytes if image.shape[1] > 3 and image.is_contiguous() else 0


def _bilinear_upsampling(call: KernelCall) -> int:
    """Likewise, but only small ones."""
    return _nearest_upsampling(call) if sum(call.outputs[0].shape[2:]) <= 128 else 0


def _fourier_transform(call: KernelCall) -> int:
    """The transformed dimensions are first moved to the end."""
    signal, dims = call.args[:2]
    return 0 if min(dims) == signal.dim() - len(dims) and signal.is_contiguous() else signal.nbytes


def _reduced_loss(call: KernelCall) -> int:
    """These compute the loss of every element, then reduce it."""
    return call.args[0].nbytes if call.outputs[0].dim() == 0 else 0


_RULES: dict[Any, _Rule] = {
    aten._ctc_loss_backward: lambda call: call.args[6].nbytes,  # the table of alignments, from the other end
    aten._fft_c2c: _fourier_transform,
    aten._fft_c2r: _fourier_transform,
    aten._fft_r2c: _fourier_transform,
    aten._log_softmax: _made_contiguous(0),
    aten._log_softmax_backward_data: _made_contiguous(0, 1),
    aten._safe_softmax: lambda call: call.args[0].numel(),  # a mask of the elements at minus infinity
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten._softmax: _made_contiguous(0),
    aten._softmax_backward_data: _made_contiguous(0, 1),
    aten.addmm: _matrices(1, 2),
    aten.avg_pool2d: _made_dense(0),
    aten.baddbmm: _matrices(1, 2),
    aten.binary_cross_entropy_with_logits: lambda call: 2 * call.args[0].nbytes - call.output_bytes,
    aten.bmm: _matrices(0, 1),
    aten.col2im: _made_contiguous(0),
    aten.convolution: lambda call: convolution.forward_peak(call.args, *call.outputs) - call.output_bytes,
    aten.convolution_backward: lambda call: convolution.backward_peak(call.args) - call.output_bytes,
    aten.cumsum: _converted_input,
    aten.embedding_dense_backward: _made_contiguous(0),
    aten.huber_loss: _reduced_loss,
    aten.im2col: lambda call: call.args[0].nbytes,
    aten.logsumexp: lambda call: call.args[0].nbytes,
    aten.masked_fill: lambda call: 0,
    aten.masked_fill_: lambda call: 0,
    aten.max_pool2d_with_indices: _made_dense(0),
    aten.mean: _mean,
    aten.median: lambda call: call.args[0].nbytes,
    aten.mm: _matrices(0, 1),
    aten.mse_loss: _reduced_loss,
    aten.native_batch_norm_backward: _batch_norm_backward,
    aten.native_group_norm: _made_dense(0),
    aten.native_group_norm_backward: _made_dense(0, 1),
    aten.native_layer_norm: _made_contiguous(0),
    aten.native_layer_norm_backward: _made_contiguous(0, 1),
    aten.roll: lambda call: call.output_bytes * (len(call.args[1]) > 1),  # one dimension at a time
    aten.smooth_l1_loss: _reduced_loss,
    aten.sum: _sum,
    aten.upsample_bilinear2d: _bilinear_upsampling,
    aten.upsample_nearest2d: _nearest_upsampling,
    aten.where: lambda call: _promoted_operands(KernelCall(call.args[1:], {}, call.outputs)),
}
