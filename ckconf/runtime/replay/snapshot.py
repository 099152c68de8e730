"""The state that a region call found: restored for the recomputation, and then replaced by the present."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ckconf._torch.tensors import version_of
from ckconf.runtime.call import Call
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.replay.guard import Guard, TensorPath, WriteCheck, compare_probes, is_weight
from ckconf.runtime.replay.logs import cells_of
from ckconf.runtime.replay.objects import Entered, Objects
from ckconf.runtime.replay.probe import SMALL_BYTES, CopyBeforeWrite, ForeseenCopy, WriteWatcher
from ckconf.runtime.replay.randomness import CpuDraws, MovedDraws, SharedDraws, device_streams, rewind
from ckconf.runtime.replay.replaced import TensorAttribute, is_worth_dropping
from ckconf.runtime.replay.schedule import CallCheck, argument_structure
from ckconf.runtime.replay.walk import CallWalk, Found
from ckconf.runtime.replay.weights import RefusingReads, Weights
from ckconf.runtime.residency import parts_left_whole
from ckconf.runtime.residency.hooks import cast_back_later
from ckconf.runtime.saved.holding import Keeper
from ckconf.runtime.tensors import (
    alias,
    any_is_shape_only,
    is_parameter_itself,
    is_strided,
    storage_of,
    version_witness,
)
from ckconf.runtime.undo import Undo, interruptible

# A key/value cache hands each layer the tensors of all earlier ones. Probing them all would be quadratic.
_MOST_PROBED_NESTED_BYTES = 1 << 28

_Result = TypeVar("_Result")


class Purpose(Enum):
    REPLAY = auto()
    ROLL_BACK = auto()  # the first run may also have to be undone
    TILES = auto()  # forward writes to no tensor that it finds, and each run is given tensors of its own


class Snapshot:
    """Taken as a call begins. Call `run_first`, then `hold_inputs` and `finish`, and later `run_again`."""

    def __init__(self, region: Region, call: Call, purpose: Purpose = Purpose.REPLAY) -> None:
        self._region, self._module, keeper, habits = region, call.module, call.keeper, region.habits
        is_plain, is_for_tiles = purpose is Purpose.REPLAY, purpose is Purpose.TILES
        while keeper.in_replay and habits.lent:
            path, witness, version = habits.lent.pop()
            habits.written.update([path] * (version_of(witness) != version))
        walk = CallWalk.of(call, in_bulk=is_plain and keeper.is_idle and not habits.written)
        tensors = [entry[0] for entry in walk.found]
        self.residency, self._has_weights = call.residency, False
        self._whole_parts = parts_left_whole(call.module)
        self.weights_swap = self.residency is not None and self.residency.swaps
        if self.weights_swap:  # between its uses, one may be on the meta device
            tensors = [tensor for tensor, _, is_state, _ in walk.found if not (is_state and tensor.is_meta)]
        self.has_values = not any_is_shape_only(tensors)
        self.check: CallCheck | None = None
        write_check = WriteCheck.VERSION
        if (
            not keeper.in_replay
            and (self.has_values or purpose is Purpose.ROLL_BACK)
            and torch.is_grad_enabled()
        ):
            trainable = [tensor.requires_grad for tensor, _, is_state, _ in walk.found if is_state]
            self.situation = *walk.training, *trainable, argument_structure(call.args, call.kwargs)
            self.check = check = region.begin_call(self.situation)
            if not is_for_tiles:
                write_check = WriteCheck.COPY if check.is_warm_up else WriteCheck(check.is_on)
        self._foreseen: list[ForeseenCopy] = []
        if not (self.has_values or is_for_tiles):
            self.foresee_copies(
                keeper,
                (each for each, _, is_state, _ in walk.found if not is_weight(each, is_buffer=is_state)),
            )
        if write_check is WriteCheck.COPY and walk.records:
            walk = CallWalk.of(call, in_bulk=False)

        probes_parameters = bool(write_check) and not self.weights_swap
        # Code that can write to a weight may first do so in any step.
        takes_data = walk.names_any("data")
        may_write = takes_data or walk.names_any("no_grad", "numpy")
        may_write &= self.check is not None and self.has_values and not (self.weights_swap or is_for_tiles)
        guards = self._guard(
            walk,
            guards_parameters=probes_parameters or may_write or habits.touches_parameters or not is_plain,
        )
        self._attributes = [
            TensorAttribute(module, name, tensor, guards[id(tensor)])
            for module, name, tensor in (() if keeper.in_replay or is_for_tiles else walk.attributes)
            if id(tensor) not in walk.seen_twice and is_worth_dropping(tensor)
        ]
        attributes = {attribute.guard for attribute in self._attributes}
        self._weights = Weights(region, self._unguarded, [g for g in self.state if g not in attributes])
        self._watched = _prepare(walk.found, guards, write_check, shares_inputs=self.check is not None)
        for guard in self.state if may_write and write_check is not WriteCheck.COPY else ():
            self._watched += filter(None, [guard.expect_write(is_hidden=takes_data)])
        self._is_watched, self._is_probed = bool(self._watched), bool(write_check)
        self.objects = Objects(region, call, walk, guards)
        self.calls_unreached = is_for_tiles and walk.calls_unreached
        self._start = None  # for `roll_back`
        if purpose is Purpose.ROLL_BACK and not keeper.in_replay:
            self._start = (
                replace(walk.contents, cells=[*walk.contents.cells, *cells_of(walk.logs)]),
                [(guards[id(each)], each, alias(each)) for each in tensors],
            )

        devices = {tensor.device for tensor in tensors if not tensor.is_cpu} if self.has_values else ()
        self._streams = [] if is_for_tiles else [(each, each.get()) for each in device_streams(devices)]
        self.cpu_draws = CpuDraws(region, may_be_shared=self.has_values and not is_for_tiles)
        self._shared_draws: SharedDraws | None = SharedDraws()  # until the first run is over
        self._moved_draws: MovedDraws | None = None

    def foresee_copies(self, keeper: Keeper, tensors: Iterable[Tensor]) -> None:
        """In an estimate, count the host copies that a warm-up would take of these tensors."""
        if torch.is_grad_enabled() and not keeper.in_replay:
            self._foreseen += map(ForeseenCopy, tensors)

    def _guard(self, walk: CallWalk, *, guards_parameters: bool) -> dict[int, Guard]:
        """Leave each tensor to `Weights`, or give it a `Guard`. Returns the guards by their tensors' ids."""
        self.state: list[Guard] = []
        self.inputs: list[Guard] = []
        self.state_tensors: list[Tensor] = []  # these two, like `state_storages`, only during the first run
        self.input_tensors: list[Tensor] = []
        self.state_storages: set[torch.UntypedStorage] = set()
        self._unguarded: list[tuple[Tensor, TensorPath]] = []
        guards: dict[int, Guard] = {}
        for tensor, path, is_state, _ in walk.found:
            stays = is_state and not (self.weights_swap and is_parameter_itself(tensor))
            if stays and (storage := storage_of(tensor)) is not None:
                self.state_storages.add(storage)
            if is_state and type(tensor) is nn.Parameter and not guards_parameters:
                self._unguarded.append((tensor, path))
                continue
            guard = guards[id(tensor)] = Guard(self._region, tensor, path, is_state)
            (self.state if is_state else self.inputs).append(guard)
            (self.state_tensors if is_state else self.input_tensors).append(tensor)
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
        """In place of `hold_inputs`: undo the first run. False if that cannot be done."""
        assert self._start is not None and self._shared_draws is not None
        (contents, tensors), draws = self._start, self._shared_draws.moved()
        if (draws and threading.active_count() > 1) or self.objects.has_iterators:
            return False  # they may be a loader's draws, which must not be repeated
        if not all(guard.roll_back(tensor, data) for guard, tensor, data in tensors):
            return False
        contents.put_back()
        for stream, state in (*self.objects.generators, *self._streams, self.cpu_draws.start, *draws):
            stream.set(state)
        return True

    def release_arguments(self) -> None:
        self.input_tensors, self.state_tensors, self._start = [], [], None

    def hold_inputs(self, keeper: Keeper) -> None:
        if self._is_probed:
            compare_probes(self.inputs + self.state)
        keeper.stay = self.state_storages
        # The outer region's replay will repeat any write to them that is still to come.
        for guard, tensor in zip(self.inputs, self.input_tensors, strict=True) if keeper.counts else ():
            if not keeper.in_replay and (witness := version_witness(tensor)) is not None:
                self._region.habits.lent.append((guard.path, witness, version_of(witness)))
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
        self.cpu_draws.end_first_run()
        self.state_storages, self._attributes = set(), []
        self.objects.settings.read_lazy_ones()
        self._weights.finish()

    def enter(self, tensors: Mapping[Guard, Tensor], undo: Undo, *, is_probe: bool = False) -> Entered:
        """Until `undo`, put the objects as the call found them, with these for the guards' tensors."""
        return self.objects.enter(
            {id(guard): each for guard, each in tensors.items()}, undo, is_probe=is_probe
        )

    def run_again(
        self, run: Callable[[list[Any], dict[str, Any]], _Result], outer: Undo | None = None
    ) -> tuple[_Result, list[Tensor]]:
        """Call `run` with the call's arguments, in the state that the call found. Also gives its inputs.

        The weights stay until `outer`, so that their owner is asked once however many runs a check takes.
        """
        if self._shared_draws is not None:  # the first run has started a backward, perhaps on another thread
            self._weights.watch_gradients()
            self.objects.settings.read_lazy_ones()
        elif self._is_probed:
            compare_probes(self.inputs + self.state)
        # Fetching an input may recompute other regions, which must find the present in place.
        inputs = {guard: guard.restore() for guard in self.inputs}
        if outer is not None:
            self.bring_weights(outer)
        return self._run_on(inputs, run), list(inputs.values())

    @interruptible
    def _run_on(
        self, inputs: dict[Guard, Tensor], run: Callable[[list[Any], dict[str, Any]], _Result]
    ) -> _Result:
        is_first_running, draws = self._shared_draws is not None, self._draws_so_far()
        with (
            nullcontext() if is_first_running else self._region.lock_for(self._module),
            nullcontext() if draws is None else draws.excluding_other_threads(),
            Undo() as undo,
        ):
            self.bring_weights(undo)
            cast_back_later(self._module, undo)
            changed, state = self._weights.restore(undo), {}
            if self._region.habits.takes_gradients and not self.weights_swap:
                self._weights.set_gradients_aside(undo)
            for guard in self.state:
                if guard.itself is not None and guard.is_lost:
                    changed.append((guard.itself, guard.path))
                    state[guard] = guard.itself
                else:
                    state[guard] = guard.restore()
            args, kwargs, _ = self.enter(inputs | state, undo)
            for stream, state in self._streams:
                rewind(stream, state, undo)
            if draws is not None:
                draws.rewind(undo)
            # Under a dispatch mode some ops take other paths, so both runs must have one or neither.
            with (
                ReplayOf(self._region),
                torch.enable_grad(),
                WriteWatcher() if self._is_watched else nullcontext(),
                RefusingReads(self._region, changed) if changed else nullcontext(),
                self.cpu_draws.rewound(undo),
            ):
                return run(args, kwargs)

    def bring_weights(self, undo: Undo) -> None:
        """Have the module's weights there until `undo`. Fetch the inputs first: that may send them away."""
        if (self.residency is not None or self._whole_parts) and not self._has_weights:
            undo.callback(setattr, self, "_has_weights", False)
            self._has_weights = True
            if self.residency is not None:
                self.residency.bring(self._module, undo)
            for residency, part in self._whole_parts:
                residency.bring(part, undo)

    def _draws_so_far(self) -> MovedDraws | None:
        if self._shared_draws is None:
            return self._moved_draws
        moved = self._shared_draws.moved(or_not=self._region.habits.seeds)
        return MovedDraws(self._region, moved) if moved else None


def _prepare(
    found: list[Found], guards: dict[int, Guard], write_check: WriteCheck, *, shares_inputs: bool
) -> list[CopyBeforeWrite]:
    watched, nested_bytes, is_first = [], 0, True
    for tensor, _, is_state, depth in found:
        if (guard := guards.get(id(tensor))) is None:
            continue
        is_nested = write_check and not is_state and depth > 1 and is_strided(tensor)
        nested_bytes += tensor.nbytes if is_nested else 0
        is_spared = is_nested and nested_bytes > _MOST_PROBED_NESTED_BYTES
        if probe := guard.prepare(WriteCheck.VERSION if is_spared else write_check):
            watched.append(probe)
        if shares_inputs and not (is_state or depth) and tensor.is_cpu:
            is_main = tensor.is_floating_point() and (tensor.requires_grad or is_first)
            if is_main or (is_strided(tensor) and tensor.nbytes <= SMALL_BYTES):  # a kernel may copy a mask
                guard.share_lazily()
            is_first &= not is_main
    return watched
