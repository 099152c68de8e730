"""One call of a torch function on stand-ins, and the pieces from which its result is built."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.modes.chunked_loss import history
from ckconf.runtime.modes.chunked_loss.expression import Apply, Operand, Paired, RowIds, Term
from ckconf.runtime.modes.chunked_loss.history import Invocation
from ckconf.runtime.modes.chunked_loss.logits import Logits, NotByRows, make_logits
from ckconf.runtime.modes.chunked_loss.passes import RowTask, run_pass
from ckconf.runtime.modes.chunked_loss.reduction import Reduction
from ckconf.runtime.modes.tiling.gradients import Fill, needs_loss_scale
from ckconf.runtime.modes.tiling.rows import put_rows
from ckconf.runtime.replay.probe import LazyCopy
from ckconf.runtime.tensors import has_foreign_memory, is_gapless, is_strided

_COPIED_COLUMNS = 16
_DEEPEST = 100  # ops in an expression, which is evaluated by recursion


class Use:
    def __init__(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.name, self.function = name, function
        self.first: Logits = next(history.find((args, kwargs), Logits))
        self.source = self.first.meaning
        self._copies: list[LazyCopy] = []
        self.args, self.kwargs = history.replace(_as_now((args, kwargs)), Tensor, self._protected)
        self.tensors: list[Tensor] = list(history.find((self.args, self.kwargs), Tensor))
        self._blanks: dict[Term, Tensor] = {}  # each operand on one row of zeros

    def node_of(self, value: Any, *, columns: int | None = None) -> Any:
        """An argument as a node. A tensor must broadcast to the first stand-in, with `columns` if given."""
        if not isinstance(value, Tensor):
            return value
        axis, rows = self.source.axis, self.source.rows
        shape = list(self.first.shape)
        shape[axis] = shape[axis] if columns is None else columns
        if isinstance(value, Logits):
            other = value.meaning
            require(list(value.shape) == shape and other.axis == axis and other.node is not None)
            assert other.node is not None
            is_aligned = other.head is self.source.head and np.array_equal(other.rows.ids, rows.ids)
            node = other.node if is_aligned else Paired(other.node, other.head, other.rows, rows)
            return self._noted(node, torch.zeros(1, shape[axis], dtype=value.dtype, device=value.device))
        require(value.ndim <= len(shape))
        require(all(size in (1, full) for size, full in zip(value.shape[::-1], shape[::-1], strict=False)))
        if value.ndim == 0:
            return self.shared(value)
        value = value[(None,) * (len(shape) - value.ndim)].movedim(axis, -1)
        if columns is None and value.numel() == value.shape[-1]:
            return self.shared(value.reshape(-1))
        value = value.expand(*rows.ids.shape, -1)
        return self._noted(
            Operand(value, rows, is_shared=not self._copies and value.shape[-1] > _COPIED_COLUMNS),
            value.new_zeros(1, value.shape[-1]),
        )

    def shared(self, value: Tensor | None) -> Term | None:
        require(not isinstance(value, Logits))
        return None if value is None else self._noted(Operand(value, None), value)

    def sample(self, node: Apply) -> list[Tensor]:
        """The node's results on one row, which have the right dtype and width."""
        args, kwargs = history.replace((node.args, node.kwargs), Term, self._blanks.__getitem__)
        try:
            with torch.no_grad():
                return list(history.find(node.function(*args, **kwargs), Tensor))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise NotByRows from error  # on the whole tensor, torch says what is wrong

    def mapped(self, node: Apply, *, is_copy: bool = False) -> Tensor:
        """A new stand-in with the same rows, or a real tensor where that holds less than a stand-in would.

        With `is_copy` it is laid out as the first stand-in is.
        """
        samples = self.sample(node)
        require(len(samples) == 1 and samples[0].ndim == 2 and node.depth <= _DEEPEST)
        sample, head = samples[0], self.source.head
        shape = list(self.first.shape)
        shape[self.source.axis] = sample.shape[1]
        with hidden_from_modes():
            if not (is_copy or all(map(_is_in_order, self.tensors))):
                like = torch.empty_permuted(shape, self._result_order(), dtype=sample.dtype, device="meta")
            elif shape == list(self.first.shape):
                layout = self.kwargs.get("memory_format", torch.preserve_format)
                layout = torch.contiguous_format if self.name == "contiguous" else layout
                like = torch.empty_like(self.layout(), dtype=sample.dtype, memory_format=layout)
            else:
                like = torch.empty(shape, dtype=sample.dtype, device="meta")
        result = self.result(
            node, like, self.source.rows, self.source.axis, is_view=False, device=sample.device
        )
        is_small = result.numel() <= min(head.size, head.count // 4) * head.function.width
        return values_of(result) if is_small and not result.requires_grad else result

    def _result_order(self) -> list[int]:
        """The order of the result's axes in memory. Each op has its own rule, so it is run on miniatures."""
        args, kwargs = history.replace((self.args, self.kwargs), Tensor, _miniature)
        try:
            return _axes_by_stride(self.function(*args, **kwargs))
        except (RuntimeError, IndexError) as error:
            raise NotByRows from error

    def layout(self) -> Tensor:
        """A meta tensor with the first stand-in's shape and strides. Use it hidden from modes."""
        return torch.empty_strided(
            self.first.shape, self.first.stride(), dtype=self.first.dtype, device="meta"
        )

    def result(
        self,
        node: Any,
        like: Tensor,
        rows: RowIds,
        axis: int,
        *,
        is_view: bool,
        device: torch.device | None = None,
    ) -> Logits:
        require(rows is self.source.rows or rows.are_distinct)
        is_inexact = like.is_floating_point() or like.is_complex()
        is_detached = isinstance(node, Apply) and node.function is Tensor.detach
        if not (is_detached or (torch.is_grad_enabled() and is_inexact)):
            node = Apply(Tensor.detach, node)
        aliases = self.source.aliases if is_view else weakref.WeakValueDictionary()
        meaning = replace(self._meaning(self.function), node=node, rows=rows, axis=axis, aliases=aliases)
        has_graph = node.reaches_head or node.trained
        return make_logits(meaning, like, device or self.first.device, self.tensors if has_graph else ())

    def overwrite(self, node: Apply, function: Callable[..., Any]) -> Logits:
        """Make the first stand-in mean `node`, which is `function` of the arguments."""
        first = self.first
        require(self.args[0] is first and len(self.source.aliases) == 1)  # a view would have to change too
        require(torch.is_grad_enabled() or not first.requires_grad)
        self.sample(node)
        meaning = replace(
            self._meaning(function), node=node if torch.is_grad_enabled() else Apply(Tensor.detach, node)
        )
        return make_logits(meaning, first, first.device, self.tensors, into=first)

    def reduced(self, node: Apply, **options: Any) -> tuple[Tensor, ...]:
        """The real results of a node that reduces the columns. `options` are those of `Reduction`."""
        source = self._meaning(self.function)
        assert isinstance(source.history, Invocation)
        samples: Sequence[Tensor] = self.sample(node)
        if options.get("scale") is not None:
            options.setdefault("dtype", samples[0].dtype)
        return Reduction(source, node, source.history, samples, **options).run(self.tensors)

    def _meaning(self, function: Callable[..., Any]) -> Any:
        args, kwargs = history.replace((self.args, self.kwargs), Logits, lambda each: each.meaning.history)
        sources = [each.meaning for each in self.tensors if isinstance(each, Logits)]
        return replace(
            self.source,
            history=Invocation(self.source.head, function, args, kwargs, self._copies),
            heads=frozenset().union(*(each.heads for each in sources)),
            needs_loss_scale=any(each.needs_loss_scale for each in sources)
            or any(needs_loss_scale(each.dtype) for each in self.tensors),
        )

    def _noted(self, node: Term, blank: Tensor) -> Term:
        self._blanks[node] = blank
        return node

    def _protected(self, tensor: Tensor) -> Tensor:
        """The user may change an operand once the call has returned. A large one on a GPU is only watched."""
        if isinstance(tensor, Logits):
            return tensor
        require(is_strided(tensor))
        if tensor.requires_grad and self.source.node is not None and self.source.node.reaches_head:
            # A zero-bubble pipeline wants each weight to join the input's graph at a node of its own.
            tensor = Fill.apply(tensor, tensor.detach, self.source.anchor)
        is_small = tensor.numel() <= _COPIED_COLUMNS * len(self.source.rows) or tensor.ndim < 2
        if is_small or has_foreign_memory(tensor) or tensor.numel() == tensor.shape[-1]:
            return tensor.clone()
        if type(tensor) is Tensor and (lazy := LazyCopy.of(tensor)) is not None:
            self._copies.append(lazy)
            return Fill.apply(tensor, lazy.contents().detach)
        return tensor if torch.is_grad_enabled() else tensor.detach()


def _axes_by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def _is_in_order(tensor: Tensor) -> bool:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and step]
    return strides == sorted(strides, reverse=True)


