"""Records how storages in a selective region were made, for the ops that a `Guide` picks.

The tape follows storages, not tensors, so views cost nothing and a write through any alias is seen.
A storage with no recipe, such as an input or a kept op's result, is held only if a recipe reads it.
So the tape is exact whichever ops it is shown, if all the writes are among them.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ckconf._torch.compiler import compiler_is_tracing, never_traced
from ckconf._torch.ops import LeanDispatchMode, is_autocast_on, sharing_versions
from ckconf._torch.streams import stream_key
from ckconf._torch.tensors import is_fake, version_of
from ckconf.devices import RandomState, backend_of, generator_state
from ckconf.graph.ops import OpFacts, facts_of, flat_results, written_tensors
from ckconf.graph.partition import Action
from ckconf.runtime.modes.selective import batch_norm
from ckconf.runtime.modes.selective.recipes import OpRecipe, RecipeOwner, TapeValue, Template
from ckconf.runtime.replay.probe import OffloadedCopy
from ckconf.runtime.replay.settings import OpSettings, suspended_autocast, with_autocast
from ckconf.runtime.replay.walk import CallWalk
from ckconf.runtime.saved.values import View
from ckconf.runtime.tensors import (
    ByStorage,
    alias,
    duplicate,
    has_foreign_memory,
    is_offloaded,
    is_parameter,
    is_strided,
    whole_storage,
)


class Track:
    """One storage through the region. Autograd sees its last contents, so saved tensors point here."""

    value: TapeValue | None = None  # None: no recipe, and nothing has needed it so far
    name: str | None = None  # of an input
    number: int | None = None  # in the call's graph
    expected_version: int | None = None  # since the value was made, unless the tape saw it move
    saved = written = reshaped = False
    blank = False  # allocated, and not written by any op that the tape saw
    watchers: tuple[Callable[[], None], ...] = ()  # to call before the next write

    def __init__(self, is_result: bool = False) -> None:
        self.is_result = is_result  # made inside the region

    def expect_version_of(self, tensor: Tensor) -> None:
        self.expected_version = None if self.written or self.reshaped else version_of(tensor)


Written = list[tuple[Tensor, Track]]


class Guide(Protocol):
    """Tells the tape what to do with each op that makes or changes a storage."""

    def choose(self, facts: OpFacts, args: Any, written: Written) -> Action:
        """Called before the op runs."""

    def replayed(self, args: Any, kwargs: Any, made: dict[int, Tensor]) -> Collection[int]:
        """Called after. `made` has the new storages by place among the results. Which get a recipe?"""

    def note_view(self, facts: OpFacts) -> None:
        """Called in place of both for any other op."""


class _Unrecordable(Exception):
    pass


class OpMode(LeanDispatchMode):
    """Shows the tape each op that is dispatched."""

    supports_higher_order_operators = True

    def __init__(self, tape: "Tape", guide: Guide) -> None:
        super().__init__()
        self._tape = tape
        self.guide = guide

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code inside the region stays compiled. What it makes has no recipe, and is held."""
        return True

    @never_traced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts, tape = facts_of(func), self._tape
        if facts.autocast_name and (devices := suspended_autocast(facts.autocast_name)):
            return with_autocast(devices, self.__torch_dispatch__, func, types, args, kwargs)
        if tape.paused or ((types or facts.is_factory) and compiler_is_tracing()):
            return facts.run(*args, **kwargs)
        if types and not (facts.ignorable or all(_is_plain(kind, facts) for kind in types)):
            return NotImplemented  # the subclass goes first, and the tape sees its plain ops
        tape.paused = True
        try:
            if not facts.ignorable:
                return tape.run_op(facts, args, kwargs, self.guide)
            self.guide.note_view(facts)
            if facts.reshapes and is_strided(args[0]):
                track = tape.track_of(args[0])
                track.reshaped, track.expected_version = True, None
            return facts.run(*args, **kwargs)
        finally:
            tape.paused = False


