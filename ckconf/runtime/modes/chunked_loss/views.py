"""The ops that pick or rearrange a stand-in's rows. They change which rows it has, and compute nothing."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.modes.chunked_loss import history
from ckconf.runtime.modes.chunked_loss.expression import Apply, RowIds
from ckconf.runtime.modes.chunked_loss.logits import Logits, NotByRows
from ckconf.runtime.modes.chunked_loss.use import Use, require


def _on_layout(use: Use) -> tuple[Any, bool]:
    """The call on a meta tensor, which gives the result's strides, and whether that shares its memory."""
    require(use.args and use.args[0] is use.first and len(use.tensors) == 1)
    with hidden_from_modes():
        layout = use.layout()
        result = use.function(layout, *use.args[1:], **use.kwargs)
        return result, all(
            t.untyped_storage() is layout.untyped_storage() for t in history.find(result, Tensor)
        )


def reshape(use: Use, *args: Any, **kwargs: Any) -> Logits:
    like, is_view = _on_layout(use)
    first, source = use.first, use.source
    require(like.dtype == first.dtype and like.ndim and like.numel() == first.numel())
    # The columns must stay one axis, with as many elements after it.
    width, after = first.shape[source.axis], first.shape[source.axis + 1 :].numel()
    axes = [a for a in range(like.ndim) if like.shape[a] == width and like.shape[a + 1 :].numel() == after]
    require(axes)
    rows = RowIds(source.rows.ids.reshape(like.shape[: axes[-1]] + like.shape[axes[-1] + 1 :]))
    return use.result(source.node, like, rows, axes[-1], is_view=is_view)


def permute(use: Use, *args: Any, **kwargs: Any) -> Logits:
    like, _ = _on_layout(use)
    with hidden_from_modes():
        numbered = torch.empty(list(range(2, like.ndim + 2)), device="meta")
        order = [size - 2 for size in use.function(numbered, *use.args[1:], **use.kwargs).shape]
    axis = use.source.axis
    rows = RowIds(use.source.rows.ids.transpose([each - (each > axis) for each in order if each != axis]))
    return use.result(use.source.node, like, rows, order.index(axis), is_view=True)


def detach(use: Use, logits: Logits) -> Logits:
    with hidden_from_modes():
        like = use.layout()
    return use.result(
        Apply(Tensor.detach, use.source.node), like, use.source.rows, use.source.axis, is_view=True
    )


def _along(logits: Tensor, dim: int, index: Any) -> Tensor:
    require(isinstance(logits, Logits) and -logits.ndim <= dim < logits.ndim)
    return logits[(*[slice(None)] * (dim % logits.ndim), index)]


def narrow(use: Use, input: Logits, dim: int, start: int, length: int) -> Tensor:
    _on_layout(use)
    start %= max(input.shape[dim], start + 1)
    return _along(input, dim, slice(start, start + length))


def select(use: Use, input: Logits, dim: int, index: int) -> Tensor:
    return _along(input, dim, index)


def index_select(use: Use, input: Logits, dim: int, index: Tensor) -> Tensor:
    require(index.ndim == 1)
    return _along(input, dim, index)


def unbind(use: Use, input: Logits, dim: int = 0) -> tuple[Tensor, ...]:
    require(dim % input.ndim != use.source.axis)
    return tuple(_along(input, dim, place) for place in range(input.shape[dim]))


