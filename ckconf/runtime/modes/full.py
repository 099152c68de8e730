"""`mode: full`: hold a call's inputs, and run its forward again when backward wants anything else."""

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.autograd import is_result_of_latest_kernel, next_node_number
from ckconf._torch.failures import is_out_of_memory
from ckconf._torch.jagged import Raggedness
from ckconf._torch.streams import StreamKey, on_stream, stream_key
from ckconf._torch.tensors import version_of
from ckconf.errors import CkconfError
from ckconf.runtime.call import Call, Forward, Mode
from ckconf.runtime.ranks import collectives_so_far
from ckconf.runtime.region import Region
from ckconf.runtime.replay.comparison import (
    Changed,
    Comparison,
    FirstRunRecord,
    RunRecord,
    changed_places,
    note_unchecked_save,
)
from ckconf.runtime.replay.sample import Sample, quick_sample, sample
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.replay.snapshot import Snapshot
from ckconf.runtime.replay.walk import LazyParameters
from ckconf.runtime.residency.entrance import current_entrance
from ckconf.runtime.residency.interface import note_use
from ckconf.runtime.saved import dropping
from ckconf.runtime.saved.holding import Overwritten, Packer, Resident
from ckconf.runtime.saved.values import Held, Value
from ckconf.runtime.tensors import (
    alias,
    is_offloaded,
    is_parameter,
    is_plain_parameter,
    is_strided,
    storage_of,
    tensors_in,
)
from ckconf.runtime.undo import Undo

HIDDEN_STATE = (
    "Its forward depends on state that no snapshot reaches, such as an installed library's global or an "
    "object that holds a lock, or a weight was changed through `.data` before backward. "
    "Use `mode: selective`, which does not call forward again"
)


class Full(Mode):
    repeats_forward = True
    may_stop_early = True  # a replay ends at the last tensor that backward wants
    changes_saved_tensors = False  # unseen by autograd, so a replay must sample each as it is saved

    def run(self, call: Call) -> Any:
        with self.lock_for(call):
            try:
                snapshot = self.snapshot(call)
            except LazyParameters:
                snapshot = None
            if snapshot is None:  # initialisation happens once, and cannot be replayed
                return call.run()
            return self.first_run(call, snapshot)

    def lock_for(self, call: Call) -> AbstractContextManager[Any]:
        # An outer replay may run on the device's thread while this region's own forward waits for it.
        return nullcontext() if call.keeper.in_replay else self.region.lock_for(call.module)

    def snapshot(self, call: Call) -> Snapshot:
        return Snapshot(self.region, call)

    def first_run(self, call: Call, snapshot: Snapshot) -> Any:
        return Frame(self, call.forward, snapshot).first_run(call)


@contextmanager
def refusing_failures(region: Region) -> Iterator[None]:
    """A forward that ran once and fails the second time has met something that was not replayed."""
    try:
        yield
    except (CkconfError, Overwritten):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise region.refusal(
            f"running it again raised {type(error).__name__}: {error}", HIDDEN_STATE
        ) from error


class _Enough(Exception):
    """Ends a replay once it has made all that is wanted."""


class _Saved(Value):
    """One tensor that the first run saved and let go. A replay gives it the `version` to expect."""

    version = 0
    raggedness: Raggedness | None = None
    sample: Sample = None
    source: tuple[Tensor, Any] | None = None  # an input, which is held anyway, and its storage then

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.recipe, self.tensor = frame, None
        self.kind = None if tensor.is_nested else tensor.shape, tensor.dtype
        if self.kind[0] is None and tensor.layout is torch.jagged:
            self.raggedness = Raggedness(tensor)

    def get(self) -> Tensor:
        if self.source is not None and self.source[0].untyped_storage() is not self.source[1]():
            return self.source[0]  # it has been given other `data`, which autograd would read too
        tensor = Value.get(self) if self.tensor is None or self.stream is not None else self.tensor
        if version_of(tensor) != self.version:
            raise Overwritten
        return tensor


