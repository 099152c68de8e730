"""What has been done to a head's output, as a function of a tile of its rows."""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.tensors import version_of
from ckconf.runtime.replay.sample import sample
from ckconf.runtime.replay.settings import OpSettings

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)


class RowIds:
    """Which of the head's rows a tensor has at each index of its other axes. No row is there twice."""

    def __init__(self, ids: Any) -> None:
        self.ids = np.asarray(ids)

    def __len__(self) -> int:
        return self.ids.size

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.ids, axis=None, kind="stable")

    @cached_property
    def sorted(self) -> np.ndarray:
        return self.ids.reshape(-1)[self._order]

    @property
    def are_distinct(self) -> bool:
        return bool(np.diff(self.sorted).all())

    def places(self, ids: np.ndarray) -> np.ndarray:
        """Where those rows are, in row-major order."""
        return self._order[np.searchsorted(self.sorted, ids)]

    def between(self, first: int, last: int) -> np.ndarray:
        return self.sorted[np.searchsorted(self.sorted, first) : np.searchsorted(self.sorted, last, "right")]


class _Signature:
    """One object for all equal expressions. Nested tuples would take exponential time to hash."""


_signatures: weakref.WeakValueDictionary[Hashable, _Signature] = weakref.WeakValueDictionary()


class Term:
    """As it is, the head's own output. Which head is up to whoever evaluates it."""

    operands: tuple["Term", ...] = ()
    # Equal for nodes that compute the same from any head. None if it takes other tensors.
    signature: Hashable = "output"
    depth = 0
    reaches_head = True  # whether its gradient does
    trained: frozenset[Any] = frozenset()  # the `Operand`s and the other heads that its gradient reaches

    @property
    def key(self) -> Hashable:
        return self.signature or self


OUTPUT = Term()


class Operand(Term):
    """An ordinary tensor. With `rows` it has a row for each of those; without, every row gets all of it."""

    signature, reaches_head = None, False

    def __init__(self, tensor: Tensor, rows: RowIds | None, *, is_shared: bool = False) -> None:
        self.tensor, self.rows, self.version = tensor, rows, version_of(tensor)
        self.sample = sample(tensor, as_values=True) if is_shared else None

    @property
    def trained(self) -> frozenset[Any]:  # type: ignore[override]
        return frozenset([self] if self.tensor.requires_grad else [])


class Paired(Term):
    """A node of another head, or of other rows: `their_rows` lie where `rows` do."""

    signature, reaches_head = None, False

    def __init__(self, node: Term, head: Any, their_rows: RowIds, rows: RowIds) -> None:
        self.node, self.head, self.their_rows, self.rows = node, head, their_rows, rows
        self.depth = node.depth + 1
        self.trained = node.trained | ({head} if node.reaches_head and head.is_trained else set())


class Apply(Term):
    """A function of tiles. Any of its arguments may be a node."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.settings = OpSettings()
        arguments = [*args, *kwargs.values()]
        self.operands = tuple(each for each in arguments if isinstance(each, Term))
        stops = function is Tensor.detach
        self.reaches_head = not stops and any(each.reaches_head for each in self.operands)
        self.trained = frozenset().union(*(each.trained for each in self.operands if not stops))
        parts = [_signature_of(each) for each in arguments]
        autocast = [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
        ]
        whole = function, *kwargs, *parts, *autocast
        self.signature = None if None in parts else _signatures.setdefault(whole, _Signature())
        self.depth = 1 + max((each.depth for each in self.operands), default=0)


class Overwriting(Apply):
    """Its function takes `overwrite=True` if nothing else needs its first argument's memory."""


def _signature_of(argument: Any) -> Any:
    if isinstance(argument, Term):
        return argument.signature
    return (type(argument), argument) if isinstance(argument, _CONSTANTS) else None
