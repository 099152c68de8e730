"""One recorded op, as a recipe that can run again without the module that called it."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch import without_autocast, without_function_modes
from ckconf.runtime.dropping import withdraw_offers
from ckconf.runtime.randomness import Stream
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.sharding import gathered, shards_weights
from ckconf.runtime.tensors import whole_storage
from ckconf.runtime.values import Value, View


class Call:
    """What the steps of one region call have in common."""

    def __init__(self, region: Region, module: nn.Module) -> None:
        self.region = region
        self.sharder = module if shards_weights(module) else None


class TapeValue(Value):
    __slots__ = ("claimed", "kept_bytes", "origin", "read", "source", "weight")

    def __init__(self, *, recipe: "Step | None" = None, tensor: Tensor | None = None) -> None:
        super().__init__(recipe=recipe, tensor=tensor)
        self.read = False  # by a step, which a later write must not disturb
        self.origin: Tensor | None = None  # the model's own tensor, until the region ends
        self.weight: Tensor | None = None
        # A kept result may be exchanged for a saved tensor that follows from it: see Tape.
        self.kept_bytes = 0
        self.claimed = False
        self.source: weakref.ref[TapeValue] | None = None


class Template:
    """Stands for a tensor of which an op reads only the shape, as `rand_like` does."""

    __slots__ = ("_device", "_dtype", "_shape", "_strides")

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._strides = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device

    def make(self) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=self._device)


class Step:
    __slots__ = ("args", "draws", "function", "inputs", "kwargs", "outputs", "owner", "rewrites")

    def __init__(self, owner: Call, function: Callable[..., Any]) -> None:
        self.owner = owner
        self.function = function
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.inputs: list[TapeValue] = []
        self.outputs: list[tuple[int, weakref.ref[TapeValue]]] = []  # by place among the results
        # What it writes to: the old value, whether its memory may be reused, and the new value.
        self.rewrites: list[tuple[TapeValue, bool, weakref.ref[TapeValue] | None]] = []
        self.draws: tuple[Stream, Any] | None = None

    def run(self) -> None:
        withdraw_offers()
        with ReplayOf(self.owner.region), self._weights_at_hand():
            bases = {value: value.get() for value in self.inputs}
            with without_autocast(), without_function_modes():
                self._run_on(bases)

    def _weights_at_hand(self) -> AbstractContextManager[None]:
        sharder = self.owner.sharder
        return (
            nullcontext() if sharder is None else gathered(sharder, [value.weight for value in self.inputs])
        )

    def _run_on(self, bases: dict[TapeValue, Tensor]) -> None:
        for old, reusable, _ in self.rewrites:
            if not reusable:
                bases[old] = whole_storage(bases[old]).clone()
        args = [_thaw(argument, bases) for argument in self.args]
        kwargs = {name: _thaw(argument, bases) for name, argument in self.kwargs.items()}
        if self.draws is None:
            result = self.function(*args, **kwargs)
        else:
            stream, state = self.draws
            present = stream.get()
            stream.set(state)
            try:
                result = self.function(*args, **kwargs)
            finally:
                stream.set(present)
        results = flat_results(result)
        for place, reference in self.outputs:
            _fill(reference, results[place])
        for old, reusable, new in self.rewrites:
            if reusable:
                old.tensor = None
            if new is not None:
                _fill(new, bases[old])


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, tuple | list):
        return [result]
    return [item for part in result for item in flat_results(part)]


def _fill(reference: weakref.ref[TapeValue], tensor: Tensor) -> None:
    value = reference()
    if value is not None and value.recipe is not None and value.tensor is None:
        value.fill(tensor)


def _thaw(argument: Any, bases: dict[Any, Tensor]) -> Any:
    kind = type(argument)
    if kind is View:
        return argument.over(bases[argument.value])
    if kind is list:
        return [_thaw(item, bases) for item in argument]
    return argument.make() if kind is Template else argument
