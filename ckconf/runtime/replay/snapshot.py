"""The state that a region call found: restored for the recomputation, and then replaced by the present."""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ckconf._torch.settings import parametrization_cache, set_parametrization_cache
from ckconf.runtime.call import Call
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.replay.containers import BASES
from ckconf.runtime.replay.guard import Guard, TensorPath, WriteCheck, compare_probes
from ckconf.runtime.replay.probe import CopyBeforeWrite, WriteWatcher
from ckconf.runtime.replay.randomness import MovedDraws, SharedDraws, rewind, torch_streams
from ckconf.runtime.replay.replaced import TensorAttribute, is_worth_dropping
from ckconf.runtime.replay.schedule import CallCheck, argument_structure
from ckconf.runtime.replay.settings import Settings
from ckconf.runtime.replay.walk import CallWalk, Found
from ckconf.runtime.replay.weights import Weights
from ckconf.runtime.saved.holding import Keeper
from ckconf.runtime.sharding import gather, shards_weights
from ckconf.runtime.tensors import alias, any_is_shape_only, is_strided, storage_of
from ckconf.runtime.undo import Undo, interruptible

# A key/value cache hands each layer the tensors of all earlier ones. Probing them all would be quadratic.
_MOST_PROBED_NESTED_BYTES = 1 << 28

_Result = TypeVar("_Result")


class _Argument:
    """Stands for a mutable argument. That may come to hold the call's graph, so a reference would leak."""

    __slots__ = ("_cls", "_original")

    def __init__(self, target: object) -> None:
        self._cls = type(target)
        self._original = weakref.ref(target) if self._cls.__weakrefoffset__ else None

    def restore(self) -> Any:
        """The argument if it is still alive, and else an empty instance to fill."""
        original = self._original and self._original()
        if original is not None:
            return original
        base: Any = next(base for base in self._cls.__mro__ if base in BASES)
        return base.__new__(self._cls)


