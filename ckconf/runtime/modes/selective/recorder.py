"""Turns each op of a running call into its graph, guides the tape by the partition, and learns the route."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckconf.graph.graph import Op, Storage
from ckconf.graph.keep import KeepFilter
from ckconf.graph.ops import OpFacts, flat_results
from ckconf.graph.partition import Action, Derivation, Partitioner, Version
from ckconf.runtime.modes.selective import batch_norm
from ckconf.runtime.modes.selective.recipes import OpRecipe, TapeValue
from ckconf.runtime.modes.selective.route import (
    Event,
    Handling,
    Route,
    is_in_place,
    is_torchs_own,
    signature_of,
)
from ckconf.runtime.modes.selective.tape import Tape, Track, Written, is_whole
from ckconf.runtime.tensors import is_strided


@dataclass(slots=True, eq=False)
class _Function:
    """One call of a torch function."""

    event: Event
    ops: list["_Op"] = field(default_factory=list)
    has_views: bool = False
    writes: bool = False
    saved: set[int] = field(default_factory=set)
    result: int | None = None  # if it returned one tensor
    results: set[int] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class _Op:
    event: Event
    op: Op
    function: _Function | None
    recipe: Derivation | None = None
    places: dict[int, int] = field(default_factory=dict)  # among its results, by storage


class Recorder:
    """A `Guide` for a call, or the rest of one, of which the tape sees every op."""

    def __init__(self, tape: Tape, keep: KeepFilter, running: list[str], input_bytes: int) -> None:
        self.keep = keep
        self._tape, self._running = tape, running
        self._storages: list[Storage] = []
        self._partitioner = Partitioner(self._storages, input_bytes)
        self._substitutes: list[tuple[Version, TapeValue]] = []
        self._needed: Collection[Version] = ()
        self._saved: dict[int, Version] = {}
        self._lingering: set[int | None] = set()
        self._log: list[_Function | _Op | tuple[Event, int | None]] = []
        self._ops: list[tuple[OpFacts, tuple[str, ...]]] = []
        self._function: _Function | None = None
        self._has_route = True

    def begin_function(self, function: object, args: Any, kwargs: Any) -> None:
        signature: Hashable = signature_of(args, kwargs) if is_torchs_own(function) else None
        event = Event(function, len(self._ops), signature=signature)
        self._function = _Function(event, writes=is_in_place(function))
        self._log.append(self._function)

    def end_function(self, result: Any) -> None:
        function, self._function = self._function, None
        if function is not None and function.ops:
            function.results = set(self._numbers(flat_results(result)))
            function.result = next(iter(function.results), None) if type(result) is Tensor else None

    def forgo_route(self) -> None:
        self._has_route = False

    def note_submodule(self, name: str) -> None:
        if self._function is None:
            self._log.append((Event(name, len(self._ops)), None))
        else:
            self._has_route = False

    def note_view(self, facts: OpFacts) -> None:
        if self._function is not None:
            self._function.has_views = True
            self._function.writes |= facts.reshapes

    def choose(self, facts: OpFacts, args: Any, written: Written) -> Action:
        op = Op(
            facts,
            writes=tuple(self._number(*pair) for pair in written),
            writes_part=facts.overwrites and not all(is_whole(tensor) for tensor, _ in written),
            has_shortcut=facts.is_batch_norm and batch_norm.has_shortcut(args),
        )
        is_kept = self.keep.keeps(facts, self._running)
        # A custom Function's zeros may be an unseen kernel's accumulator.
        is_kept |= facts.is_factory and not torch.is_grad_enabled()
        action = self._partitioner.choose(op, is_kept=is_kept)
        self._op = _Op(Event(facts, len(self._ops), action=action), op, self._function)
        self._log.append(self._op)
        self._ops.append((facts, tuple(self._running)))
        return action

    def replayed(self, args: Any, kwargs: Any, made: dict[int, Tensor]) -> Collection[int]:
        entry = self._op
        op, action = entry.op, entry.event.action
        operands = [args[op.facts.is_factory :], list(kwargs.values())] if action is not Action.HOLD else []
        reads = tuple(dict.fromkeys(self._numbers(flat_results(operands))))
        entry.places = dict(zip(self._numbers(made.values()), made, strict=True))
        op = op._replace(reads=reads, makes=tuple(entry.places))
        entry.recipe = recipe = self._partitioner.add(op, action)
        if entry.function is None:  # called from C++, where the next call's functions would not show it
            self._has_route = False
        else:
            entry.function.ops.append(entry)
            entry.function.writes |= bool(op.facts.writes)
        return _places(entry, recipe.outputs) if recipe is not None else ()

    def note_saved(self, tensor: Tensor, track: Track | None) -> None:
        """Call for each saved tensor, with its track if the call made it or was given it."""
        number = None if track is None else self._number(tensor, track)
        is_result = track is not None and track.is_result
        self._log.append((Event(tensor.dtype, len(self._ops), is_result=is_result), number))
        if track is None or number is None:
            return
        if self._function is not None:
            self._function.saved.add(number)
        substitute, value = self._partitioner.save(number), track.value
        if substitute is not None and value is not None and isinstance(value.recipe, OpRecipe):
            self._tape.hold(value, tensor)
            self._substitutes.append((substitute, value))

    def finish(self, offered: Iterable[Tensor]) -> None:
        """Decide which substitutes are held in place of their recipes."""
        partitioner = self._partitioner
        numbers = (entry[1] for entry in self._log if isinstance(entry, tuple))
        self._saved = {number: partitioner.value_of(number) for number in numbers if number is not None}
        outputs = partitioner.recomputable(self._numbers(offered))
        self._needed = partitioner.finish(self._saved.values(), set(outputs.values()))
        self._lingering = {track.number for reference, track in self._tape.leaves if reference() is not None}
        self._lingering -= {value.storage for value in self._needed}
        for substitute, value in self._substitutes:
            if substitute.recipe is not None:
                value.tensor = value.origin = None
                self._lingering.add(substitute.storage)
            elif value.tensor is not None:
                value.recipe = None
        self._substitutes = []

    def route(self) -> Route | None:
        """Call after `finish`. None if the torch functions that a call makes do not tell all that it does."""
        if not self._has_route:
            return None
        recipes = {value.recipe for value in self._needed if value.recipe is not None}
        read = {value.storage for recipe in recipes for value in recipe.inputs if value.recipe is None}
        events, handling = [], Handling.RUN
        for entry in self._log:
            if isinstance(entry, _Function):
                handling = self._handling_of(entry, [op for op in entry.ops if op.recipe in recipes], read)
                lingers = not self._lingering.isdisjoint(entry.results)
                if lingers and handling is Handling.RUN:
                    handling = Handling.TRACK
                events.append(entry.event._replace(handling=handling, lingers=lingers))
            elif isinstance(entry, tuple):
                event, number = entry
                is_dropped = number is not None and self._saved[number].recipe is not None
                events.append(event._replace(is_dropped=is_dropped))
            elif handling is Handling.DISPATCH:
                event = entry.event._replace(lingers=not self._lingering.isdisjoint(entry.places))
                if entry.recipe in recipes:
                    events.append(event._replace(places=_places(entry, self._needed_of(entry))))
                else:
                    events.append(event._replace(action=Action.HOLD))
        return Route([*events, Event(None, len(self._ops))], self._ops)

    def _handling_of(self, function: _Function, replayed: list[_Op], read: set[int]) -> Handling:
        if any(self._lingering.intersection(op.places) - function.results for op in function.ops):
            return Handling.DISPATCH
        if not (replayed or function.writes):
            return Handling.RUN if read.isdisjoint(function.results) else Handling.TRACK
        if function.writes or function.has_views or len(function.ops) > 1 or function.event.signature is None:
            return Handling.DISPATCH
        facts = replayed[0].op.facts
        # A result that is saved before the function returns is on no tape yet.
        outputs = [value.storage for value in self._needed_of(replayed[0])]
        is_simple = outputs == [function.result] and function.result not in function.saved
        is_special = facts.random or facts.is_factory or facts.is_batch_norm or facts.family is not None
        return Handling.RECORD if is_simple and not is_special else Handling.DISPATCH

    def _needed_of(self, entry: _Op) -> list[Version]:
        assert entry.recipe is not None
        return [value for value in entry.recipe.outputs if value in self._needed]

    def _numbers(self, items: Iterable[Any]) -> Iterator[int]:
        for item in items:
            if isinstance(item, Tensor) and is_strided(item):
                yield self._number(item, self._tape.track_of(item))

    def _number(self, tensor: Tensor, track: Track) -> int:
        if track.number is None:
            track.number = len(self._storages)
            is_new = track.is_result and track.value is None
            nbytes = tensor.untyped_storage().nbytes()
            self._storages.append(Storage(nbytes, "private" if is_new else "imported"))
        return track.number


def _places(entry: _Op, values: Iterable[Version]) -> tuple[int, ...]:
    return tuple(entry.places[value.storage] for value in values if value.storage in entry.places)
