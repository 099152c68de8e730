"""One recorded op, as a recipe that can run again without the module that called it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.ops import without_autocast, without_function_modes
from ckconf._torch.streams import stream_key
from ckconf.devices import RandomState
from ckconf.graph.ops import flat_results
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.replay.probe import OffloadedCopy
from ckconf.runtime.replay.settings import OpSettings
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.saved.dropping import offers_outputs, withdraw_offers
from ckconf.runtime.saved.values import Value, View
from ckconf.runtime.spec import KeptOps
from ckconf.runtime.tensors import whole_storage
from ckconf.runtime.undo import Undo


class RecipeOwner:
    """What the steps of one region call have in common."""

    def __init__(self, region: Region, module: nn.Module, residency: Residency | None) -> None:
        self.region = region
        self.module, self.residency = module, residency
        # An offered output is made again while FSDP has freed the weights. The rule alone says whether they
        # are gathered for that, so that all ranks agree.
        is_freed = self.residency is not None and not self.residency.swaps and offers_outputs(region)
        self.gathers = is_freed and not _keeps_all_products(region.spec.keep)
        self.copies_vectors = is_freed and not self.gathers
        self.keeps_recipes = False  # so that a check can make a value several times


def _keeps_all_products(keep: Iterable[KeptOps]) -> bool:
    everywhere = (entry.ops for entry in keep if entry.inside is None and entry.every == 1)
    return {"matmul", "conv"} <= set().union(*everywhere)


class TapeValue(Value):
    read = False  # by a step, which a later write must not disturb
    origin: Tensor | None = None  # the model's own tensor, until the region ends


class Template:
    """Stands for a tensor of which an op reads only the shape, as `rand_like` does."""

    __slots__ = ("_device", "_dtype", "_shape", "_strides")

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._strides = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device

    def make(self) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=self._device)


class OpRecipe:
    # What it writes to: the old value, whether its memory may be reused, and the new value.
    rewrites: Sequence[tuple[TapeValue, bool, weakref.ref[TapeValue] | None]] = ()
    draws: tuple[RandomState, Any] | None = None
    settings: OpSettings | None = None  # for the ops whose kernels they choose
    obeys_autocast = False  # the tape sees torch's own ops after autocast, and all else before

    def __init__(self, owner: RecipeOwner, function: Callable[..., Any]) -> None:
        self.owner = owner
        self.function = function
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.inputs: list[TapeValue] = []
        self.outputs: list[tuple[int, weakref.ref[TapeValue]]] = []  # by place among the results
        self.default_dtype = torch.get_default_dtype()

    def made_first(self, value: TapeValue) -> bool:
        """Whether `value` is anything but a further result, after the op's first."""
        return not any(place and reference() is value for place, reference in self.outputs)

    def run(self) -> None:
        withdraw_offers()
        with ReplayOf(self.owner.region):
            if (
                self.draws is None
                and self.settings is None
                and self.default_dtype is torch.get_default_dtype()
            ):
                self._run_on({value: value.get() for value in self.inputs})
            else:
                self._run_as_recorded()

    def _run_as_recorded(self) -> None:
        with Undo() as undo:
            bases = {value: value.get() for value in self.inputs}
            if self.settings is not None:
                self.settings.restore(undo)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            if self.draws is not None:
                stream, state = self.draws
                undo.callback(stream.set, stream.get())
                stream.set(state)
            self._run_on(bases)

    def _run_on(self, bases: dict[TapeValue, Tensor]) -> None:
        with nullcontext() if self.obeys_autocast else without_autocast(), without_function_modes():
            for old, reusable, _ in self.rewrites:
                if not reusable:
                    bases[old] = whole_storage(bases[old]).clone()
            kwargs = self.kwargs and dict(zip(self.kwargs, _thaw(self.kwargs.values(), bases), strict=True))
            result = self.function(*_thaw(self.args, bases), **kwargs)
        results = flat_results(result)
        for place, reference in self.outputs:
            self._fill(reference, results[place])
        for old, reusable, new in self.rewrites:
            if reusable:
                old.tensor = None
            if new is not None:
                self._fill(new, bases[old])

    def _fill(self, reference: weakref.ref[TapeValue], tensor: Tensor) -> None:
        value = reference()
        if value is not None and value.recipe is not None and value.tensor is None:
            if self.owner.keeps_recipes:
                value.tensor, value.stream = tensor, stream_key(tensor)
            else:
                value.fill(tensor)


def _thaw(arguments: Iterable[Any], bases: dict[Any, Tensor]) -> list[Any]:
    thawed = []
    for argument in arguments:
        kind = type(argument)
        if kind is View:
            argument = argument.layout.over(bases[argument.value])
        elif kind is list:
            argument = _thaw(argument, bases)
        elif kind is tuple:
            argument = tuple(_thaw(argument, bases))
        elif kind is Template:
            argument = argument.make()
        elif kind is OffloadedCopy:
            argument = argument.contents()
        thawed.append(argument)
    return thawed
