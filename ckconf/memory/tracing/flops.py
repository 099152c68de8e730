"""FLOPs of the ops that have nearly all of them: matmuls, convolutions and attention."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ckconf._torch.ops import OpOverload, aten
from ckconf.graph.ops import facts_of, flash_attn_pass, written_tensors
from ckconf.memory.tracing.arguments import leaves

# torch has no formula for some of these, and in 2.11 none for heads that share keys.
_ATTENTION = {
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient", "flash")),
    *("_scaled_dot_product_flash_attention_for_cpu", "flex_attention"),
}


def count_flops(op: OpOverload, args: Any, kwargs: dict[str, Any], returned: Any) -> int:
    packet = op.overloadpacket
    if packet.__name__ in _ATTENTION:
        return _attention_products(*args[:3])
    if packet.__name__.removesuffix("_backward") in _ATTENTION:
        query, key, value = args[1:4]
        return 2 * _attention_products(query, key, value) + _attention_products(query, key, key) // 2
    if packet is aten._grouped_mm:
        # With two matrices, the groups split the inner dimension, and there is one result for each.
        groups = returned.shape[0] if args[0].dim() == args[1].dim() == 2 else 1
        return 2 * returned.numel() * args[0].shape[-1] // groups
    facts = facts_of(op)
    if way := flash_attn_pass(facts.name):
        return _flash_attn_products(args, is_backward=way == "backward")
    if formula := flop_registry.get(packet):
        return int(formula(*args, **kwargs, out_val=returned))
    return _custom_products(op, args, kwargs, returned) if facts.is_custom and facts.family == "matmul" else 0


def _custom_products(op: OpOverload, args: Any, kwargs: dict[str, Any], returned: Any) -> int:
    """For a custom op that is named as a matmul is. Its first operand with the result's rows is the input."""
    results = [*written_tensors(facts_of(op), args, kwargs), *leaves(returned, torch.Tensor)]
    operands = [each for each in leaves(args, torch.Tensor) if results and each is not results[0]]
    rows = [each for each in operands if each.dim() > 1 and each.shape[:-1] == results[0].shape[:-1]]
    return 2 * results[0].numel() * rows[0].shape[-1] if rows else 0


def _attention_products(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _flash_attn_products(args: Any, *, is_backward: bool) -> int:
    """Its heads come after its tokens. Sequences that are joined end to end count as equally long."""
    query, key = args[1:3] if is_backward else args[:2]
    keys = key.shape[-3]
    if key.dim() == 3:
        starts = next(each for each in args if isinstance(each, torch.Tensor) and each.dtype == torch.int32)
        keys //= len(starts) - 1
    return (10 if is_backward else 4) * query.numel() * keys
