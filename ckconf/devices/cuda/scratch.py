"""What each CUDA op asks of the allocator. An op with no rule here allocates its results and nothing else.

The rules are checked against torch's own CUDA code, op by op, in tests/devices/test_cuda_ops.py. They leave
out requests of a few kilobytes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import suggest_memory_format
from ckconf._torch.ops import OpOverload, aten
from ckconf._torch.releases import GROUP_NORM_KEEPS_CHANNELS_LAST
from ckconf.cards import Card
from ckconf.devices.cuda import attention, blas, indexing, layers
from ckconf.devices.cuda.layers import copy_bytes
from ckconf.devices.cuda.reductions import reduce
from ckconf.devices.requests import OpCall, Request

Rule = Callable[[OpCall, Card], None]

_FLOAT32 = 4


def requests_of(op: OpOverload, call: OpCall, card: Card) -> tuple[Request, ...]:
    rule = _RULES.get(op) or _RULES.get(op.overloadpacket) or _RULES.get(op.overloadpacket.__name__)
    if rule is not None and any(each is not None for each in call.results):
        rule(call, card)
    return call.finished()


def _copies(*positions: int, first: bool = False, like: int | None = None) -> Rule:
    """The kernel needs these arguments contiguous, or laid out as the argument `like` suggests.

    The copies are made after the results are allocated, unless `first`.
    """

    def rule(call: OpCall, card: Card) -> None:
        layout = torch.contiguous_format if like is None else suggest_memory_format(call.args[like])
        if not first:
            call.make()
        call.take(*(copy_bytes(call.args[position], layout) for position in positions))

    return rule


def _reduction(state: Callable[[Tensor], int], dim_position: int = 1) -> Rule:
    """`state` gives the bytes of a running result."""

    def rule(call: OpCall, card: Card) -> None:
        source, dims = call.args[0], call.argument(dim_position, "dim")
        call.make()
        reduce(call, card, source, [dims] if isinstance(dims, int) else dims, state(source))

    return rule


def _accumulated(source: Tensor) -> int:
    return max(source.element_size(), _FLOAT32)


def _converted(call: OpCall) -> Tensor:
    """The source in the result's dtype."""
    source, dtype = call.args[0], call.result.dtype
    if source.dtype != dtype:
        source = torch.empty_like(source, dtype=dtype)
        call.take(source.nbytes)
    return source


def _sum(call: OpCall, card: Card) -> None:
    """Half precision is widened to float32 as it is read. Any other conversion is a copy."""
    source, dims = call.args[0], call.argument(1, "dim")
    call.make()
    if not (source.is_floating_point() and source.element_size() == 2 and call.result.dtype == torch.float32):
        source = _converted(call)
    reduce(call, card, source, [dims] if isinstance(dims, int) else dims, _accumulated(source))


def _extreme(call: OpCall, card: Card) -> None:
    """`max` and `min` carry an index along when they return one."""
    _reduction(lambda source: 16 if len(call.results) == 2 else source.element_size())(call, card)


def _logsumexp(call: OpCall, card: Card) -> None:
    """The maximum, the exponentials of the differences, and their sum."""
    source, dims = call.args[:2]
    call.make()
    reduce(call, card, source, dims, source.element_size())
    call.take(source.nbytes)
    reduce(call, card, torch.empty_like(source), dims, _accumulated(source))


def _scan(call: OpCall, card: Card) -> None:
    call.make()
    call.take(copy_bytes(_converted(call)))


def _softmax_backward(call: OpCall, card: Card) -> None:
    """It multiplies the gradient by the output before its kernel runs."""
    grad, output = call.args[:2]
    call.make()
    call.take(
        grad.nbytes, 0 if grad.is_contiguous() or 0 in grad.stride() else grad.nbytes, copy_bytes(output)
    )


def _safe_softmax(call: OpCall, card: Card) -> None:
    """Afterwards it makes a mask of the elements at minus infinity."""
    call.make()
    call.borrow(copy_bytes(call.args[0]))
    call.take(call.args[0].numel())


def _elementwise_loss(copies: int, *, result_first: bool = False) -> Rule:
    """The loss of every element is computed, and then reduced."""

    def rule(call: OpCall, card: Card) -> None:
        if result_first:
            call.make()
        call.take(*[call.args[0].nbytes] * (copies - bool(call.result.dim())))

    return rule


def _where(call: OpCall, card: Card) -> None:
    result = call.result
    call.take(*(each.numel() * result.element_size() for each in call.args[1:] if each.dtype != result.dtype))


def _roll(call: OpCall, card: Card) -> None:
    """One dimension at a time, each into a new tensor."""
    source = call.args[0]
    held = call.take(copy_bytes(source))
    for _ in call.args[1][1:]:
        previous, held = held, call.take(source.nbytes)
        call.free(previous)


def _to_other_device(call: OpCall, card: Card) -> None:
    """Only a dense stretch of one dtype can be copied between devices."""
    source, result = call.args[0], call.result
    if source.is_cuda and source.device != result.device:
        call.make()
        if source.dtype != result.dtype or source.stride() != result.stride():
            call.take(result.nbytes)


