"""The world as a region call found it, to be put up again for the recomputation and then taken down."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from ckconf._torch.settings import parametrization_cache, set_parametrization_cache
from ckconf.runtime import containers
from ckconf.runtime.containers import Contents, Part
from ckconf.runtime.guard import Guard, Scrutiny, compare_probes
from ckconf.runtime.holding import Keeper
from ckconf.runtime.probe import CopyBeforeWrite, WriteWatcher
from ckconf.runtime.randomness import SharedDraws, torch_streams
from ckconf.runtime.region import Region
from ckconf.runtime.schedule import CallCheck, argument_structure
from ckconf.runtime.settings import Settings
from ckconf.runtime.sharding import gathered, shards_weights
from ckconf.runtime.tensors import is_imaginary, is_strided
from ckconf.runtime.walk import FROZEN, Found, FrozenArgument, FrozenTuple, Walk
from ckconf.runtime.weights import Weights

# A key/value cache hands each layer the tensors of all earlier ones. Probing them all would be quadratic.
_MOST_PROBED_NESTED_BYTES = 1 << 28

Arguments = tuple[list[Any], dict[str, Any]]


class Snapshot:
    """Taken as a call begins. `hold_inputs` once, and `settle` as the first run ends."""

    def __init__(
        self,
        region: Region,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        rehearsing: bool,
    ) -> None:
        self._module = module
        thorough = region.touches_parameters or region.may_reenter
        walk = self._walk(Walk(region, guard_parameters=thorough), args, kwargs)
        tensors = [tensor for _, tensor, _, _ in walk.tensors]
        self.has_values = not any(map(is_imaginary, tensors + [tensor for tensor, _ in walk.unguarded[:1]]))
        self.check: CallCheck | None = None
        scrutiny = Scrutiny.VERSION
        if not rehearsing and (self.has_values or region.may_reenter):
            self.situation = tuple(walk.situation), argument_structure(args, kwargs)
            self.check = check = region.begin_call(self.situation)
            check.is_on |= len(region.written) > 1 and _copies_overlap(walk.tensors)
            scrutiny = Scrutiny.UNDO if check.is_warm_up else Scrutiny(check.is_on)
        if scrutiny and not thorough:
            walk = self._walk(Walk(region, guard_parameters=True), args, kwargs)
        self._cells, self._empty_tables, self._streams = walk.cells, walk.empty_tables, walk.streams

        self.state = [guard for guard, _, is_state, _ in walk.tensors if is_state]
        self.inputs = [guard for guard, _, is_state, _ in walk.tensors if not is_state]
        self.input_tensors = [tensor for _, tensor, is_state, _ in walk.tensors if not is_state]
        leaves = [(guard.itself, guard.way) for guard in self.state if guard.itself is not None]
        self._weights = Weights(
            region,
            walk.unguarded,
            [leaf for leaf in leaves if leaf[0].requires_grad or type(leaf[0]) is not Tensor],
        )
        state = [tensor for _, tensor, is_state, _ in walk.tensors if is_state] + self._weights.tensors
        self.state_storages = {tensor.untyped_storage() for tensor in state if is_strided(tensor)}
        self._watched = _arm(walk.tensors, scrutiny)
        self._is_watched = bool(self._watched)
        self._is_probed = bool(scrutiny)

        devices = {tensor.device for tensor in self.input_tensors + state if not tensor.is_cpu}
        self._streams += [
            (stream, stream.get()) for stream in torch_streams(devices if self.has_values else ())
        ]
        self._shared_draws: SharedDraws | None = SharedDraws()
        self._settings = Settings()

    def _walk(self, walk: Walk, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk:
        walk.freeze(self._module, "", True)
        depth, cache = parametrization_cache()
        cache = {key: walk.freeze(value, "a cached parametrization", True) for key, value in cache.items()}
        self._parametrizations = depth, cache
        self._args = [walk.freeze(value, f"input {place}", False) for place, value in enumerate(args)]
        self._kwargs = {name: walk.freeze(value, f"input {name}", False) for name, value in kwargs.items()}
        return walk

    def watching_writes(self) -> AbstractContextManager[Any]:
        """The context for each run. Under a dispatch mode some ops take other paths, so all runs need it."""
        watched, self._watched = self._watched, []
        return WriteWatcher(watched) if self._is_watched else nullcontext()

    def hold_inputs(self, keeper: Keeper) -> None:
        if self._is_probed:
            compare_probes(self.inputs + self.state)
        keeper.stay = self.state_storages
        self.input_tensors = []
        for guard in self.inputs:
            guard.settle(keeper.pack)

    def settle(self) -> None:
        for guard in self.state:
            guard.settle()
        self._streams, self._shared_draws = self._all_streams(), None
        self.state_storages = set()
        self._settings.read_lazy_ones()
        self._weights.settle()

    @contextmanager
    def restored(self) -> Iterator[tuple[Arguments, list[Tensor]]]:
        """Yields the call's arguments, and the tensors among them."""
        with ExitStack() as undo:
            if self._is_probed:
                compare_probes(self.inputs + self.state)
            # Fetching an input may recompute other regions, which must find the present in place.
            thawed: dict[Any, Any] = {guard: guard.thaw() for guard in self.inputs}
            if shards_weights(self._module):
                undo.enter_context(gathered(self._module, self._weights.tensors))
            self._weights.restore(undo)
            self._restore_cells(undo, thawed)
            for stream, state in self._all_streams():
                undo.callback(stream.set, stream.get())
                stream.set(state)
            depth, cache = self._parametrizations
            undo.callback(set_parametrization_cache, parametrization_cache())
            set_parametrization_cache((depth, {key: _thaw(value, thawed) for key, value in cache.items()}))
            args = [_thaw(value, thawed) for value in self._args]
            kwargs = {name: _thaw(value, thawed) for name, value in self._kwargs.items()}
            if self._shared_draws is not None:  # the first run is still going on
                self._settings.read_lazy_ones()
            self._settings.restore(undo)
            yield (args, kwargs), [thawed[guard] for guard in self.inputs]

    def _all_streams(self) -> list[Any]:
        return self._streams if self._shared_draws is None else self._streams + self._shared_draws.moved()

    def _restore_cells(self, undo: ExitStack, thawed: dict[Any, Any]) -> None:
        presents: list[tuple[Any, Part, Contents]] = []
        undo.callback(_put_back, presents)
        filled = list(filter(None, self._empty_tables))
        undo.callback(_clear, self._empty_tables)
        for table in filled:
            part = containers.parts_of(type(table))[0]
            presents.append((table, part, part.read(table)))
            table.clear()
        for target, part, contents, frozen_keys in self._cells:
            if frozen_keys:
                contents = contents.copy()
                for key in frozen_keys:
                    contents[key] = _thaw(contents[key], thawed)
            if type(target) is FrozenArgument:
                target = _thaw(target, thawed)
            present = part.read(target)
            presents.append((target, part, present))
            if not _identical(present, contents):
                part.write(target, contents)


