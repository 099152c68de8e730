"""Kernels that send CPU shape tensors down the paths that CUDA tensors take. `patches` registers them.

Backward on CUDA tensors needs a GPU even when they hold no data. So they stay on the CPU, and for as long
as the trace lasts the dispatcher gets stand-in kernels for the ops that choose by device.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckconf._torch.estimating import (
    below_autograd,
    suggest_memory_format,
)
from ckconf._torch.ops import OpOverload, aten, without_autocast
from ckconf._torch.releases import GROUP_NORM_SAVES_A_COPY
from ckconf.cards import Card
from ckconf.devices.cuda.attention import choose_attention
from ckconf.memory.state import dense_parts
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.shape_tensor import ShapeTensor

# Of the ops that CUDA's autocast knows, those that don't run in float32.
IN_HALF = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linalg_multi_dot"),
    *("linalg_vecdot", "linear", "matmul", "mm", "mv", "prelu"),
    *("_scaled_dot_product_flash_attention", "scaled_dot_product_attention"),
}
_IN_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add"),
    *("tensordot", "vdot"),
}
_RESULT_IN_FLOAT32 = {"cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "prod", "sum"}
ATTENTION = aten.scaled_dot_product_attention.default
_SOFTMAXES = {"softmax": aten._softmax.default, "log_softmax": aten._log_softmax.default}


def if_traced(kernel: Callable[..., Any], usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Other threads, such as a data loader's, still get what the CPU does."""
    is_traced = isinstance(args[0], ShapeTensor) or isinstance(next(dense_parts(args[:1]), None), ShapeTensor)
    return (kernel if is_traced else usual)(*args, **kwargs)


def autocast(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    half = torch.get_autocast_dtype("cpu")
    with without_autocast():
        if name in _SOFTMAXES or name in _RESULT_IN_FLOAT32:
            return _with_float32_result(op, name, args, kwargs)
        if name in _IN_WIDEST:
            mixed = any(each.dtype == torch.float32 for each in leaves((args, kwargs), Tensor))
            dtype = torch.float32 if mixed else half
        else:
            dtype = half if name in IN_HALF else torch.float32
        args, kwargs = mapped((args, kwargs), Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t)
        return op(*args, **kwargs)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _with_float32_result(op: OpOverload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    dtype_given = kwargs.get("dtype") is not None or isinstance(args[-1], torch.dtype)
    if dtype_given or not _is_eligible(args[0]):
        return op(*args, **kwargs)
    return op(*args, **kwargs, dtype=torch.float32)


def _softmax(name: str, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The kernel widens float16 as it goes, though not bfloat16."""
    widens = input.dtype == torch.float16 and dtype == torch.float32
    return _SOFTMAXES[name](input if widens or dtype is None else input.to(dtype), dim, widens)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel saves a mask of one byte an element, where the CPU saves one of the input's dtype."""
    if train and 0 < p < 1 and input.numel():
        return aten.native_dropout(input, p, train)[0]
    return aten.dropout.default.decompose(input, p, train)


def attention(
    card: Card,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = (query, key, value)
    backend = choose_attention(card, tensors, attn_mask, dropout_p, is_causal, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if backend == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(
            *tensors, attn_mask, trains, dropout_p, is_causal, scale=scale
        )[0]
    if backend == "flash":
        width = query.shape[-1]
        padded = [functional.pad(each, (0, -width % 8)) if width % 8 else each for each in tensors]
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., :width] if width % 8 else output
    if backend == "efficient":
        if attn_mask is not None:
            if any(stride % 8 for stride in attn_mask.stride()[:-1]):
                length = attn_mask.shape[-1]
                attn_mask = functional.pad(attn_mask, (0, 8 - length % 8))[..., :length]
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            *tensors, attn_mask, trains, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


class _FusedRmsNorm(torch.autograd.Function):
    """Saves its input and one number a row, where the CPU saves several full-size intermediates."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
    ) -> Tensor:
        with below_autograd():
            output, scales = aten._fused_rms_norm(input, shape, weight, eps)
        ctx.save_for_backward(input, weight, scales)
        ctx.shape = shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, scales = ctx.saved_tensors
        needed = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        of_input, of_weight = aten._fused_rms_norm_backward(grad, input, ctx.shape, scales, weight, needed)
        return of_input, None, of_weight, None


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != input.dtype:
        return aten.rms_norm.default.decompose(input, shape, weight, eps)
    return _FusedRmsNorm.apply(input, shape, weight, eps)


def _batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any) -> Tensor:
    """cuDNN, which takes all but bfloat16, needs a dense input, and that copy is what is saved."""
    if weight is not None and bias is not None and input.dim() > 2 and input.dtype != torch.bfloat16:
        input = input.contiguous(memory_format=suggest_memory_format(input))
    return aten.batch_norm.default.decompose(input, weight, bias, *args)


def _group_norm(input: Tensor, *args: Any) -> Tensor:
    return aten.group_norm.default.decompose(input.contiguous(), *args)


CHOSEN_BY_DEVICE: dict[OpOverload, Callable[..., Any]] = {
    aten.batch_norm.default: _batch_norm,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.log_softmax.int: partial(_softmax, "log_softmax"),
    aten.softmax.int: partial(_softmax, "softmax"),
}
if GROUP_NORM_SAVES_A_COPY:
    CHOSEN_BY_DEVICE[aten.group_norm.default] = _group_norm