class Frame(Packer):
    """One call of a region, from its first run until backward is done with it."""

    counts = True

    def __init__(self, mode: Full, forward: Forward, snapshot: Snapshot) -> None:
        self.mode, self.region = mode, mode.region
        self.forward = forward
        self.snapshot = snapshot
        self.saved: dict[int, weakref.ref[_Saved]] = {}
        self.resident: set[int] = set()  # the places of the module's own tensors
        self.outputs: dict[int, tuple[weakref.ref[Value], int]] = {}  # by place, with the storage's size
        self.inputs: list[Value] = []
        self.on_replay: Callable[[], None] | None = None
        self.failure: type | None = None  # that ended the first run, as a hook may once it has an activation
        self._entrance = current_entrance()
        self._count = 0
        self._stream: StreamKey | None = None  # of the first run
        self._running = True
        self._check = snapshot.check if snapshot.has_values else None
        self._first: FirstRunRecord | None = None  # of a fully checked call
        self._is_sampled = self._check is not None and not self._check.is_on
        self._output_samples: list[Sample] = []
        self._held_inputs: Collection[int] = ()
        self._sampled: Any = None  # the storage of the latest tensor to be sampled, weakly

    @property
    def owner(self) -> "Frame":
        return self

    def first_run(self, call: Call) -> Any:
        snapshot, keeper = self.snapshot, call.keeper
        self.in_replay, self.records = keeper.in_replay, keeper.records
        inputs, collectives = snapshot.input_tensors, collectives_so_far()
        self._stream = next(filter(None, map(stream_key, inputs)), None)
        self._held_inputs = set(map(id, inputs)) if keeper.is_idle else ()
        try:
            if self.in_replay:
                snapshot.hold_inputs(keeper)  # now, so that the outer replay may stop short of this call
            with self.hooks():
                output = snapshot.run_first(call)
            if not self.in_replay:
                snapshot.hold_inputs(keeper)
        except BaseException as error:
            snapshot.release_arguments()
            self._first, self.failure = None, type(error)
            raise
        finally:
            self._running, self._held_inputs = False, ()
        self.region.habits.communicates |= collectives_so_far() != collectives
        self.inputs = [guard.dropped for guard in snapshot.inputs if guard.dropped is not None]
        if self._check is not None:
            self._check.end_first_run(self._count)
            if self._check.is_on:
                self._first = self._first or FirstRunRecord()
                self._first.finish(self._count, output, self._recomputed(inputs))
            else:
                self._output_samples = list(map(sample, tensors_in(output)))
        elif not (snapshot.has_values or self.in_replay):
            note_unchecked_save(self, None)
        if not self.in_replay and dropping.offers_outputs(self.region):
            self._offer(output, inputs)
        if snapshot.check is not None and not self.saved and not self.outputs:
            snapshot.check.note_backward()
        snapshot.finish()
        return output

    def pack(self, tensor: Tensor) -> Held:
        place = self._count
        self._count += 1
        if not self._is_sampled and self._has_other_data(tensor):
            self.mode.may_stop_early = False  # forward has yet to put the weight's own back
        if (
            (type(tensor) is nn.Parameter and not self.snapshot.weights_swap)
            or (storage := storage_of(tensor)) in self.snapshot.state_storages
            or (storage is None and is_offloaded(tensor))
        ):
            self.resident.add(place)
            return Resident(tensor, is_input=True)
        if dropping.offers and not self.in_replay and (dropped := dropping.find_dropped(tensor)) is not None:
            return dropped
        if self.snapshot.weights_swap and is_parameter(tensor):
            note_use(tensor)
        saved = _Saved(self, tensor)
        self.saved[place] = weakref.ref(saved)
        is_input = id(tensor) in self._held_inputs and storage is not None and not version_of(tensor)
        if is_input and not tensor.is_leaf:
            saved.source = tensor, weakref.ref(storage)
        if self._is_sampled:
            # An input has a guard, and several ops often save one tensor in a row.
            if storage is None or not (is_input or (reference := weakref.ref(storage)) is self._sampled):
                saved.sample = quick_sample(tensor, storage)
                self._sampled = (
                    reference if storage is not None and storage.nbytes() == tensor.nbytes else None
                )
        elif self._check is not None:
            self._first = self._first or FirstRunRecord()
            self._first.add(place, tensor)
        elif not (self.snapshot.has_values or self.in_replay):
            note_unchecked_save(self, tensor)
        return saved

    def _has_other_data(self, tensor: Tensor) -> bool:
        if self.snapshot.weights_swap or not is_parameter(tensor) or (storage := storage_of(tensor)) is None:
            return False
        return storage not in self.snapshot.state_storages and id(tensor) not in self._held_inputs

    def skip(self, tensor: Tensor) -> None:
        self._count += 1

    def run(self) -> None:
        if self._entrance is not None:
            self._entrance.enter()
        self.replay(saved=True, outputs=False)

    def replay(self, *, saved: bool, outputs: bool) -> None:
        with on_stream(self._stream):  # a node of the module's own side stream may be the first to ask
            self._replay(saved, outputs)

    def _replay(self, saved: bool, outputs: bool) -> None:
        dropping.withdraw_offers()
        if self.on_replay is not None:
            self.on_replay()
        wanted = self._wanted() if saved else {}
        with Undo() as undo:
            checked_replay = partial(self._checked_replay, wanted, outputs, undo)
            replay, output = self.snapshot.cpu_draws.attempt(checked_replay)
        if self.snapshot.check is not None and not self._running:
            self.snapshot.check.note_backward(is_conclusive=bool(wanted) or not self.saved)
        replay.deliver()
        if outputs:
            self._deliver_outputs(output)

    def _checked_replay(self, wanted: dict[int, _Saved], outputs: bool, undo: Undo) -> tuple["_Replay", Any]:
        first = None if self._running else self._first
        # What a check finds differs from rank to rank, so it must not decide which collectives run again.
        is_only = self.region.habits.communicates
        runs_to_end = outputs or is_only or self.region.habits.cleans_up
        stop_early = self._running or (self.mode.may_stop_early and not runs_to_end)
        comparison = None
        if first is not None:
            comparison = Comparison(first, self.region.module, outputs_matter=outputs, is_only=is_only)
        samples = SampleCheck(self.region, partial(_other_values, self.region, self._count))
        # An accelerator's samples are judged later, when there can be no second try.
        is_careful = self.mode.changes_saved_tensors or any(type(s.sample) is Tensor for s in wanted.values())
        is_careful |= is_only
        while True:
            replay = _Replay(self, wanted, stop_early, first, samples if is_careful else None)
            output = self._run_again(replay, undo)
            if replay.went_on and not self._running:
                self.mode.may_stop_early = False
            elif not (is_careful or replay.matches(samples)):
                is_careful = self.mode.changes_saved_tensors = True
            elif comparison is None or replay.record is None or self._accepts(comparison, replay):
                break
            else:
                stop_early = False
            stop_early, output = stop_early and (self._running or self.mode.may_stop_early), None
        # A tensor that needs no gradient and changes no output is a kernel's scratch space.
        if outputs or replay.suspect is not None:
            for expected, tensor in zip(self._output_samples, tensors_in(output), strict=False):
                if not samples.matches(self._count, expected, tensor):
                    raise samples.refusal(self._count if replay.suspect is None else replay.suspect)
        return replay, output

    def _run_again(self, replay: "_Replay", undo: Undo) -> Any:
        output, inputs = self.snapshot.run_again(partial(replay.call, self.forward), undo)
        replay.finish(output, self._recomputed(inputs))
        return output

    def _accepts(self, comparison: Comparison, replay: "_Replay") -> bool:
        assert replay.record is not None
        try:
            is_accepted = comparison.accepts(replay.record)
        except Changed as change:
            raise self.region.refusal(str(change), HIDDEN_STATE) from None
        self.region.habits.is_noisy |= comparison.found_noise
        return is_accepted

    def _recomputed(self, inputs: list[Tensor]) -> Iterator[Tensor]:
        """Those of a run's inputs that another region makes again, and so may bring its noise."""
        return (t for guard, t in zip(self.snapshot.inputs, inputs, strict=True) if guard.dropped is not None)

    def _wanted(self) -> dict[int, _Saved]:
        alive = ((place, reference()) for place, reference in self.saved.items())
        return {place: saved for place, saved in alive if saved is not None and saved.tensor is None}

    def _offer(self, output: Any, inputs: list[Tensor]) -> None:
        foreign = self.snapshot.state_storages | {t.untyped_storage() for t in inputs if is_strided(t)}
        recipe = _Outputs(self)
        for place, tensor in dropping.own_outputs(output, foreign).items():
            value = Value(recipe=recipe)
            self.outputs[place] = weakref.ref(value), tensor.untyped_storage().nbytes()
            dropping.offer(self.region, tensor, value, checking=self._first is not None)

    def _deliver_outputs(self, output: Any) -> None:
        tensors = list(tensors_in(output))
        for place, (reference, size) in self.outputs.items():
            if place >= len(tensors) or tensors[place].untyped_storage().nbytes() != size:
                raise self.region.refusal("its output had another shape when it was run again", HIDDEN_STATE)
            value = reference()
            if value is not None and value.tensor is None:
                value.fill(alias(tensors[place]))