def _arm(tensors: list[Found], scrutiny: Scrutiny) -> list[CopyBeforeWrite]:
    watched, nested_bytes = [], 0
    for guard, tensor, is_state, depth in tensors:
        is_nested = scrutiny and not is_state and depth > 1 and is_strided(tensor)
        nested_bytes += tensor.nbytes if is_nested else 0
        is_spared = is_nested and nested_bytes > _MOST_PROBED_NESTED_BYTES
        if probe := guard.arm(Scrutiny.VERSION if is_spared else scrutiny):
            watched.append(probe)
    return watched


def _copies_overlap(tensors: list[Found]) -> bool:
    """Whether two tensors that are copied share memory, which their copies will not."""
    storages = [t.untyped_storage() for guard, t, _, _ in tensors if guard.was_written and is_strided(t)]
    return len(set(storages)) < len(storages)


def _thaw(frozen: Any, thawed: dict[Any, Any]) -> Any:
    if type(frozen) not in FROZEN:
        return frozen
    if frozen not in thawed:
        if isinstance(frozen, Guard):
            thawed[frozen] = frozen.thaw()
        elif isinstance(frozen, FrozenTuple):
            items = [_thaw(item, thawed) for item in frozen.items]
            is_struct = hasattr(frozen.cls, "n_sequence_fields")  # as torch.topk returns
            thawed[frozen] = frozen.cls(items) if is_struct else tuple.__new__(frozen.cls, items)
        else:
            original = frozen.original and frozen.original()
            thawed[frozen] = containers.empty_instance(frozen.cls) if original is None else original
    return thawed[frozen]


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
