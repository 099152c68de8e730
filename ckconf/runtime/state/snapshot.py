"""The state that a region call found: restored for the recomputation, and then replaced by the present."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ckconf._torch.settings import parametrization_cache, set_parametrization_cache
from ckconf.runtime.checks.schedule import CallCheck, argument_structure
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.saved.holding import Keeper
from ckconf.runtime.sharding import gather, shards_weights
from ckconf.runtime.state import containers
from ckconf.runtime.state.containers import Contents, Part
from ckconf.runtime.state.guard import Guard, WriteCheck, compare_probes
from ckconf.runtime.state.probe import CopyBeforeWrite, WriteWatcher
from ckconf.runtime.state.randomness import MovedDraws, SharedDraws, rewind, torch_streams
from ckconf.runtime.state.records import Records
from ckconf.runtime.state.settings import Settings
from ckconf.runtime.state.walk import FROZEN, Found, FrozenArgument, FrozenTuple, Walk
from ckconf.runtime.state.weights import Weights
from ckconf.runtime.tensors import is_shape_only, is_strided
from ckconf.runtime.undo import Undo, interruptible

# A key/value cache hands each layer the tensors of all earlier ones. Probing them all would be quadratic.
_MOST_PROBED_NESTED_BYTES = 1 << 28

_Result = TypeVar("_Result")


class Snapshot:
    """Taken as a call begins. Call `run_first`, then `hold_inputs` and `finish`, and later `run_again`."""

    def __init__(
        self, region: Region, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], keeper: Keeper
    ) -> None:
        self._region, self._module = region, module
        thorough = region.touches_parameters or region.may_reenter
        in_bulk = keeper.is_idle and not (region.written or region.may_reenter)
        walk = self._walk(Walk(region, guard_parameters=thorough, in_bulk=in_bulk), args, kwargs)
        tensors = [tensor for _, tensor, _, _ in walk.tensors]
        self.has_values = not any(map(is_shape_only, tensors + [tensor for tensor, _ in walk.unguarded[:1]]))
        self.check: CallCheck | None = None
        write_check = WriteCheck.VERSION
        if not keeper.in_replay and (self.has_values or region.may_reenter):
            self.situation = tuple(walk.situation), argument_structure(args, kwargs)
            self.check = check = region.begin_call(module, self.situation)
            check.is_on |= len(region.written) > 1 and _copies_overlap(walk.tensors)
            write_check = WriteCheck.COPY if check.is_warm_up else WriteCheck(check.is_on)
        if write_check:
            in_bulk &= write_check is not WriteCheck.COPY
            walk = self._walk(Walk(region, guard_parameters=True, in_bulk=in_bulk), args, kwargs)
        self._cells, self._empty_tables, self._streams = walk.cells, walk.empty_tables, walk.streams
        self._attributes = [] if keeper.in_replay else walk.tensor_attributes()

        self.state = [guard for guard, _, is_state, _ in walk.tensors if is_state]
        self.inputs = [guard for guard, _, is_state, _ in walk.tensors if not is_state]
        self.input_tensors = [tensor for _, tensor, is_state, _ in walk.tensors if not is_state]
        attributes = {attribute.guard for attribute in self._attributes}
        leaves = [(g.itself, g.path) for g in self.state if g.itself is not None and g not in attributes]
        self._weights = Weights(
            region,
            walk.unguarded,
            [leaf for leaf in leaves if leaf[0].requires_grad or type(leaf[0]) is not Tensor],
        )
        state = [tensor for _, tensor, is_state, _ in walk.tensors if is_state] + self._weights.tensors
        self.state_storages = {tensor.untyped_storage() for tensor in state if is_strided(tensor)}
        self._watched = _prepare(walk.tensors, write_check)
        self._is_watched, self._is_probed = bool(self._watched), bool(write_check)

        devices = {tensor.device for tensor in self.input_tensors + state if not tensor.is_cpu}
        self._streams += [
            (stream, stream.get()) for stream in torch_streams(devices if self.has_values else ())
        ]
        self._shared_draws: SharedDraws | None = SharedDraws()  # until the first run is over
        self._moved_draws: MovedDraws | None = None
        self._settings = Settings()

    def _walk(self, walk: Walk, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk:
        walk.freeze(self._module, "", True)
        self._args = [walk.freeze(value, f"input {place}", False) for place, value in enumerate(args)]
        self._kwargs = {name: walk.freeze(value, f"input {name}", False) for name, value in kwargs.items()}
        depth, cache = parametrization_cache()
        # The cache is keyed by module, and has the weights of all earlier regions too.
        cache = {
            key: walk.freeze(value, "a cached parametrization", True)
            for key, value in cache.items()
            if walk.has_met(key[0])
        }
        self._parametrizations = depth, cache
        return walk

    def run_first(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        watched, self._watched = self._watched, []
        if not (watched or self._region.replaced):
            return forward(*args, **kwargs)
        with Undo() as undo:
            for attribute in self._attributes:
                if self._region.replaced.get(attribute.guard.path):
                    undo.callback(attribute.put_back)
                    attribute.detect_reads()
            with WriteWatcher(watched) if watched else nullcontext():
                return forward(*args, **kwargs)

    def hold_inputs(self, keeper: Keeper) -> None:
        if self._is_probed:
            compare_probes(self.inputs + self.state)
        keeper.stay = self.state_storages
        self.input_tensors = []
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
        thawed: dict[Any, Any] = {guard: guard.restore() for guard in self.inputs}
        draws = self._draws_so_far()
        with (
            nullcontext() if is_first_running else self._region.lock_for(self._module),
            nullcontext() if draws is None else draws.excluding_other_threads(),
            Undo() as undo,
        ):
            if shards_weights(self._module):
                gather(self._module, self._weights.tensors, undo)
            self._weights.restore(undo)
            thaw = _Thaw(self._region, undo, thawed)
            self._restore_cells(undo, thaw)
            for stream, state in self._streams:
                rewind(stream, state, undo)
            depth, cache = self._parametrizations
            undo.callback(set_parametrization_cache, parametrization_cache())
            set_parametrization_cache((depth, {key: thaw(value) for key, value in cache.items()}))
            args = [thaw(value) for value in self._args]
            kwargs = {name: thaw(value) for name, value in self._kwargs.items()}
            self._settings.restore(undo)
            if draws is not None:
                draws.rewind(undo)
            # Under a dispatch mode some ops take other paths, so both runs must have one or neither.
            with (
                ReplayOf(self._region),
                torch.enable_grad(),
                WriteWatcher() if self._is_watched else nullcontext(),
            ):
                return run(args, kwargs), [thawed[guard] for guard in self.inputs]

    def _draws_so_far(self) -> MovedDraws | None:
        if self._shared_draws is None:
            return self._moved_draws
        moved = self._shared_draws.moved()
        return MovedDraws(self._region, moved) if moved else None

    def _restore_cells(self, undo: Undo, thaw: "_Thaw") -> None:
        presents: list[tuple[Any, Part, Contents]] = []
        for table in filter(None, self._empty_tables):
            part = containers.parts_of(type(table))[0]
            presents.append((table, part, part.read(table)))
        undo.callback(_put_back, presents)
        undo.callback(_clear, self._empty_tables)
        if presents:
            _clear(self._empty_tables)
        for target, part, contents, frozen_keys in self._cells:
            if frozen_keys:
                contents = contents.copy()
                for key in frozen_keys:
                    contents[key] = thaw(contents[key])
            if type(target) is FrozenArgument:
                target = thaw(target)
            present = part.read(target)
            presents.append((target, part, present))
            if not _identical(present, contents):
                part.write(target, contents)


def _prepare(tensors: list[Found], write_check: WriteCheck) -> list[CopyBeforeWrite]:
    watched, nested_bytes = [], 0
    for guard, tensor, is_state, depth in tensors:
        is_nested = write_check and not is_state and depth > 1 and is_strided(tensor)
        nested_bytes += tensor.nbytes if is_nested else 0
        is_spared = is_nested and nested_bytes > _MOST_PROBED_NESTED_BYTES
        if probe := guard.prepare(WriteCheck.VERSION if is_spared else write_check):
            watched.append(probe)
    return watched


def _copies_overlap(tensors: list[Found]) -> bool:
    """Whether two tensors that are copied share memory, which their copies will not."""
    storages = [t.untyped_storage() for guard, t, _, _ in tensors if guard.was_written and is_strided(t)]
    return len(set(storages)) < len(storages)


class _Thaw:
    """Turns the walk's stand-ins back into values, each once."""

    def __init__(self, region: Region, undo: Undo, thawed: dict[Any, Any]) -> None:
        self._region, self._undo, self._thawed = region, undo, thawed

    def __call__(self, frozen: Any) -> Any:
        if type(frozen) not in FROZEN:
            return frozen
        if frozen not in self._thawed:
            self._thawed[frozen] = self._make(frozen)
        return self._thawed[frozen]

    def _make(self, frozen: Any) -> Any:
        if isinstance(frozen, Guard):
            return frozen.restore()
        if isinstance(frozen, Records):
            return frozen.restore(self._region, self._undo)
        if isinstance(frozen, FrozenTuple):
            items = list(map(self, frozen.items))
            is_struct = hasattr(frozen.cls, "n_sequence_fields")  # as torch.topk returns
            return frozen.cls(items) if is_struct else tuple.__new__(frozen.cls, items)
        original = frozen.original and frozen.original()
        return containers.empty_instance(frozen.cls) if original is None else original


def _identical(left: Any, right: Any) -> bool:
    if len(left) != len(right) or not all(map(operator.is_, left, right)):
        return False
    return type(left) is list or all(map(operator.is_, left.values(), right.values()))


def _clear(tables: list[dict[Any, Any]]) -> None:
    for table in filter(None, tables):
        table.clear()


def _put_back(presents: list[tuple[Any, Part, Contents]]) -> None:
    for target, part, present in presents:
        if not _identical(part.read(target), present):
            part.write(target, present)