class Snapshot:
    """Taken as a call begins. Call `run_first`, then `hold_inputs` and `finish`, and later `run_again`."""

    def __init__(self, region: Region, call: Call, *, may_roll_back: bool = False) -> None:
        module, _, args, kwargs, keeper = call
        self._region, self._module = region, module
        self._count, self._names = len(args), list(kwargs)
        walk = self._walk(
            args, kwargs, in_bulk=keeper.is_idle and not (region.habits.written or may_roll_back)
        )
        tensors = [entry[0] for entry in walk.found]
        self.has_values = not any_is_shape_only(tensors)
        self.check: CallCheck | None = None
        write_check = WriteCheck.VERSION
        if not keeper.in_replay and (self.has_values or may_roll_back):
            trainable = [tensor.requires_grad for tensor, _, is_state, _ in walk.found if is_state]
            self.situation = *walk.training, *trainable, argument_structure(args, kwargs)
            self.check = check = region.begin_call(module, self.situation)
            check.is_on |= len(region.habits.written) > 1 and _copies_overlap(region, walk.found)
            write_check = WriteCheck.COPY if check.is_warm_up else WriteCheck(check.is_on)
        if write_check is WriteCheck.COPY and walk.records:
            walk = self._walk(args, kwargs, in_bulk=False)

        guards_all = write_check or region.habits.touches_parameters or may_roll_back
        guards = self._guard(walk, guards_parameters=bool(guards_all), in_replay=keeper.in_replay)
        self._watched = _prepare(walk.found, guards, write_check)
        self._is_watched, self._is_probed = bool(self._watched), bool(write_check)
        self._arguments, self._records = list(map(_Argument, walk.arguments)), list(walk.records.values())
        arguments = dict(zip(map(id, walk.arguments), self._arguments, strict=True))
        stand_ins = guards | arguments | walk.records
        shared = not walk.seen_twice.isdisjoint([*stand_ins, *map(id, walk.contents.tuples)])
        self._in_modules = bool(self.state) or shared  # whether a module holds any stand-in
        self._contents = walk.contents.substituted(stand_ins, in_dicts=self._in_modules)
        self._start = None  # for `roll_back`
        if may_roll_back and not keeper.in_replay:
            self._start = walk.contents, [(guards[id(each)], each, alias(each)) for each in tensors]

        devices = {tensor.device for tensor in tensors if not tensor.is_cpu} if self.has_values else ()
        self._streams = [(stream, stream.get()) for stream in (*walk.generators, *torch_streams(devices))]
        self._shared_draws: SharedDraws | None = SharedDraws()  # until the first run is over
        self._moved_draws: MovedDraws | None = None
        self._settings = Settings()

    def _walk(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, in_bulk: bool) -> CallWalk:
        walk = CallWalk(in_bulk=in_bulk)
        walk.add([("", self._module)])
        walk.add((f"input {key}", value) for key, value in (*enumerate(args), *kwargs.items()))
        depth, cache = parametrization_cache()
        # The cache is keyed by module, and has the weights of all earlier regions too.
        keys = [key for key in cache if key[0] in walk.seen]
        if keys:
            walk.add((("a cached parametrization", cache[key]) for key in keys), is_state=True)
        self._parametrizations = depth, keys
        return walk

    def _guard(self, walk: CallWalk, *, guards_parameters: bool, in_replay: bool) -> dict[int, Guard]:
        """Leave each tensor to `Weights`, or give it a `Guard`. Returns the guards by their tensors' ids."""
        self.state: list[Guard] = []
        self.inputs: list[Guard] = []
        self.input_tensors: list[Tensor] = []
        guards: dict[int, Guard] = {}
        self.state_storages: set[torch.UntypedStorage] = set()
        unguarded: list[tuple[Tensor, TensorPath]] = []
        for tensor, path, is_state, _ in walk.found:
            if is_state and (storage := storage_of(tensor)) is not None:
                self.state_storages.add(storage)
            if is_state and type(tensor) is nn.Parameter and not guards_parameters:
                unguarded.append((tensor, path))
                continue
            guard = guards[id(tensor)] = Guard(self._region, tensor, path, is_state)
            (self.state if is_state else self.inputs).append(guard)
            if not is_state:
                self.input_tensors.append(tensor)
        self._attributes = [
            TensorAttribute(module, name, tensor, guards[id(tensor)])
            for module, name, tensor in walk.attributes
            if not in_replay and id(tensor) not in walk.seen_twice and is_worth_dropping(tensor)
        ]
        attributes = {attribute.guard for attribute in self._attributes}
        leaves = [(g.itself, g.path) for g in self.state if g.itself is not None and g not in attributes]
        guarded = [leaf for leaf in leaves if leaf[0].requires_grad or type(leaf[0]) is not Tensor]
        self._weights = Weights(self._region, unguarded, guarded)
        return guards

    def run_first(self, call: Call) -> Any:
        watched, self._watched = self._watched, []
        if not (watched or self._region.habits.replaced):
            return call.run()
        with Undo() as undo:
            for attribute in self._attributes:
                if self._region.habits.replaced.get(attribute.guard.path):
                    undo.callback(attribute.put_back)
                    attribute.detect_reads()
            with WriteWatcher(watched) if watched else nullcontext():
                return call.run()

    def notice_writes(self) -> None:
        """Add what the first run has written to, to the region's `written`. `finish` does so too."""
        if self._is_probed:
            compare_probes(self.inputs + self.state)
        for guard in self.inputs + self.state:
            guard.notice_write()

    def roll_back(self) -> bool:
        """For `reentrant`, in place of `hold_inputs`: undo the first run. False if that cannot be done."""
        assert self._start is not None and self._shared_draws is not None
        (contents, tensors), draws = self._start, self._shared_draws.moved()
        if draws and threading.active_count() > 1:
            return False  # they may be a loader's draws, which must not be repeated
        if not all(guard.roll_back(tensor, data) for guard, tensor, data in tensors):
            return False
        contents.put_back()
        for stream, state in (*self._streams, *draws):
            stream.set(state)
        return True

    def release_arguments(self) -> None:
        self.input_tensors, self._start = [], None

    def hold_inputs(self, keeper: Keeper) -> None:
        if self._is_probed:
            compare_probes(self.inputs + self.state)
        keeper.stay = self.state_storages
        self.release_arguments()
        for guard in self.inputs:
            guard.finish(keeper.pack)

    def finish(self) -> None:
        unneeded = {each.guard for each in self._attributes if each.is_unneeded(self._region)}
        for guard in self.state:
            if guard in unneeded:
                guard.forget()
            else:
                guard.finish()
        self._moved_draws, self._shared_draws = self._draws_so_far(), None
        self.state_storages, self._attributes = set(), []
        self._settings.read_lazy_ones()
        self._weights.finish()

    @interruptible
    def run_again(self, run: Callable[[list[Any], dict[str, Any]], _Result]) -> tuple[_Result, list[Tensor]]:
        """Call `run` with the call's arguments, in the state that the call found. Also gives its inputs."""
        is_first_running = self._shared_draws is not None
        if is_first_running:  # so its forward has started a backward, perhaps on the device's thread
            self._weights.watch_gradients()
            self._settings.read_lazy_ones()
        elif self._is_probed:
            compare_probes(self.inputs + self.state)
        # Fetching an input may recompute other regions, which must find the present in place.
        restored: dict[int, Any] = {id(guard): guard.restore() for guard in self.inputs}
        draws = self._draws_so_far()
        with (
            nullcontext() if is_first_running else self._region.lock_for(self._module),
            nullcontext() if draws is None else draws.excluding_other_threads(),
            Undo() as undo,
        ):
            if shards_weights(self._module):
                gather(self._module, self._weights.tensors, undo)
            self._weights.restore(undo)
            for each in (*self.state, *self._arguments):
                restored[id(each)] = each.restore()  # type: ignore[attr-defined]
            for records in self._records:
                restored[id(records)] = records.restore(self._region, undo)
            contents = self._contents.substituted(restored, in_dicts=self._in_modules)
            undo.callback(contents.now().put_back)
            contents.put_back()
            for stream, state in self._streams:
                rewind(stream, state, undo)
            _, *values = contents.roots
            args, kwargs = values[: self._count], dict(zip(self._names, values[self._count :], strict=False))
            depth, keys = self._parametrizations
            undo.callback(set_parametrization_cache, parametrization_cache())
            set_parametrization_cache((depth, dict(zip(reversed(keys), reversed(values), strict=False))))
            self._settings.restore(undo)
            if draws is not None:
                draws.rewind(undo)
            # Under a dispatch mode some ops take other paths, so both runs must have one or neither.
            with (
                ReplayOf(self._region),
                torch.enable_grad(),
                WriteWatcher() if self._is_watched else nullcontext(),
            ):
                return run(args, kwargs), [restored[id(guard)] for guard in self.inputs]

    def _draws_so_far(self) -> MovedDraws | None:
        if self._shared_draws is None:
            return self._moved_draws
        moved = self._shared_draws.moved()
        return MovedDraws(self._region, moved) if moved else None


def _prepare(found: list[Found], guards: dict[int, Guard], write_check: WriteCheck) -> list[CopyBeforeWrite]:
    watched, nested_bytes = [], 0
    for tensor, _, is_state, depth in found:
        if (guard := guards.get(id(tensor))) is None:
            continue
        is_nested = write_check and not is_state and depth > 1 and is_strided(tensor)
        nested_bytes += tensor.nbytes if is_nested else 0
        is_spared = is_nested and nested_bytes > _MOST_PROBED_NESTED_BYTES
        if probe := guard.prepare(WriteCheck.VERSION if is_spared else write_check):
            watched.append(probe)
    return watched


def _copies_overlap(region: Region, found: list[Found]) -> bool:
    """Whether two tensors that are copied share memory, which their copies will not."""
    storages = [
        t.untyped_storage() for t, path, _, _ in found if path in region.habits.written and is_strided(t)
    ]
    return len(set(storages)) < len(storages)