def _other_values(region: Region, count: int, place: int) -> Exception:
    what = "its output" if place == count else f"saved tensor {place + 1} of {count}"
    return region.refusal(f"{what} had other values when it was run again", HIDDEN_STATE)


class _Outputs:
    """The recipe for a call's dropped outputs."""

    def __init__(self, frame: Frame) -> None:
        self.owner = frame
        self.inputs = frame.inputs

    def run(self) -> None:
        # A lone module's own backward comes next, so one replay serves both. Along a chain, that
        # would bring every link's activations back at once.
        spec = self.owner.region.spec
        self.owner.replay(saved=spec.group is None and not self.inputs, outputs=True)


class _Replay(Packer):
    """Collects, by their order, the saved tensors of a second run.

    Given the `first` run's record, it stops early only if all is the same so far. Otherwise it runs to the
    end, and leaves a `record` of its own. Given `samples`, it compares each tensor as it is saved.
    """

    counts = in_replay = True

    def __init__(
        self,
        frame: Frame,
        wanted: dict[int, _Saved],
        stop_early: bool,
        first: FirstRunRecord | None,
        samples: SampleCheck | None,
    ) -> None:
        self.wanted, self._first, self._samples = wanted, first, samples
        self._mode, self._region, self._resident = frame.mode, frame.region, frame.resident
        self._weights_swap = frame.snapshot.weights_swap
        self._failure = frame.failure
        self.record: RunRecord | None = None
        self.suspect: int | None = None  # the first tensor that needs no gradient and has other values
        self.went_on = False  # forward caught what should have ended it, and took some other path
        self._last = max(wanted, default=-1) if stop_early else sys.maxsize
        self._count = self._stops = 0
        self._found: dict[int, Resident] = {}
        self._as_saved: dict[int, Tensor] = {}  # for the record, since forward may assign a tensor's `data`
        self._at_stop: RunRecord | None = None
        self._may_be_filling = -1  # an op that has saved what it may yet fill, as RReLU does its noise

    def call(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        with refusing_failures(self._region), self.hooks():
            try:
                output = forward(*args, **kwargs)
            except Exception as error:
                if not self._stops and type(error) is not self._failure:
                    raise
                self.went_on = self._stops > 1
                return None
            finally:
                for held in self._found.values():  # an op's own result would keep its graph alive
                    held.tensor = alias(held.tensor) if held.tensor.requires_grad else held.tensor
        self.went_on = self._stops > 0
        return output

    def pack(self, tensor: Tensor) -> Held:
        """All that can wait is left until forward ends, when it takes a third of the time."""
        place = self._count
        self._count += 1
        if place not in self.wanted:
            held = Resident(tensor, is_input=place in self._resident)
        else:
            if self._weights_swap and is_parameter(tensor):
                note_use(tensor)
            given = tensor
            tensor = alias(tensor) if is_plain_parameter(tensor) else tensor  # its owner will swap it
            if self._first is not None:
                self._as_saved[place] = alias(tensor)
            # Of an op's own result, autograd keeps the memory and not the tensor.
            keeps_memory = (self._first or self._samples) and is_result_of_latest_kernel(tensor)
            held = self._found[place] = Resident(tensor, is_input=not keeps_memory)
            if self._samples is not None and not self._matches(self._samples, place, tensor):
                if tensor.requires_grad:
                    raise self._samples.refusal(place)
                self.suspect, self._last = place if self.suspect is None else self.suspect, sys.maxsize
            if (
                place + 2 > self._last
                and not (tensor.requires_grad or held.version or is_parameter(given))
                and tensor.is_floating_point()
            ):
                self._may_be_filling = next_node_number()
        if place >= self._last and self._may_be_filling != next_node_number():
            if self._stops or self._is_same_so_far():
                self._stops += 1
                raise _Enough
            self._last = sys.maxsize
        return held

    def matches(self, samples: SampleCheck) -> bool:
        """Whether the tensors, as forward has left them, match the first run's as they were saved."""
        return all(self._matches(samples, place, held.tensor) for place, held in self._found.items())

    def _matches(self, samples: SampleCheck, place: int, tensor: Tensor) -> bool:
        saved = self.wanted[place]
        if (kind := (None if tensor.is_nested else tensor.shape, tensor.dtype)) != saved.kind:
            then, now = (f"{dtype}{list(shape or ())}" for shape, dtype in (saved.kind, kind))
            raise self._region.refusal(
                f"it saved {then} for backward, and {now} when run again", HIDDEN_STATE
            )
        return saved.sample is None or samples.matches(place, saved.sample, tensor)

    def skip(self, tensor: Tensor) -> None:
        self.pack(tensor)

    def finish(self, output: Any, recomputed_inputs: Iterable[Tensor]) -> None:
        if self._first is None or self._stops:
            return
        self.record = self._read(self._first)
        self.record.finish(self._count, output, recomputed_inputs)
        if self._at_stop is not None and changed_places(self._at_stop, self.record):
            self._mode.may_stop_early = False  # forward writes to a saved tensor after its last save

    def _is_same_so_far(self) -> bool:
        if self._first is None:
            return True
        self._at_stop = self._read(self._first)
        return not changed_places(self._first, self._at_stop)

    def _read(self, first: FirstRunRecord) -> RunRecord:
        return first.read_again(self._as_saved)

    def deliver(self) -> None:
        if len(self._found) < len(self.wanted):
            raise self._region.refusal("it saved fewer tensors for backward when run again", HIDDEN_STATE)
        for place, held in self._found.items():
            saved, tensor, version = self.wanted[place], held.tensor, held.version
            if saved.raggedness is not None and version_of(tensor) == version:
                tensor = saved.raggedness.over(tensor)  # autograd knows the first run's ragged dimension
                version = version_of(tensor)
            saved.version = version
            saved.fill(tensor)
        # A hook may have kept the second run's graph, and that refers to this object.
        self.wanted, self._found, self._as_saved = {}, {}, {}
