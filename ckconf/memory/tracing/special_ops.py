"""Ops that the tracer cannot run from their layouts alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import is_only_composite, kernel_of, without_dispatch, written_arguments
from ckconf._torch.ops import OpOverload, aten
from ckconf.memory.tracing import collectives, quantized
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.packed import pack
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Handler, Tracer
from ckconf.memory.tracing.values import UnknownValueError, given
from ckconf.runtime.layout import Layout


@cache
def handler_for(op: OpOverload) -> Handler | None:
    if op.namespace == "profiler":
        return _untraced
    if op.namespace in collectives.NAMESPACES:
        return collectives.run_collective
    if op.namespace == "bitsandbytes":
        return quantized.run_op
    if op.name().startswith(("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd")):
        return _one_by_one
    if is_only_composite(op):
        return _taken_apart
    return _HANDLERS.get(op) or _HANDLERS.get(op.overloadpacket)


def _untraced(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _taken_apart(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Autograd does this, but a tensor subclass, such as a jagged one, calls ops from below autograd."""
    with tracer:
        return kernel_of(op, "CompositeImplicitAutograd", *args, **kwargs)


def _one_by_one(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """An op on all the weights at once is never seen twice, while its parts repeat in every layer."""
    count = len(args[0]) if isinstance(args[0], list) else 1
    if count < 2 or any(isinstance(each, Tensor) and each.dim() for each in args):
        return NotImplemented
    operands = leaves(args, Tensor)
    changed = leaves([args[position : position + 1] for position, _ in written_arguments(op)], Tensor)
    if tracer.phase == "optimizer" and written_arguments(op) and any(each.dim() for each in args[0]):
        # An update in place allocates nothing, and depends on the gradients.
        for tensor in leaves(changed, ShapeTensor):
            info_of(tensor).recipe = None
        tracer.ledger.clock += 1
        tracer.launch([*operands, *changed])
        return None
    tracer.is_in_list_op = True
    try:
        results = [
            tracer.run(op, [each[i : i + 1] if isinstance(each, list) else each for each in args], kwargs)
            for i in range(count)
        ]
    finally:
        tracer.is_in_list_op = False
    tracer.launch([*operands, *changed, *leaves(results, Tensor)])
    return None if results[0] is None else [tensor for (tensor,) in results]


def _constant(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """`torch.tensor` fills a real tensor, then shows it to the dispatcher."""
    (tensor,) = args
    if isinstance(tensor, ShapeTensor):
        return NotImplemented
    layout, nbytes = Layout.of(tensor), tensor.untyped_storage().nbytes()
    layout = layout._replace(device=tracer.place(layout.device))
    # A GPU's program would keep a bare number, such as Adam's step count, on the host.
    booked = 0 if tracer.stands_in and tensor.dim() == 0 else nbytes
    info = tracer.new_storage(booked, layout, "temporaries", tracer.modules.current(), given(tensor))
    return ShapeTensor.owning(layout, nbytes, info)


def _item(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    real = tracer.read(tracer.own(args[0]))
    with without_dispatch():
        return real.item()


def _index(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Indexing by a mask needs the values of the mask only, however large the tensor is."""
    if not any(map(_is_mask, args[1])):
        return NotImplemented
    indices: list[Tensor | None] = []
    for index in args[1]:
        if _is_mask(index):
            indices += tracer.run(aten.unbind.int, (tracer.run(aten.nonzero.default, (index,), {}), 1), {})
        else:
            indices.append(index)
    return tracer.run(op, (args[0], indices), {})


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _masked_select(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    shape = list(torch.broadcast_shapes(*(each.shape for each in args)))
    source, mask = (tracer.run(aten.expand.default, (each, shape), {}) for each in args)
    return tracer.run(aten.index.Tensor, (source, [mask]), {})


def _ctc_loss(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The table of alignments is as wide as the longest target, whatever the scores are."""
    scores, lengths = args[0], tracer.own(args[3]).tolist()
    steps, batch, _ = scores.shape
    shapes = [batch], [batch, steps, 2 * max(lengths) + 1]
    return tuple(tracer.run(aten.new_empty.default, (scores, shape), {}) for shape in shapes)


def _set_storage(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Points a shape tensor at another's storage, which the real kernel does without touching data."""
    if len(args) == 1:
        op, args = aten.set_.source_Tensor, (args[0], tracer.run(aten.new_empty.default, (args[0], [0]), {}))
    target, source = args[:2]
    if not isinstance(target, ShapeTensor) or not (isinstance(source, Tensor) or hasattr(source, "info")):
        raise UnknownValueError("it works on a real tensor's storage")
    args = mapped(args, Tensor, tracer.own)
    with without_dispatch():
        return op(*args, **kwargs)


_HANDLERS: dict[Any, Handler] = {
    aten._pin_memory.default: lambda tracer, op, args, kwargs: tracer.run(aten.clone.default, args[:1], {}),
    aten.is_pinned.default: lambda tracer, op, args, kwargs: (
        isinstance(args[0], ShapeTensor) or NotImplemented
    ),
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._local_scalar_dense.default: _item,
    aten._pack_padded_sequence.default: pack,
    aten.index.Tensor: _index,
    aten.lift_fresh.default: _constant,
    aten.masked_select.default: _masked_select,
    aten.record_stream.default: lambda *_: None,
    aten.set_: _set_storage,
}
