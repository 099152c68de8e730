"""Storages that are either at hand or can be made again, and the loop that makes them.

A value refers to its recipe and a recipe to its inputs, never the other way round. Reference
counting then frees whatever no saved tensor still depends on.

Backward runs each node on its forward's stream, and autograd orders only the gradients between streams. So a
value notes the stream that made it, and is handed over when another asks for it.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ckconf._torch.autograd import after_backward, graph_is_retained, in_backward, outside_batched_backward
from ckconf._torch.streams import StreamKey, stream_key, wait_to_read
from ckconf._torch.tensors import version_of
from ckconf.runtime.layout import Layout
from ckconf.runtime.tensors import version_witness
from ckconf.runtime.undo import mark, replaying, undo_since


class Held(Protocol):
    """A tensor that backward will want, wherever it waits."""

    def get(self) -> Tensor: ...


class Recipe(Protocol):
    @property
    def inputs(self) -> Sequence["Value"]: ...

    @property
    def owner(self) -> object:
        """The region call that this recipe is a part of."""

    def run(self) -> None:
        """Fill the values that this recipe makes. Its inputs are at hand."""


class Value:
    """The contents of one storage at one moment."""

    # Every op makes one, so what is seldom set has its default on the class.
    held: Held | None = None
    original: "Original | None" = None
    stream: StreamKey | None = None

    def __init__(self, recipe: Recipe | None = None, tensor: Tensor | None = None) -> None:
        self.recipe = recipe
        self.tensor = tensor  # any tensor on the storage
        if tensor is not None:
            self.stream = stream_key(tensor)

    def is_at_hand(self) -> bool:
        if self.tensor is None and self.original is not None and (found := self.original.find()) is not None:
            self.fill(found)
        return self.tensor is not None or self.held is not None

    def fill(self, tensor: Tensor) -> None:
        self.tensor, self.stream = tensor, stream_key(tensor)
        if graph_is_retained():
            _scratch.add(self)
        else:
            self.recipe = None

    def get(self) -> Tensor:
        if self.tensor is None and not self.is_at_hand():
            _make(self)
        tensor = self.tensor if self.held is None else self.held.get()
        assert tensor is not None
        if self.stream is not None:
            wait_to_read(tensor, self.stream)
        return tensor


class Original:
    """Finds a dropped tensor again if something else has kept it alive and unchanged."""

    __slots__ = ("_storage", "_version", "_witness", "is_shared")

    def __init__(self, tensor: Tensor, *, is_shared: bool) -> None:
        self.is_shared = is_shared  # making it again may communicate, so every rank must
        self._storage = weakref.ref(tensor.untyped_storage())
        self._witness = None if is_shared else version_witness(tensor)
        self._version = version_of(tensor)

    def find(self) -> Tensor | None:
        storage, witness = self._storage(), self._witness
        if storage is None or witness is None or version_of(witness) != self._version:
            return None
        return torch.empty(0, dtype=witness.dtype, device=witness.device).set_(storage)


class View:
    """A tensor over a value."""

    __slots__ = ("layout", "value")

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self.layout = Layout.of(tensor)
        self.value = value

    def get(self) -> Tensor:
        return self.layout.over(self.value.get())


def _make(wanted: Value) -> None:
    """Run the recipes that `wanted` depends on. A loop, as chains outgrow Python's recursion limit."""
    assert wanted.recipe is not None
    if replaying() is None:
        _scratch.begin(wanted.recipe.owner)
    pending, marked = [wanted], mark()
    try:
        with outside_batched_backward():
            while pending:
                if pending[-1].is_at_hand():
                    pending.pop()
                else:
                    pending.extend(_run_or_list_missing(pending[-1].recipe))
    except BaseException:
        undo_since(*marked)
        raise


def _run_or_list_missing(recipe: Recipe | None) -> list[Value]:
    assert recipe is not None
    missing = [value for value in recipe.inputs if not value.is_at_hand()]
    if not missing:
        recipe.run()
    return missing


class _Scratch(threading.local):
    """Values made for a backward that retains its graph.

    Autograd frees nothing then, so they would pile up. They keep their recipes instead, and are
    emptied when backward moves on to another region call.
    """

    def __init__(self) -> None:
        self._values: list[weakref.ref[Value]] = []
        self._owner = 0

    def begin(self, owner: object) -> None:
        if self._owner != id(owner):
            self._owner = id(owner)
            _empty(self._values)

    def add(self, value: Value) -> None:
        # Earlier regions will ask for a dropped output, so it stays until this backward ends.
        batch = [] if value.original is not None else self._values
        if not batch and in_backward():
            after_backward(partial(_empty, batch))
        batch.append(weakref.ref(value))


def _empty(values: list[weakref.ref[Value]]) -> None:
    while values:
        value = values.pop()()
        if value is not None and value.recipe is not None:
            value.tensor = None


_scratch = _Scratch()
