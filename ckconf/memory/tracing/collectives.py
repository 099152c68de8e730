"""Collectives and FSDP2's own ops in a trace. None of them reaches another rank."""

from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import finished_collective
from ckconf._torch.ops import OpOverload
from ckconf.memory.tracing.arguments import leaves
from ckconf.memory.tracing.ledger import Kind
from ckconf.memory.tracing.module_tracker import OUTSIDE, ROOT
from ckconf.memory.tracing.received import receiver
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Tracer

aten = torch.ops.aten

NAMESPACES = ("c10d", "_c10d_functional", "fsdp")


def run_collective(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if op.namespace == "fsdp":
        return _fsdp_copy(tracer, name, args, kwargs)
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return tracer.run(aten.alias.default, args, {})
    if name == "wait_tensors":
        return [tracer.run(aten.alias.default, (each,), {}) for each in args[0]]
    tracer.communicated |= tracer.phase == "forward" and tracer.modules.current() not in (ROOT, OUTSIDE)
    receive = receiver(op, args, kwargs)
    if name == "all_reduce":
        result = tracer.run(aten.clone.default, args[:1], {"memory_format": torch.contiguous_format})
    elif op.namespace == "c10d":  # its caller has allocated the results
        result = finished_collective(op, args)
    else:
        result = tracer.run_kernel(op, args, kwargs)
    receive(result)
    if tracer.target.kind == "cpu" and ("gather" in name or "reduce_scatter" in name):
        # gloo gathers into a buffer of its own, and reduces a copy of the whole.
        whole = max(each.nbytes for each in leaves((args, result), Tensor))
        tracer.ledger.allocate_briefly(whole, "communication", tracer.modules.current())
    return result


def _fsdp_copy(tracer: Tracer, name: str, args: Any, kwargs: Any) -> Any:
    """These fill buffers that FSDP has allocated, and so tell what the buffers are for."""
    if name == "all_gather_copy_in":
        _, buffer, _, count, rank = args
        _mark(buffer, "communication")
        return tracer.run(aten.slice.Tensor, (buffer, 0, rank * count, (rank + 1) * count), {}), buffer
    if name not in ("split_with_sizes_copy", "chunk_cat"):
        return NotImplemented
    _mark(kwargs["out"], "communication" if name == "chunk_cat" else "parameters")
    tracer.ledger.clock += 1
    return None


def _mark(tensors: Any, kind: Kind) -> None:
    """Their values come from other ranks, and are unknown."""
    for info in map(info_of, leaves(tensors, ShapeTensor)):
        info.recipe = None
        info.allocation.kind = kind
