"""Runs an elementwise op on the host's copies of its tensors. That is nearly all that an optimizer does."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.ops import OpOverload
from ckconf.graph.ops import OpFacts, flat_results, written_tensors
from ckconf.runtime.offload import host
from ckconf.runtime.residency.offloaded.tensor import (
    Offloaded,
    has_no_data,
    host_view,
    mapped,
    part_of,
    restored,
)
from ckconf.runtime.tensors import is_gapless, is_strided, unseen

_CPU = torch.device("cpu")
_COPIES = ("copy_", "_to_copy", "clone")
_FILLS = ("zero_", "fill_", "empty_like", "zeros_like", "ones_like", "full_like")
_UPDATES = ("_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_non_finite_check_and_unscale_")


@cache
def is_elementwise(facts: OpFacts) -> bool:
    """A CPU is slow at products, sums a long float32 vector badly, and has another random state."""
    op: Any = facts.op
    if facts.random or not isinstance(op, OpOverload):
        return False
    name = facts.name.removeprefix("aten::")
    if name in (*_COPIES, *_FILLS) or name.startswith(_UPDATES):
        return True
    packet = getattr(torch.ops.aten, single := name.removeprefix("_foreach_").removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    if name.startswith("_foreach_"):
        return single in ("zero", "copy") or (single != "max" and any(map(_is_pointwise, overloads)))
    return _is_pointwise(op)


def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def suits_host(facts: OpFacts, args: Any, kwargs: Any, operands: list[Tensor]) -> bool:
    """For an elementwise op with a tensor that the host computes on."""
    plain = [each for each in operands if not isinstance(each, Offloaded)]
    if not all(map(is_strided, plain)) or kwargs.get("device") not in (None, operands[0].device):
        return False
    if facts.name.startswith("aten::_fused_") and len({each.dtype for each in operands if each.ndim}) > 1:
        return False  # only a GPU's kernel takes moments of another dtype
    if facts.writes:  # a home cannot grow, as an `out=` may
        out = kwargs.get("out")
        return out is None or all(
            each.ndim == 0 or each.shape == getattr(out, "shape", 0) for each in operands
        )
    # `weight.data - rate * weight.grad` may become the weight's memory. A list's results would not fit.
    return isinstance(args[0], list) or all(each.ndim == 0 for each in plain)


def run_on_host(
    facts: OpFacts, args: Any, kwargs: Any, operands: list[Tensor], adopt: Callable[[Tensor], Tensor]
) -> Any:
    """`adopt` makes the op's result of a new tensor on the host, which is a meta tensor in an estimate."""
    written = {id(each): each for each in written_tensors(facts, args, kwargs)}
    parts = [part_of(each) for each in written.values() if isinstance(each, Offloaded)]
    for part in parts:
        part.spare_snapshots()
    if is_unreal := any(map(has_no_data, operands)):
        for part in parts:
            with unseen(True):
                part.release()
        if written:
            return None if isinstance(args[0], list) else next(iter(written.values()))
    if facts.name == "aten::copy_":  # the host may use a home as soon as this returns
        args, kwargs = args[:2], {}
    with unseen(False):
        if not is_unreal and facts.name in ("aten::copy_", "aten::_foreach_copy_"):
            _wait_for_pinned(operands)
        for part in parts:
            part.before_host_write()
        here = {id(each): _meta(each) if is_unreal else _on_host(facts, each) for each in operands}
        if "device" in kwargs:
            kwargs = kwargs | {"device": None}
        args, kwargs = mapped((args, kwargs), lambda each: here[id(each)], Tensor)
        result = facts.run(*args, **kwargs)
        for key, tensor in written.items():
            if not isinstance(tensor, Offloaded) and here[key] is not tensor:
                tensor.copy_(here[key])
    if written:
        return restored(result, {id(here[key]): tensor for key, tensor in written.items()})
    return mapped(result, adopt, Tensor)


def staged_sizes(facts: OpFacts, operands: list[Tensor]) -> list[int]:
    """Of the pinned buffers that the op's tensors on the device pass through, as torch's pool rounds them."""
    return [1 << (each.nbytes - 1).bit_length() for each in operands if _is_staged(facts, each)]


def bytes_passed(facts: OpFacts, args: Any, kwargs: Any, operands: list[Tensor]) -> int:
    """What the op reads and writes. A new result is like the first argument."""
    written = written_tensors(facts, args, kwargs) if facts.writes else tensors_among(args[:1], {})
    return sum(each.nbytes for each in (*operands, *written))


def tensors_among(args: Any, kwargs: Any) -> list[Tensor]:
    found = flat_results([args, list(kwargs.values())])
    return list({id(each): each for each in found if isinstance(each, Tensor)}.values())


def _wait_for_pinned(operands: list[Tensor]) -> None:
    """The device's copy would have queued behind those that still read or write the user's pinned memory."""
    if any(not isinstance(each, Offloaded) and each.is_cpu and each.is_pinned() for each in operands):
        for device in {each.device for each in operands if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _is_staged(facts: OpFacts, tensor: Tensor) -> bool:
    return not isinstance(tensor, Offloaded) and tensor.numel() > 1 and facts.name != "aten::copy_"


def _on_host(facts: OpFacts, tensor: Tensor) -> Tensor:
    if isinstance(tensor, Offloaded):
        return host_view(tensor)
    if not _is_staged(facts, tensor) or (link := host.link_for(tensor.device)) is None:
        return tensor if facts.name == "aten::copy_" else tensor.to(_CPU)
    flat = link.pinned(tensor.nbytes).view(tensor.dtype)
    like = flat.as_strided(tensor.shape, tensor.stride()) if is_gapless(tensor) else flat.view(tensor.shape)
    return like.copy_(tensor)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
