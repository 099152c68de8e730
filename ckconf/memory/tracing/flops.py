"""FLOPs of the ops that have nearly all of them: matmuls, convolutions and attention."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ckconf._torch.ops import OpOverload, aten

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
    if op.namespace.startswith("flash_attn") and packet.__name__.endswith(("_forward", "_backward")):
        return _flash_attn_products(args, is_backward=packet.__name__.endswith("_backward"))
    formula = flop_registry.get(packet)
    return int(formula(*args, **kwargs, out_val=returned)) if formula else 0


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