def _scratch(size: Callable[[Any], int]) -> Rule:
    def rule(call: OpCall, card: Card) -> None:
        call.take(size(call.args))

    return rule


def _family(rule: Rule, *names: str) -> dict[Any, Rule]:
    return {getattr(aten, name): rule for name in names}


_RULES: dict[Any, Rule] = {
    **_family(blas.matmul, "mm", "bmm", "baddbmm", "addmm_", "baddbmm_", "addbmm", "mv", "addmv", "dot"),
    aten.addmm: blas.addmm,
    **_family(layers.row_norm_backward, "native_layer_norm_backward", "_fused_rms_norm_backward"),
    **_family(_copies(0, first=True), "native_layer_norm", "_fused_rms_norm", "_adaptive_avg_pool3d"),
    aten.convolution: layers.convolution,
    aten.convolution_backward: layers.convolution_backward,
    aten.native_batch_norm: layers.batch_norm,
    aten.native_batch_norm_backward: layers.batch_norm_backward,
    aten.cudnn_batch_norm_backward: _copies(1, first=True, like=0),
    aten.native_group_norm: _copies(0, like=0 if GROUP_NORM_KEEPS_CHANNELS_LAST else None),
    aten.native_group_norm_backward: _copies(
        0, 1, first=True, like=1 if GROUP_NORM_KEEPS_CHANNELS_LAST else None
    ),
    # Attention
    # By name alone, since each of the hub's builds has a namespace of its own.
    "_flash_attn_backward": attention.flash_backward_by_token,
    "_flash_attn_varlen_backward": attention.flash_backward_by_token,
    aten._flash_attention_backward: attention.flash_backward_by_token,
    aten._scaled_dot_product_cudnn_attention: attention.cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward: attention.cudnn_backward,
    aten._scaled_dot_product_efficient_attention: attention.efficient_forward,
    aten._scaled_dot_product_efficient_attention_backward: attention.efficient_backward,
    aten._scaled_dot_product_flash_attention_backward: attention.flash_backward,
    **_family(_copies(0), "_softmax", "_log_softmax"),
    aten._log_softmax_backward_data: _copies(0, 1),
    aten._safe_softmax: _safe_softmax,
    aten._softmax_backward_data: _softmax_backward,
    # Reductions and scans
    **_family(_sum, "sum", "nansum", "mean", "prod"),
    **_family(_reduction(Tensor.element_size), "amax", "amin"),
    **_family(_reduction(lambda source: 1), "all", "any"),
    **_family(_reduction(lambda source: 16), "argmax", "argmin"),
    **_family(_reduction(lambda source: 4 * _accumulated(source)), "var", "std", "var_mean", "std_mean"),
    **_family(_scan, "cumsum", "cumprod", "logcumsumexp"),
    **dict.fromkeys((aten.max.default, aten.max.dim, aten.min.default, aten.min.dim), _extreme),
    aten.linalg_vector_norm: _reduction(_accumulated, dim_position=2),
    aten.logsumexp: _logsumexp,
    # Indexing and sorting
    **_family(indexing.index_put, "index_put", "index_put_", "_index_put_impl_"),
    **_family(indexing.masked_scatter, "masked_scatter", "masked_scatter_"),
    aten.embedding: _copies(1, first=True),
    aten.embedding_dense_backward: indexing.embedding_backward,
    aten.masked_scatter_backward: _scratch(lambda args: torch.Size(args[2]).numel() * args[0].element_size()),
    aten.sort: indexing.sort,
    aten.topk: _copies(0),
    aten.roll: _roll,
    aten.native_dropout: lambda call, card: call.make(1, 0),
    aten.where.self: _where,
    aten._to_copy: _to_other_device,
    # Images
    **_family(_copies(0, like=0), "avg_pool2d", "max_pool2d_with_indices", "upsample_nearest2d"),
    **_family(_copies(1, 0, like=1), "avg_pool2d_backward", "max_pool2d_with_indices_backward"),
    **_family(_copies(0, like=0), "upsample_nearest2d_backward", "upsample_bilinear2d_backward"),
    **_family(_copies(0), "upsample_bicubic2d_backward", "upsample_nearest1d_backward", "col2im"),
    **_family(_copies(0), "reflection_pad2d", "reflection_pad2d_backward", "replication_pad2d"),
    aten._adaptive_avg_pool2d: _copies(0, first=True, like=0),
    aten._adaptive_avg_pool2d_backward: _copies(0, like=1),
    aten.im2col: _scratch(lambda args: args[0].nbytes),
    # Losses and transforms
    **_family(_elementwise_loss(1, result_first=True), "mse_loss", "smooth_l1_loss"),
    **_family(_copies(0, first=True), "nll_loss_forward", "nll_loss2d_forward", "_fft_r2c", "_fft_c2c"),
    aten._ctc_loss_backward: _scratch(lambda args: args[6].nbytes),  # the alignments, from the other end
    aten._fft_c2r: _scratch(lambda args: args[0].nbytes),  # cuFFT overwrites its input
    aten.binary_cross_entropy_with_logits: _elementwise_loss(2),
    aten.huber_loss: _elementwise_loss(1),
}