def split(use: Use, input: Logits, sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    stops = np.cumsum([0, *(piece.shape[dim] for piece in _on_layout(use)[0])]).tolist()
    require(stops[-1] == input.shape[dim])  # `tensor_split` may give pieces that overlap
    return tuple(_along(input, dim, slice(start, stop)) for start, stop in pairwise(stops))


def join(use: Use, tensors: Sequence[Tensor], dim: int = 0) -> Logits:
    """`cat` or `stack`, of different rows of the same thing."""
    first, source, stacks = use.first, use.source, use.name == "stack"
    assert source.node is not None
    meanings = [each.meaning for each in tensors if isinstance(each, Logits)]
    require(len(meanings) == len(tensors) and source.axis == first.ndim - 1)
    require(all(m.head is source.head and m.axis == source.axis for m in meanings))
    require(all(m.node is not None and m.node.key == source.node.key for m in meanings))
    dim %= first.ndim + stacks
    try:
        ids = (np.stack if stacks else np.concatenate)([each.rows.ids for each in meanings], dim)
    except ValueError as error:  # along the columns, or of other shapes
        raise NotByRows from error
    return use.result(
        source.node, _contiguous(first, ids, first.shape[-1]), RowIds(ids), ids.ndim, is_view=False
    )


def _contiguous(logits: Logits, ids: np.ndarray, width: int) -> Tensor:
    with hidden_from_modes():
        return torch.empty(*ids.shape, width, dtype=logits.dtype, device="meta")


def _columns(tile: Tensor, start: int, stop: int, step: int) -> Tensor:
    return tile[:, start:stop:step]


def _chosen_columns(tile: Tensor, index: Tensor) -> Tensor:
    return tile[:, index]


def getitem(use: Use, logits: Logits, index: Any) -> Tensor:
    source = use.source
    require(logits is use.first and source.axis == logits.ndim - 1 and not list(history.find(index, Logits)))
    of_rows, column = _split_index(index if isinstance(index, tuple) else (index,), logits.ndim)
    is_basic = all(item is None or isinstance(item, slice | int) for item in of_rows)
    if isinstance(column, slice):
        ids, columns = _indexed(source.rows.ids, of_rows), range(logits.shape[-1])[column]
        node = source.node
        if len(columns) < logits.shape[-1] or columns.step != 1:
            require(columns.step > 0)
            node = Apply(_columns, node, columns.start, columns.stop, columns.step)
        like = _on_layout(use)[0] if is_basic else _contiguous(logits, ids, len(columns))
        return use.result(node, like, RowIds(ids), ids.ndim, is_view=is_basic)
    require(isinstance(column, Tensor | list))  # one column is a view, which a write must reach
    column = torch.as_tensor(column, device=logits.device)
    require(column.dtype in (torch.int32, torch.int64))
    if is_basic and column.ndim == 1 and all(item == slice(None) for item in of_rows):
        return use.mapped(Apply(_chosen_columns, use.node_of(logits), use.shared(column)))
    if is_basic:
        require(column.ndim == 1)
        return logits[(*of_rows, slice(None))][..., column]
    # As in logits[arange(n), labels].
    require(all(isinstance(item, Tensor | list | range) for item in of_rows))
    rows = logits[(*of_rows, slice(None))]
    require(isinstance(rows, Logits) and rows.whole is None and rows.shape[:-1] == column.shape)
    return rows.gather(-1, torch.where(column < 0, column + logits.shape[-1], column).long()[..., None])[
        ..., 0
    ]


def _split_index(index: tuple[Any, ...], ndim: int) -> tuple[tuple[Any, ...], Any]:
    """The part for the other axes, in full, and the part for the last."""

    def axes_taken(item: Any) -> int:
        if item is None or item is Ellipsis:
            return 0
        require(not isinstance(item, bool) and isinstance(item, slice | int | Tensor | list | range))
        require(not isinstance(item, list) or all(type(each) is int for each in item))
        require(not isinstance(item, Tensor) or item.ndim)
        return item.ndim if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) else 1

    left = ndim - sum(map(axes_taken, index))
    gaps = [place for place, item in enumerate(index) if item is Ellipsis] or [len(index)]
    require(left >= 0 and len(gaps) == 1)
    full = (*index[: gaps[0]], *[slice(None)] * left, *index[gaps[0] + 1 :])
    require(axes_taken(full[-1]) == 1)
    return full[:-1], full[-1]


def _indexed(ids: np.ndarray, index: tuple[Any, ...]) -> np.ndarray:
    """By torch's rules, which are not quite NumPy's."""
    arrays = [item.cpu().numpy() if isinstance(item, Tensor) else item for item in index]
    with hidden_from_modes():
        on_host = [torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in arrays]
        return torch.from_numpy(np.array(ids))[tuple(on_host)].numpy().copy()