def _miniature(tensor: Tensor) -> Tensor:
    """Ones on the host, at most two along each axis, with the tensor's order of axes and its broadcasts."""
    shape = [min(size, 2) for size in tensor.shape]
    own = [size if step else 1 for size, step in zip(shape, tensor.stride(), strict=True)]
    blank = torch.empty_permuted(own, _axes_by_stride(tensor), dtype=tensor.dtype, device="cpu")
    return blank.fill_(1).expand(shape)


def _as_now(value: Any) -> Any:
    """The arguments with copies of their lists, arrays and slices' bounds, which the user may yet change."""
    if type(value) in (tuple, list):
        return type(value)(map(_as_now, value))
    if type(value) is dict:
        return {key: _as_now(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(
            *(each if each is None else index(each) for each in (value.start, value.stop, value.step))
        )
    return value.copy() if type(value) is np.ndarray else value


def values_of(logits: Logits) -> Tensor:
    """A stand-in's values, computed by rows into a tensor of its own layout where that is dense."""
    meaning, tensor = logits.meaning, torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    assert meaning.node is not None
    if not logits.is_contiguous() and is_gapless(logits):
        tensor.as_strided_(logits.shape, logits.stride())
    by_row = tensor.movedim(meaning.axis, -1)
    if tensor.numel():
        store = lambda ids, tile: put_rows(by_row, meaning.rows.places(ids), tile[0])  # noqa: E731
        run_pass(meaning.head, [RowTask(meaning.node, meaning.rows, store)], {})
    return tensor


def require(condition: object) -> None:
    if not condition:
        raise NotByRows
