"""What CUDA's sorts allocate inside, and the indexing ops that sort in order to be deterministic."""

import torch
from torch import Tensor

from ckconf.cards import Card
from ckconf.devices.cuda.layers import copy_bytes
from ckconf.devices.requests import OpCall

_INDEX = 8
_FLOAT32 = 4


def sort(call: OpCall, card: Card) -> None:
    """Short rows are sorted in place. A radix sort takes long ones one by one, and others all together."""
    source = call.args[0]
    if not source.dim():
        return
    dim = call.argument(1, "dim", -1)
    length, count = source.shape[dim], source.numel()
    call.make()
    if length <= 4096:
        return
    if not source.movedim(dim, -1).is_contiguous():
        call.take(source.nbytes, source.nbytes, count * _INDEX)
    if length == count or length >= 1_000_000:
        call.take(length * _INDEX, length * (_INDEX + source.element_size()))
    else:
        call.take(count * _INDEX, count * _INDEX, source.nbytes, count * _INDEX + source.nbytes)


def embedding_backward(call: OpCall, card: Card) -> None:
    """Many indices are sorted, and each run of up to ten equal ones is summed in a float32 row of its own."""
    grad, indices, rows = call.args[:3]
    call.take(copy_bytes(indices), copy_bytes(grad))
    count, width = indices.numel(), grad.shape[-1]
    if count <= 3072 and not call.args[4]:
        return
    call.take(indices.nbytes, indices.nbytes)
    call.borrow(indices.nbytes, 2 * indices.nbytes)
    call.make()
    distinct = min(count, rows)
    runs = distinct + count // 10
    call.take(indices.nbytes, distinct * _INDEX, distinct * _INDEX, runs * _INDEX)
    # With few rows to write, the runs are added atomically instead.
    if distinct * -(-width // 1024) < 4 * card.multiprocessors and runs > 4 * distinct:
        call.take(runs * _INDEX, 0 if grad.element_size() > 2 else rows * width * _FLOAT32)
    else:
        call.take(runs * width * max(grad.element_size(), _FLOAT32))


def index_put(call: OpCall, card: Card) -> None:
    """To accumulate, it sorts the flattened indices and reads the values as one dense tensor."""
    target, indices, values = call.args[:3]
    given: list[Tensor] = [each for each in indices if each is not None]
    if not call.argument(3, "accumulate") or any(each.dtype == torch.bool for each in given):
        return
    count = torch.broadcast_shapes(*(each.shape for each in given)).numel()
    call.make()
    call.take(copy_bytes(target), count * _INDEX, copy_bytes(values), count * _INDEX, count * _INDEX)
    call.take(count * _INDEX, 2 * count * _INDEX)


def masked_scatter(call: OpCall, card: Card) -> None:
    """A running count of the mask, at the target's shape, says where each value comes from."""
    target, mask, source = call.args
    call.make()
    call.take(copy_bytes(mask.expand(target.shape)), target.numel() * _INDEX, copy_bytes(source))