class Tape:
    def __init__(self, call: RecipeOwner, module: nn.Module) -> None:
        self.paused = False  # ckconf's own code is running, or the call is over
        self.tracks: ByStorage[Track] = ByStorage()
        # The values without a recipe, in the order met.
        self.leaves: list[tuple[weakref.ref[TapeValue], Track]] = []
        self.uses: list[weakref.ref[OpRecipe | Track]] = []  # the recipes and the saved storages, in order
        self._call, self._module = call, weakref.ref(module)

    @cached_property
    def _buffers(self) -> set[weakref.ref[torch.UntypedStorage]]:
        buffers = () if (module := self._module()) is None else module.buffers()
        return {weakref.ref(buffer.untyped_storage()) for buffer in filter(is_strided, buffers)}

    def note_result(self, tensor: Tensor) -> None:
        """The route has the call make this tensor, but a copy of a weight or buffer may now be a view."""
        is_buffer = not tensor.requires_grad and weakref.ref(tensor.untyped_storage()) in self._buffers
        if not (is_buffer or is_parameter(tensor)):
            self.track_of(tensor).is_result = True

    def last_uses(self) -> dict[weakref.ref[TapeValue], int]:
        """When each value was last saved, or read by a recipe that something still needs."""
        places = {}
        for place, reference in enumerate(self.uses):
            if (use := reference()) is not None:
                for value in filter(None, use.inputs if isinstance(use, OpRecipe) else [use.value]):
                    places[weakref.ref(value)] = place
        return places

    def track_of(self, tensor: Tensor) -> Track:
        return self.tracks.find(tensor) or self.tracks.add(tensor, Track())

    def forget(self, tensor: Tensor) -> None:
        """From now on, take its storage for one that came from outside."""
        self.tracks.pop(weakref.ref(tensor.untyped_storage()), None)

    def value_of(self, tensor: Tensor, track: Track) -> TapeValue:
        value = track.value
        # A kernel that goes round the dispatcher, as Triton's do, may have filled or changed it.
        # A parameter that was given a result as its `data` counts versions of its own.
        if (
            value is None
            or track.blank
            or (
                value.recipe is not None
                and track.expected_version not in (None, version_of(tensor))
                and not is_parameter(tensor)
            )
        ):
            with sharing_versions():
                value = track.value = TapeValue(None, held := alias(tensor))
            value.origin, track.blank = tensor, False
            track.expect_version_of(held)  # not the weight's, if its `data` was made in inference mode
            self.leaves.append((weakref.ref(value), track))
        return value

    def hold(self, value: TapeValue, tensor: Tensor) -> None:
        """Keep the contents of a value that has a recipe, which the caller may yet drop."""
        value.tensor, value.origin, value.stream = alias(tensor), tensor, stream_key(tensor)
        self.leaves.append((weakref.ref(value), Track(True)))

    def record_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Tensor) -> None:
        """For a torch function that has run, writes to nothing and draws no random numbers."""
        step = self._record(function, args, kwargs)
        if step is not None and self.tracks.find(result) is None:  # `to` may return its argument
            if is_autocast_on():
                step.settings, step.obeys_autocast = OpSettings(), True
            self._give_recipe(result, self.tracks.add(result, Track(True)), step, 0)

    def run_op(self, facts: OpFacts, args: Any, kwargs: Any, guide: Guide) -> Any:
        written = self._written(facts, args, kwargs) if facts.writes else []
        action = guide.choose(facts, args, written)
        draws = _draws(args, kwargs) if facts.random and action is Action.REPLAY else None
        step = None
        if written and action is Action.REPLAY:
            step = self._record_write(facts, args, kwargs, draws, written)
        for tensor, track in written:
            self._before_write(tensor, track)
        result = facts.run(*args, **kwargs)
        for tensor, track in written:
            self._after_write(tensor, track, step)
        made = {}
        for place, tensor in enumerate((result,) if type(result) is Tensor else flat_results(result)):
            if isinstance(tensor, Tensor) and is_strided(tensor) and self.tracks.find(tensor) is None:
                self.tracks.add(tensor, Track(True))
                made[place] = tensor
        places = guide.replayed(args, kwargs, made)
        if action is Action.PACK:
            self._pack_mask(*written[0])
        elif places and action is Action.NORMALISE:
            step = self._record(batch_norm.normalise, (*args[:3], *result[1:]), None)
        elif places and not written:
            step = self._record_op(facts, args, kwargs, draws, result)
        for place in places:
            # An op that returns its argument, and does not declare it, has just given that a value.
            if step is not None and place in made and (track := self.track_of(made[place])).value is None:
                self._give_recipe(made[place], track, step, place)
                track.blank = facts.uninitialised
        return result

    def _give_recipe(self, tensor: Tensor, track: Track, step: OpRecipe, place: int) -> None:
        track.value = TapeValue(step)
        track.expect_version_of(tensor)
        step.outputs.append((place, weakref.ref(track.value)))

    def _pack_mask(self, mask: Tensor, track: Track) -> None:
        """int8 converts many times faster than bool."""
        if mask.is_floating_point() and is_whole(mask):
            packed = mask.to(torch.int8)
            self.tracks.add(packed, Track(True))
            step = self._record(Tensor.to, (packed, mask.dtype), None)
            assert step is not None
            self._give_recipe(mask, track, step, 0)

    def _written(self, facts: OpFacts, args: Any, kwargs: Any) -> Written:
        found: dict[Track, tuple[Tensor, Track]] = {}
        for tensor in written_tensors(facts, args, kwargs):
            track = self.track_of(tensor)
            found.setdefault(track, (tensor, track))
        return list(found.values())

    def _record_write(
        self, facts: OpFacts, args: Any, kwargs: Any, draws: Any, written: Written
    ) -> OpRecipe | None:
        unread = []
        for tensor, track in written:
            track.blank &= not (facts.overwrites and is_whole(tensor))
            value = self.value_of(tensor, track)
            unread.append((value, value.recipe is not None and not value.read, None))
        step = self._record_op(facts, args, kwargs, draws, None)
        if step is not None:
            step.rewrites = unread
        return step

    def _record_op(self, facts: OpFacts, args: Any, kwargs: Any, draws: Any, result: Any) -> OpRecipe | None:
        if facts.uninitialised:
            return OpRecipe(self._call, Template(result).make)
        if facts.is_factory and args and isinstance(args[0], Tensor) and is_strided(args[0]):
            args = Template(args[0]), *args[1:]
        step = self._record(facts.run, args, kwargs)
        if step is not None:
            step.draws = draws
            if facts.family is not None or facts.autocast_name:
                step.settings = OpSettings()
                step.obeys_autocast = bool(facts.autocast_name) and is_autocast_on()
        return step

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> OpRecipe | None:
        step = OpRecipe(self._call, function)
        try:
            step.args = self._freeze(args, step)
            if kwargs:
                step.kwargs = dict(zip(kwargs, self._freeze(kwargs.values(), step), strict=True))
        except _Unrecordable:
            return None
        self.uses.append(weakref.ref(step))
        return step

    def _freeze(self, arguments: Iterable[Any], step: OpRecipe) -> list[Any]:
        frozen = []
        for argument in arguments:
            if isinstance(argument, Tensor) and is_offloaded(argument):
                argument = OffloadedCopy(argument)
            elif isinstance(argument, Tensor):
                if not is_strided(argument):
                    raise _Unrecordable
                track = self.track_of(argument)
                if track.value is None and track.name is None and _may_be_an_array(argument):
                    value = TapeValue(None, whole_storage(argument).clone())
                elif self._call.copies_vectors and _is_few_vectors(argument) and is_parameter(argument):
                    value = TapeValue(None, argument := duplicate(argument))
                else:
                    value = self.value_of(argument, track)
                value.read = True
                step.inputs.append(value)
                argument = View(argument, value)
            elif isinstance(argument, list):
                argument = self._freeze(argument, step)
            elif isinstance(argument, tuple):  # as an index, a tuple is no list
                argument = tuple(self._freeze(argument, step))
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

    def _after_write(self, tensor: Tensor, track: Track, step: OpRecipe | None) -> None:
        old = track.value
        track.written, track.blank, track.expected_version = True, False, None
        if old is not None and old.recipe is None and not old.read:
            return
        track.value = None
        if step is not None and old is not None and old.recipe is not None:
            track.value = TapeValue(step)
            step.rewrites = [
                (value, reusable, weakref.ref(track.value) if value is old else new)
                for value, reusable, new in step.rewrites
            ]
        elif track.saved:
            self.value_of(tensor, track)


