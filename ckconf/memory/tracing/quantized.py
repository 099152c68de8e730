"""What a trace needs to know of bitsandbytes. Nothing here imports it before the model has."""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.estimating import kernel_of
from ckconf._torch.ops import OpOverload
from ckconf.memory.tracing.composite import composite_kernel
from ckconf.memory.tracing.tracer import Tracer
from ckconf.runtime.residency.offloaded import kind_of

NO_OUTLIERS = "no input of an 8-bit layer is an outlier, which would be multiplied in 16 bits"

# Ops whose kernel is the same Python code on every device, or for gemm_4bit does the same on a GPU: only
# for a few hundred rows or less has it a kernel that needs no dequantized weight.
_IN_PYTHON = {"gemm_4bit", "int8_mixed_scaled_mm", "int8_scaled_mm"}
_IN_PYTHON_ON_A_CPU = {
    *("int8_linear_matmul", "int8_mm_dequant"),
    *("optimizer_update_32bit", "optimizer_update_8bit_blockwise"),
}


def run_op(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    body = _body_of(op, tracer.target.kind)
    if body is None:
        return NotImplemented
    if op.name() == "bitsandbytes::int8_mixed_scaled_mm":
        tracer.assume(NO_OUTLIERS)
    return tracer.run_kernel(op, args, kwargs, lambda _, *call: composite_kernel(tracer, body, *call))


def _body_of(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """A function of other ops that allocates what the op does on a "cpu" or on "cuda", if it has scratch."""
    name = op.overloadpacket.__name__
    if name in _IN_PYTHON:
        return partial(kernel_of, op, "CompositeExplicitAutograd")
    if device == "cpu" and name in _IN_PYTHON_ON_A_CPU:
        return partial(kernel_of, op, "CPU")
    return _STAND_INS.get(name)


def _int8_rows(rows: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    scales = rows.new_empty(rows.shape[:-1].numel(), dtype=torch.float32)
    quantized = rows.new_empty(rows.shape, dtype=torch.int8)
    if not threshold:
        return quantized, scales, None
    rows.abs().ge(threshold)  # the search for outliers
    return quantized, scales, rows.new_empty(0, dtype=torch.int64)


def _int8_rows_and_columns(rows: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_row, row_scales, outliers = _int8_rows(rows, threshold)
    column_scales = rows.abs().amax(0).float()
    return by_row, (rows * 127 / column_scales).round().to(torch.int8), row_scales, column_scales, outliers


def _rescaled(
    product: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype | None = None, bias: Any = None
) -> Tensor:
    """The CUDA kernel writes only float16."""
    return torch.empty_like(product, dtype=torch.float16).to(dtype or torch.float16)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "int8_double_quant": _int8_rows_and_columns,
    "int8_mm_dequant": _rescaled,
    "int8_vectorwise_quant": _int8_rows,
}


def load_quantized(
    modules: list[nn.Module], copy_of: Callable[[Any], Any], *, stands_in_for_cuda: bool
) -> None:
    """Gives a copied model's quantized layers the weights that they will have on their device.

    bitsandbytes quantizes a weight as it moves there. Until then it has the shape and dtype of a plain one.
    """
    if (bnb := sys.modules.get("bitsandbytes")) is None:
        return
    known: dict[Any, Any] = {}  # identical layers are worked out once
    for module in modules:
        if stands_in_for_cuda and vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, bnb.nn.Params4bit) and weight.quant_state is None:
                setattr(module, name, loaded := copy_of(_in_4_bits(bnb, weight, known)))
                module.quant_state = loaded.quant_state
            elif isinstance(weight, bnb.nn.Int8Params) and _awaits_8_bits(module, weight):
                setattr(module, name, copy_of(_in_8_bits(bnb, weight)))


def _in_4_bits(bnb: Any, weight: Any, known: dict[Any, Any]) -> Any:
    keys = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    settings = {key: getattr(weight, key) for key in keys}
    # transformers gives the weight of a checkpoint that is already quantized the storage's dtype.
    dtype = weight.dtype if weight.is_floating_point() else weight.module.compute_dtype or torch.float32
    key = (weight.shape, dtype, *settings.values())
    if key not in known:
        whole = torch.empty(weight.shape, dtype=dtype, device="meta")
        known[key] = bnb.functional.quantize_4bit(whole, **settings)
    packed, state = known[key]
    return bnb.nn.Params4bit(_fresh(packed), quant_state=_fresh(state), bnb_quantized=True, **settings)


def _fresh(value: Any) -> Any:
    """A meta tensor or a quantization state like this one, with storages of its own."""
    if isinstance(value, Tensor):
        return value.new_empty(value.shape)
    if not hasattr(value, "absmax"):
        return value
    state = copy(value)
    vars(state).update((name, _fresh(part)) for name, part in vars(value).items())
    return state


def _awaits_8_bits(module: nn.Module, weight: Any) -> bool:
    scales = (weight.SCB, getattr(getattr(module, "state", None), "SCB", None))
    return not weight.has_fp16_weights and all(each is None for each in scales)


def _in_8_bits(bnb: Any, weight: Any) -> nn.Parameter:
    rows = torch.empty(weight.shape, dtype=torch.int8, device="meta")
    return bnb.nn.Int8Params(rows, False, CB=rows, SCB=rows.new_empty(len(rows), dtype=torch.float32))


def is_quantized(weight: Tensor) -> bool:
    is_plain = kind_of(weight).__name__ in ("Parameter", "ShapeTensor", "DTensor")
    return not (is_plain and weight.is_floating_point() and weight.itemsize > 1)


def ignored_quantization(model: nn.Module) -> str | None:
    """The method that the model's config names, if none of its weights is in fact quantized."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if not settings or getattr(model, "is_quantized", False) or any(map(is_quantized, model.parameters())):
        return None
    return method_of(settings)


def method_of(quantization_config: Any) -> str:
    """The method that transformers' settings name. The oldest of bitsandbytes name none."""
    fields = quantization_config if isinstance(quantization_config, dict) else vars(quantization_config)
    method = fields.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in fields else "no method")
    return str(getattr(method, "value", method))
