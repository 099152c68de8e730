"""Records how each storage in a selective region was made.

The tape follows storages, not tensors, so views cost nothing and a write through any alias is seen.
A storage with no recipe, such as an input or a kept op's result, is held only if a recipe reads it.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.compiler import compiler_is_tracing, never_traced
from ckconf._torch.ops import LeanDispatchMode, sharing_versions
from ckconf._torch.tensors import is_fake
from ckconf.devices import RandomState, backend_of, generator_state
from ckconf.graph.ops import STATISTIC_RATIO, OpFacts, facts_of, flat_results, written_tensors
from ckconf.runtime.modes.selective import batch_norm
from ckconf.runtime.modes.selective.keeping import KeepFilter
from ckconf.runtime.modes.selective.steps import Call, Step, TapeValue, Template
from ckconf.runtime.saved.values import View
from ckconf.runtime.state.settings import Settings, suspended_autocast, with_autocast
from ckconf.runtime.tensors import ByStorage, alias, is_strided, whole_storage

FEW_BYTES = 512  # no more than a GPU's smallest allocation


class Track:
    """One storage through the region. Autograd sees its last contents, so saved tensors point here."""

    value: TapeValue | None = None  # None: no recipe, and nothing has needed it so far
    name: str | None = None  # of an input
    is_statistic = False
    saved = written = False
    blank = False  # allocated, and not written by any op that the tape saw
    watchers: tuple[Callable[[], None], ...] = ()  # to call before the next write

    def __init__(self, is_result: bool = False) -> None:
        self.is_result = is_result  # made inside the region


class _Unrecordable(Exception):
    pass


class Tape(LeanDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, call: Call, keep: KeepFilter, input_bytes: int) -> None:
        super().__init__()
        self.paused = False
        self.tracks: ByStorage[Track] = ByStorage()
        # The values without a recipe, in the order met.
        self.leaves: list[tuple[weakref.ref[TapeValue], Track]] = []
        self._call = call
        self._keep = keep
        self._few_bytes = min(FEW_BYTES, input_bytes // STATISTIC_RATIO)
        self._largest_statistic = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code inside the region stays compiled. What it makes has no recipe, and is held."""
        return True

    @never_traced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = facts_of(func)
        if facts.is_custom and (devices := suspended_autocast()):
            return with_autocast(devices, self.__torch_dispatch__, func, types, args, kwargs)
        if facts.ignorable or self.paused or ((types or facts.is_factory) and compiler_is_tracing()):
            return facts.run(*args, **kwargs)
        if types and not all(kind is Tensor or is_fake(kind) for kind in types):
            return NotImplemented  # the subclass goes first, and the tape sees its plain ops

        repeats = not self._keep.keeps(facts) and facts.repeatable
        if facts.is_batch_norm and repeats and batch_norm.has_shortcut(args):
            return self._run_batch_norm(facts, args)
        if facts.draws_mask and not repeats and self._is_whole_blank(args[0]):
            return self._run_mask(facts, args, kwargs)
        if facts.writes:
            return self._run_writing(facts, args, kwargs, repeats)
        # A custom Function's zeros may be an unseen kernel's accumulator.
        if not repeats or (facts.is_factory and not torch.is_grad_enabled()):
            result = facts.run(*args, **kwargs)
            self._note_results(result, None)
            return result
        draws = _draws(args, kwargs) if facts.random else None
        result = facts.run(*args, **kwargs)
        if self._is_statistic(facts, args, result):
            self._note_statistic(result)
        elif facts.uninitialised:
            self._note_blank(result)
        else:
            self._note_results(result, self._record(facts, args, kwargs, draws))
        return result

    def track_of(self, tensor: Tensor) -> Track:
        return self.tracks.find(tensor) or self.tracks.add(tensor, Track())

    def value_of(self, tensor: Tensor, track: Track) -> TapeValue:
        if track.blank:
            # Filled by a kernel that goes round the dispatcher, as Triton's do.
            track.blank, track.value = False, None
        value = track.value
        if value is None:
            with sharing_versions():
                value = track.value = TapeValue(None, alias(tensor))
            value.origin = tensor
            reference = weakref.ref(value)
            if track.is_result and not (track.is_statistic or track.saved):
                value.kept_bytes = tensor.untyped_storage().nbytes()
                value.source = reference
            self.leaves.append((reference, track))
        return value

    def _run_writing(self, facts: OpFacts, args: Any, kwargs: Any, repeats: bool) -> Any:
        written = self._written(facts, args, kwargs)
        step = None
        if repeats and self._worth_recording(facts, written):
            unread = [
                track.value is not None and not track.value.read and _has_recipe(track)
                for _, track in written
            ]
            step = self._record(facts, args, kwargs, _draws(args, kwargs) if facts.random else None)
            if step is not None:
                step.rewrites = [
                    (self.value_of(tensor, track), reusable, None)
                    for (tensor, track), reusable in zip(written, unread, strict=True)
                ]
        for tensor, track in written:
            self._before_write(tensor, track)
        result = facts.run(*args, **kwargs)
        for tensor, track in written:
            self._after_write(tensor, track, step)
        if facts.allocates or not facts.repeatable:
            self._note_results(result, step)
        return result

    def _run_batch_norm(self, facts: OpFacts, args: Any) -> Any:
        running = [(tensor, self.track_of(tensor)) for tensor in args[3:5] if tensor is not None]
        for tensor, track in running:
            self._before_write(tensor, track)
        output, mean, inverse_spread = result = facts.run(*args)
        for tensor, track in running:
            self._after_write(tensor, track, None)
        self._note_statistic(mean)
        self._note_statistic(inverse_spread)
        step = Step(self._call, batch_norm.normalise)
        step.args = self._freeze((*args[:3], mean, inverse_spread), step)
        self._note_results(output, step)
        return result

    def _is_whole_blank(self, tensor: Tensor) -> bool:
        # Kept attention holds the mask as it is, since its next op is kept too.
        if self._keep.in_kept_attention or not (is_strided(tensor) and tensor.is_floating_point()):
            return False
        return self.track_of(tensor).blank and tensor.nbytes == tensor.untyped_storage().nbytes()

    def _run_mask(self, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """A kept mask is held at one byte an element. int8 converts many times faster than bool."""
        mask = facts.run(*args, **kwargs)
        packed = mask.to(torch.int8)
        self.tracks.add(packed, Track(True)).is_statistic = True
        step = Step(self._call, Tensor.to)
        step.args = self._freeze((packed, mask.dtype), step)
        track = self.track_of(mask)
        track.value, track.blank = self._made_by(step), False
        step.outputs.append((0, weakref.ref(track.value)))
        return mask

    def _is_statistic(self, facts: OpFacts, args: Any, result: Any) -> bool:
        """Whether the result is a large tensor's reduction, follows from one, or is a few fresh bytes."""
        if not isinstance(result, Tensor) or result.layout is not torch.strided:
            return False
        nbytes = result.nbytes
        if facts.is_factory:
            return nbytes <= self._few_bytes
        if not (facts.reduces or nbytes <= self._largest_statistic):
            return False
        operand = args[0] if args else None
        if not isinstance(operand, Tensor) or not is_strided(operand):
            return False
        if facts.reduces and nbytes * STATISTIC_RATIO <= operand.nbytes:
            return True
        return nbytes <= operand.nbytes and self.track_of(operand).is_statistic

    def _written(self, facts: OpFacts, args: Any, kwargs: Any) -> list[tuple[Tensor, Track]]:
        found: dict[Track, tuple[Tensor, Track]] = {}
        for tensor in written_tensors(facts, args, kwargs):
            track = self.track_of(tensor)
            found.setdefault(track, (tensor, track))
        return list(found.values())

    def _worth_recording(self, facts: OpFacts, written: list[tuple[Tensor, Track]]) -> bool:
        # A write to a storage that is held anyway leaves nothing to recompute.
        has_recipes = True
        for tensor, track in written:
            if track.blank and facts.overwrites and tensor.nbytes == tensor.untyped_storage().nbytes():
                track.blank = False
            has_recipes &= _has_recipe(track)
        return facts.allocates or has_recipes

    def _record(
        self, facts: OpFacts, args: Any, kwargs: Any, draws: tuple[RandomState, Any] | None
    ) -> Step | None:
        step = Step(self._call, facts.run)
        try:
            if facts.is_factory and args and isinstance(args[0], Tensor) and is_strided(args[0]):
                step.args = [Template(args[0]), *self._freeze(args[1:], step)]
            else:
                step.args = self._freeze(args, step)
            if kwargs:
                step.kwargs = dict(zip(kwargs, self._freeze(kwargs.values(), step), strict=True))
        except _Unrecordable:
            return None
        if draws is not None:
            step.draws = draws
        if facts.family is not None or facts.is_custom:
            step.settings, step.obeys_autocast = Settings(), facts.is_custom
        return step

    def _freeze(self, arguments: Iterable[Any], step: Step) -> list[Any]:
        frozen = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not is_strided(argument):
                    raise _Unrecordable
                value = self.value_of(argument, self.track_of(argument))
                value.read = True
                step.inputs.append(value)
                argument = View(argument, value)
            elif isinstance(argument, (list, tuple)):
                argument = self._freeze(argument, step)
            elif type(argument) is torch.ScriptObject:
                raise _Unrecordable
            frozen.append(argument)
        return frozen

    def _before_write(self, tensor: Tensor, track: Track) -> None:
        if track.watchers:
            with sharing_versions():
                for watcher in track.watchers:
                    watcher()
            track.watchers = ()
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

    def _note_results(self, result: Any, step: Step | None) -> None:
        first_bytes = 0
        for place, tensor in enumerate((result,) if type(result) is Tensor else flat_results(result)):
            if isinstance(tensor, Tensor) and is_strided(tensor) and self.tracks.find(tensor) is None:
                track = self.tracks.add(tensor, Track(True))
                if step is None:
                    continue
                if place == 0:
                    first_bytes = tensor.nbytes
                elif tensor.nbytes * STATISTIC_RATIO <= first_bytes:
                    track.is_statistic = True
                    continue
                track.value = self._made_by(step)
                step.outputs.append((place, weakref.ref(track.value)))

    def _note_statistic(self, result: Tensor) -> None:
        if self.tracks.find(result) is None:
            self.tracks.add(result, Track(True)).is_statistic = True
            self._largest_statistic = max(self._largest_statistic, result.nbytes)

    def _note_blank(self, result: Tensor) -> None:
        if is_strided(result):
            self._note_results(result, Step(self._call, Template(result).make))
            self.track_of(result).blank = True

    def _made_by(self, step: Step) -> TapeValue:
        value = TapeValue(step)
        for argument in step.inputs:
            source = None if argument.source is None else argument.source()
            if source is not None and not source.claimed:
                value.source = argument.source
                break
        return value


def _draws(args: Any, kwargs: Any) -> tuple[RandomState, Any]:
    """The stream that an op is about to draw from, and its state."""
    everything = flat_results([args, list(kwargs.values())])
    generator = next((item for item in everything if isinstance(item, torch.Generator)), None)
    devices = [kwargs.get("device"), *(item.device for item in everything if isinstance(item, Tensor))]
    device = next(filter(None, devices), torch.device("cpu"))
    stream = backend_of(device).random_state() if generator is None else generator_state(generator)
    return stream, stream.get()


def _has_recipe(track: Track) -> bool:
    return track.value is not None and track.value.recipe is not None and not track.blank
