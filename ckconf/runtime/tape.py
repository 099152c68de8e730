"""Records how each storage in a selective region was made.

The tape follows storages, not tensors, so views cost nothing and a write through any alias is seen.
A storage with no recipe, such as an input or a kept op's result, is held only if a recipe reads it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ckconf._torch import TorchDispatchMode, is_fake
from ckconf.runtime.keeping import KeepFilter
from ckconf.runtime.ops import OpFacts, facts_of
from ckconf.runtime.randomness import device_stream, generator_stream
from ckconf.runtime.steps import Call, Step, TapeValue, Template, flat_results
from ckconf.runtime.tensors import alias, is_strided, whole_storage
from ckconf.runtime.values import View


class Track:
    """One storage through the region. Autograd sees its last contents, so saved tensors point here."""

    __slots__ = ("blank", "is_result", "name", "saved", "value", "written")

    def __init__(
        self, *, value: TapeValue | None = None, is_result: bool = False, name: str | None = None
    ) -> None:
        self.value = value  # None: no recipe, and nothing has needed it so far
        self.is_result = is_result  # made inside the region
        self.name = name  # of an input
        self.saved = self.written = False
        self.blank = False  # allocated, and not written by any op that the tape saw


class _Unrecordable(Exception):
    pass


class Tape(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, call: Call, keep: KeepFilter) -> None:
        super().__init__()
        self.paused = False
        self.tracks: weakref.WeakKeyDictionary[torch.UntypedStorage, Track] = weakref.WeakKeyDictionary()
        # The values without a recipe, in the order met.
        self.leaves: list[tuple[weakref.ref[TapeValue], Track]] = []
        self._call = call
        self._keep = keep

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code inside the region stays compiled. What it makes has no recipe, and is held."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = facts_of(func)
        if facts.ignorable or self.paused:
            return func(*args, **kwargs)
        if types and not all(kind is Tensor or is_fake(kind) for kind in types):
            return NotImplemented  # the subclass goes first, and the tape sees its plain ops

        written = self._written(facts, args, kwargs) if facts.writes else []
        step = None
        if not self._keep.keeps(facts) and self._worth_recording(facts, written):
            step = self._record(func, facts, args, kwargs, written)
        for tensor, track in written:
            self._before_write(tensor, track)
        result = func(*args, **kwargs)
        for tensor, track in written:
            self._after_write(tensor, track, step)
        if facts.allocates or not facts.repeatable:
            self._note_results(result, facts, step)
        return result

    def track_of(self, tensor: Tensor) -> Track:
        storage = tensor.untyped_storage()
        track = self.tracks.get(storage)
        if track is None:
            track = self.tracks[storage] = Track()
        return track

    def value_of(self, tensor: Tensor, track: Track) -> TapeValue:
        if track.blank:
            # Filled by a kernel that goes round the dispatcher, as Triton's do.
            track.blank, track.value = False, None
        if track.value is None:
            value = track.value = TapeValue(tensor=alias(tensor))
            value.origin = tensor
            if track.is_result:
                value.kept_bytes = tensor.untyped_storage().nbytes()
                value.source = weakref.ref(value)
            self.leaves.append((weakref.ref(value), track))
        return track.value

    def _written(self, facts: OpFacts, args: Any, kwargs: Any) -> list[tuple[Tensor, Track]]:
        found: dict[Track, Tensor] = {}
        for place, name in facts.writes:
            for tensor in flat_results(args[place] if place < len(args) else kwargs.get(name)):
                if isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
                    found.setdefault(self.track_of(tensor), tensor)
        return [(tensor, track) for track, tensor in found.items()]

    def _worth_recording(self, facts: OpFacts, written: list[tuple[Tensor, Track]]) -> bool:
        if not facts.repeatable:
            return False
        if facts.is_factory:
            # A custom Function's zeros may be an unseen kernel's accumulator.
            return torch.is_grad_enabled()
        for tensor, track in written:
            if track.blank and facts.overwrites and tensor.nbytes == tensor.untyped_storage().nbytes():
                track.blank = False
        # A write to a storage that is held anyway leaves nothing to recompute.
        return facts.allocates or all(_has_recipe(track) for _, track in written)

    def _record(
        self, func: Any, facts: OpFacts, args: Any, kwargs: Any, written: list[tuple[Tensor, Track]]
    ) -> Step | None:
        step = Step(self._call, func)
        if facts.uninitialised:
            return step
        unread = [track for _, track in written if _has_recipe(track) and not track.value.read]  # type: ignore[union-attr]
        try:
            if facts.is_factory and args and isinstance(args[0], Tensor) and is_strided(args[0]):
                step.args = [Template(args[0]), *(self._freeze(argument, step) for argument in args[1:])]
            else:
                step.args = [self._freeze(argument, step) for argument in args]
            step.kwargs = {name: self._freeze(argument, step) for name, argument in kwargs.items()}
        except _Unrecordable:
            return None
        for _, track in written:
            assert track.value is not None
            step.rewrites.append((track.value, track in unread, None))
        if facts.random:
            everything = flat_results([args, list(kwargs.values())])
            generator = next((item for item in everything if isinstance(item, torch.Generator)), None)
            devices = [
                kwargs.get("device"),
                *(item.device for item in everything if isinstance(item, Tensor)),
            ]
            device = next(filter(None, devices), torch.device("cpu"))
            stream = device_stream(device) if generator is None else generator_stream(generator)
            step.draws = stream, stream.get()
        return step

    def _freeze(self, argument: Any, step: Step) -> Any:
        if isinstance(argument, Tensor):
            if not is_strided(argument):
                raise _Unrecordable
            value = self.value_of(argument, self.track_of(argument))
            value.read = True
            step.inputs.append(value)
            return View(argument, value)
        if isinstance(argument, list | tuple):
            return [self._freeze(item, step) for item in argument]
        if isinstance(argument, torch.ScriptObject):
            raise _Unrecordable
        return argument

    def _before_write(self, tensor: Tensor, track: Track) -> None:
        value = track.value
        if value is None:
            return
        if value.recipe is not None:
            value.tensor = value.origin = None
        elif value.read:
            value.tensor = whole_storage(tensor).clone()
            value.origin = None

    def _after_write(self, tensor: Tensor, track: Track, step: Step | None) -> None:
        old = track.value
        track.written, track.blank = True, False
        if old is not None and old.recipe is None and not old.read:
            return
        track.value = None
        if step is not None and old is not None and old.recipe is not None:
            track.value = self._made_by(step)
            step.rewrites = [
                (value, reusable, weakref.ref(track.value) if value is old else new)
                for value, reusable, new in step.rewrites
            ]
        elif track.saved:
            self.value_of(tensor, track)

    def _note_results(self, result: Any, facts: OpFacts, step: Step | None) -> None:
        for place, tensor in enumerate(flat_results(result)):
            if not isinstance(tensor, Tensor) or not is_strided(tensor):
                continue
            storage = tensor.untyped_storage()
            if storage in self.tracks:
                continue
            track = self.tracks[storage] = Track(is_result=True)
            if step is not None:
                track.value = self._made_by(step)
                step.outputs.append((place, weakref.ref(track.value)))
                if facts.uninitialised:
                    track.blank, step.function = True, Template(tensor).make

    def _made_by(self, step: Step) -> TapeValue:
        value = TapeValue(recipe=step)
        for argument in step.inputs:
            source = argument.source and argument.source()
            if source is not None and not source.claimed:
                value.source = argument.source
                break
        return value


def _has_recipe(track: Track) -> bool:
    return track.value is not None and track.value.recipe is not None and not track.blank
