"""`flex_attention` as its compiled kernel runs it: no scores are held, only one number for each query."""

from typing import Any

import torch
from torch import Tensor

from ckconf._torch.stand_ins import inside_compiled_function
from ckconf.memory.tracing.tracer import Tracer

COMPILED = "`flex_attention` will be compiled. As it is, it holds every score, and takes far more than this"

# Ops with no kernel, so that a policy and the planner see attention where the compiled code would run.
_library = torch.library.Library("ckconf", "FRAGMENT")
_library.define("flex_attention(Tensor query, Tensor key, Tensor value) -> (Tensor, Tensor)")
_library.define(
    "flex_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value) -> (Tensor, Tensor, Tensor)"
)
_ops = torch.ops.ckconf


def _forward_results(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The output has its dimensions in the query's order."""
    shape, order = (*query.shape[:3], value.shape[3]), query.dim_order()
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    return output, query.new_empty(query.shape[:3], dtype=torch.float32)


_library.impl("flex_attention", _forward_results, "Meta")
_library.impl("flex_attention_backward", lambda _, *inputs: tuple(map(torch.empty_like, inputs)), "Meta")


class _FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, score: Tensor) -> tuple[Tensor, Tensor]:
        output, row_sums = _ops.flex_attention(query, key, value)
        ctx.save_for_backward(query, key, value, output, row_sums)
        ctx.set_materialize_grads(False)
        return output, row_sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor, ...]:
        query, key, value, output, row_sums = ctx.saved_tensors
        row_products = torch.empty_like(row_sums)
        gradients = _ops.flex_attention_backward(output if grad is None else grad, query, key, value)
        return *gradients, row_products.new_empty(())


def attend(tracer: Tracer, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, *_: Any) -> Any:
    if not inside_compiled_function():
        tracer.assume(COMPILED)
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (
            each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value)
        )
    # One score is really modified, so that a bias which it reads gets its gradient.
    position = query.new_zeros((), dtype=torch.int64)
    score = score_mod(query.new_zeros((), dtype=torch.float32), *[position] * 4)
    output, row_sums = _FlexAttention.apply(query, key, value, score)
    return output, row_sums, row_sums
