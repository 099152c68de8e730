"""Packed sequences, whose kernels read and write their lengths on the host without asking the dispatcher."""

from functools import partial
from typing import Any

import torch

from ckconf._torch.estimating import kernel_of, without_dispatch
from ckconf._torch.ops import LeanDispatchMode, OpOverload, aten
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Tracer

# Ops made of other ops, each with the position of `batch_sizes`.
READ_BATCH_SIZES = {
    **dict.fromkeys([aten.gru.data, aten.lstm.data, aten.rnn_relu.data, aten.rnn_tanh.data], 1),
    aten._pack_padded_sequence_backward.default: 2,
    aten._pad_packed_sequence.default: 1,
}


def pack(tracer: Tracer, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The kernel copies the rows of each length apart, and then joins them."""
    padded, lengths, batch_first = args
    lengths = tracer.read(tracer.own(lengths))
    with without_dispatch():
        rows, batch_sizes = op(torch.empty(padded.shape[:2], device="cpu"), lengths, batch_first)
    pieces = tracer.run(aten.new_empty.default, (padded, [len(rows), *padded.shape[2:]]), {})
    return tracer.run(aten.clone.default, (pieces,), {}), tracer.own(batch_sizes)


class _RealLengths(LeanDispatchMode):
    """`_pad_packed_sequence` fills a new tensor of lengths by hand."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.empty.memory_format and kwargs.get("dtype") == torch.int64:
            with without_dispatch():
                return op(*args, **kwargs)
        return op(*args, **kwargs or {})


def with_real_batch_sizes(op: OpOverload, *args: Any) -> Any:
    position, run = READ_BATCH_SIZES[op], partial(kernel_of, op, "CompositeImplicitAutograd")
    sizes = args[position]
    if isinstance(sizes, ShapeTensor):
        args = (*args[:position], info_of(sizes).tracer.read(sizes), *args[position + 1 :])
    with _RealLengths():
        return run(*args)