def _is_plain(kind: type, facts: OpFacts) -> bool:
    """A recipe holds an offloaded weight as it is. Its copy on the device would stay there until backward."""
    return kind is Tensor or is_fake(kind) or (is_offloaded(kind) and not facts.writes)


def is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_few_vectors(tensor: Tensor) -> bool:
    """As a norm's weight is, or a diffusion block's table of shifts and scales."""
    return tensor.numel() <= 16 * max(tensor.shape, default=1)


def _may_be_an_array(tensor: Tensor) -> bool:
    """Whether a small tensor lies in memory that is not torch's, which NumPy can write to unseen."""
    if tensor.requires_grad or type(tensor) is not Tensor:
        return False
    return has_foreign_memory(tensor) and tensor.untyped_storage().nbytes() <= CallWalk.largest_array_bytes


def _draws(args: Any, kwargs: Any) -> tuple[RandomState, Any]:
    """The stream that an op is about to draw from, and its state."""
    everything = flat_results([args, list(kwargs.values())])
    generator = next((item for item in everything if isinstance(item, torch.Generator)), None)
    devices = [kwargs.get("device"), *(item.device for item in everything if isinstance(item, Tensor))]
    device = next(filter(None, devices), torch.device("cpu"))
    stream = backend_of(device).random_state() if generator is None else generator_state(generator)
    return stream, stream.get()
