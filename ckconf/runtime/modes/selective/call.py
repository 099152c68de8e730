"""One call of a selective region: its ops are recorded, and backward runs those that a saved tensor needs.

Forward is never called again, so module state, hooks and Python's control flow cannot differ.
"""

import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ckconf._torch.modules import remove_forward_hooks
from ckconf._torch.ops import function_modes_may_change_ops, is_autocast_on
from ckconf._torch.tensors import base_of, version_of
from ckconf.graph.keep import KeepFilter
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.layout import Layout
from ckconf.runtime.modes.selective.follower import Follower
from ckconf.runtime.modes.selective.held import Borrowed, Guarded, Unguarded, path_to
from ckconf.runtime.modes.selective.recipes import OpRecipe, RecipeOwner, TapeValue
from ckconf.runtime.modes.selective.recorder import Recorder
from ckconf.runtime.modes.selective.route import Routes
from ckconf.runtime.modes.selective.sharded import (
    Gathering,
    fetch_on_entry,
    follow_sharded_parts,
    reads_weights,
)
from ckconf.runtime.modes.selective.tape import OpMode, Tape, Track
from ckconf.runtime.modes.selective.tape_check import TapeCheck, unseen_write
from ckconf.runtime.region import Region
from ckconf.runtime.replay.comparison import measured
from ckconf.runtime.replay.fingerprint import Fingerprint
from ckconf.runtime.replay.guard import Guard, WriteCheck
from ckconf.runtime.replay.probe import ForeseenCopy
from ckconf.runtime.replay.sample import Sample, quick_sample
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.replay.schedule import CallCheck, Schedule, argument_structure
from ckconf.runtime.saved import dropping
from ckconf.runtime.saved.holding import Overwritten, Packer, Resident
from ckconf.runtime.saved.values import Held, Value
from ckconf.runtime.tensors import (
    is_parameter,
    is_parameter_itself,
    is_shape_only,
    is_strided,
    tensors_in,
    version_witness,
    whole_storage,
)
from ckconf.runtime.undo import Undo

_NO_TRACK = Track()


class _Saved:
    """A tensor that autograd saved, as a place in whatever its storage ends up holding."""

    check: tuple[weakref.ref[Value], Fingerprint | None] | None = None
    sample: tuple[weakref.ref[Value], int, Sample] | None = None
    _witness: Tensor | None = None

    def __init__(self, tensor: Tensor, track: Track, recording: "TapeCall") -> None:
        self.layout = Layout.of(tensor)
        self.track = track
        self._recording = recording
        self._base = weakref.ref(base_of(tensor))
        self._version = version_of(tensor)

    def watch(self) -> None:
        """Raise in `get` if the tensor is changed in place after this call. Slow, so call it only on need."""
        if self._witness is None and (base := self._base()) is not None and version_of(base) == self._version:
            self._witness = version_witness(base)

    def get(self) -> Tensor:
        if self._witness is not None and version_of(self._witness) != self._version:
            raise Overwritten
        value = self.track.value
        assert value is not None
        self._recording.note_backward()
        if (values := self._recording.value_check) is None:
            tensor = self.layout.over(value.get())
            if self.sample is not None and self.sample[0]() is value:
                _, place, first = self.sample
                if not self._recording.samples.matches(place, first, tensor):
                    raise unseen_write(self._recording.region)
            return tensor
        return values.get(
            value, self.layout, self.check[1] if self.check and self.check[0]() is value else None
        )


def _watch(reference: weakref.ref[_Saved]) -> None:
    if (saved := reference()) is not None:
        saved.watch()


class TapeCall(Packer):
    """One call of a selective region."""

    records = True
    value_check: TapeCheck | None = None
    _check: CallCheck | None = None
    _routes: Routes | None = None

    def __init__(self, mode: "Selective", call: Call) -> None:
        region, (module, _, args, kwargs, keeper, residency) = mode.region, call
        inputs = list(tensors_in((args, kwargs)))
        self.region = region
        self.in_replay = keeper.in_replay
        self._keeper = keeper
        self._call = RecipeOwner(region, module, residency)
        self._tape = tape = Tape(self._call, module)
        self._running: list[str] = []  # of the submodules that `keep` names
        # Then every run must hold the same, whichever saved tensors die before it ends.
        self._is_counted = keeper.counts or keeper.records
        self._counted: list[Held] = []
        self._foreseen: list[ForeseenCopy] = []
        self._lenders: list[Value] = []  # the dropped outputs of other regions that recipes read
        self._saves = 0  # of tensors that are dropped or placed
        self.samples = SampleCheck(region, lambda _: unseen_write(region))
        self._awaits_backward = not self.in_replay
        if not self.in_replay and not any(map(is_shape_only, inputs)):
            situation = module.training, is_autocast_on(), argument_structure(args, kwargs)
            self._check = check = region.begin_call(situation)
            # An outer region must be handed the same tensors in every run, and may follow functions itself.
            if not (self._is_counted or function_modes_may_change_ops()):
                self._routes = mode.routes.get(check.schedule) or mode.routes.setdefault(
                    check.schedule, Routes()
                )
        strided = list(filter(is_strided, inputs))
        for place, tensor in enumerate(strided):
            if not is_parameter(tensor):
                track = tape.track_of(tensor)
                track.name = track.name or f"input tensor {place}"
        route = None if self._routes is None else self._routes.current
        self._has_route = route is not None
        input_bytes = strided[0].untyped_storage().nbytes() if strided else 0
        self._follower = Follower(tape, route, partial(_recorder, region, tape, self._running, input_bytes))

    def run(self, call: Call) -> Any:
        tape, follower = self._tape, self._follower
        functions = nullcontext() if self._routes is None else follower
        ops = nullcontext() if follower.recorder is None else OpMode(tape, follower.recorder)
        try:
            with Undo() as undo:
                self._follow_submodules(call.module, undo)
                follow_sharded_parts(call.module, tape, undo)
                with self.hooks(), ops, functions:
                    output = call.run()
            tape.paused = True
            self._finish(output)
        finally:
            # The model's tensors lead to the graph, and so back here.
            tape.paused = True
            for reference, _ in tape.leaves:
                if (value := reference()) is not None:
                    value.origin = None
            tape.leaves, self._counted, follower.recorder, follower.lingering = [], [], None, []
            self._lenders = []
            tape.tracks.clear()
            tape.uses.clear()
        return output

    def pack(self, tensor: Tensor) -> Held:
        tape, keeper = self._tape, self._keeper
        paused, tape.paused = tape.paused, True
        try:
            event, is_idle = self._follower.expect(tensor.dtype), keeper.is_idle
            if event is not None and is_idle and not event.is_dropped:
                return Resident(tensor, is_input=not (event.is_result or version_of(tensor)))
            track = None
            # Backward reads a parameter as it then is, even if its `data` is a result just now.
            if is_strided(tensor) and not is_parameter_itself(tensor):
                if event is not None and event.is_result:
                    tape.note_result(tensor)
                track = tape.tracks.find(tensor)
            if track is not None and not (track.is_result or track.name):
                track = None
            value = None if track is None else track.value
            if track is not None and value is not None and value.recipe is not None:
                value = tape.value_of(tensor, track)
            if (recorder := self._follower.recorder) is not None:
                recorder.note_saved(tensor, track)
            if track is None:
                # Whether an outside tensor is saved can depend on autocast's cache, so it is never counted.
                return Resident(tensor) if is_idle or keeper.counts else keeper.pack(tensor)
            track.saved = True
            if is_idle and (value is None or value.recipe is None):
                return Resident(tensor, is_input=not (track.is_result or version_of(tensor)))
            return self._save(tensor, track)
        finally:
            tape.paused = paused

    def skip(self, tensor: Tensor) -> None:
        if self._is_counted:  # the outer region's replay will hand it over, so this run must too
            self.pack(tensor)

    def note_backward(self) -> None:
        if self._awaits_backward:
            self.region.report_idle_keep_entries()
            self._awaits_backward = False
            if self._check is not None:
                self._check.note_backward(is_conclusive=self.value_check is None)

    def _follow_submodules(self, module: nn.Module, undo: Undo) -> None:
        for name in {name for entry in self.region.spec.keep for name in entry.inside or () if name}:
            submodule = module.get_submodule(name)
            enter, leave = partial(self._enter, name), partial(self._leave, name)
            undo.callback(remove_forward_hooks, submodule, enter, leave)
            submodule.register_forward_pre_hook(enter)
            submodule.register_forward_hook(leave, always_call=True)

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)
        if self._follower.expect(name) is None and self._follower.recorder is not None:
            self._follower.recorder.note_submodule(name)

    def _leave(self, name: str, *_: Any) -> None:
        if name in self._running:  # an earlier hook may have raised
            self._running.remove(name)

    def _save(self, tensor: Tensor, track: Track) -> Held:
        value = self._tape.value_of(tensor, track)
        saved, check = _Saved(tensor, track, self), self._check
        self._saves += 1
        if self._is_counted:
            self._counted.append(saved)
        self._tape.uses.append(weakref.ref(track))
        if check is not None and check.is_on:
            saved.watch()
        else:
            track.watchers += (partial(_watch, weakref.ref(saved)),)
        # An op's extra results may be scratch space that it never initialises.
        recipe = value.recipe
        if check is None or not (
            type(recipe) is OpRecipe and (tensor.requires_grad or recipe.made_first(value))
        ):
            return saved
        if not check.is_on:
            saved.sample = (
                weakref.ref(value),
                len(self._tape.uses),
                quick_sample(tensor, tensor.untyped_storage()),
            )
        else:
            self.value_check = self.value_check or TapeCheck(self._call, check)
            saved.check = weakref.ref(value), measured(tensor)
        return saved

    def _finish(self, output: Any) -> None:
        region, tape, check = self.region, self._tape, self._check
        self._follower.expect(None)
        if check is not None:
            check.end_first_run(self._saves)
        offers, checking = dropping.offers_outputs(region), check is not None and check.is_on
        returned = dropping.own_outputs(output) if offers or check is not None else {}
        offered = self._droppable(returned.values()) if offers else []
        if (recorder := self._follower.recorder) is not None:
            region.note_kept(recorder.keep.used())
            recorder.finish(tensor for tensor, _ in offered)
        # With the tracks goes every value that no saved tensor needs.
        leaves = [
            (reference, track.name, track.is_result, track.written, track.expected_version)
            for reference, track in tape.leaves
        ]
        tape.leaves = [(reference, _NO_TRACK) for reference, _ in tape.leaves]
        tape.tracks.clear()
        self._follower.lingering.clear()
        if not self._keeper.is_idle:
            # Backward wants them in the reverse of this order, which is the same on the route and off it.
            places = tape.last_uses()
            leaves.sort(key=lambda leaf: places.get(leaf[0], -1) if leaf[0]() is not None else -1)
        exposed = {tensor.untyped_storage() for tensor in returned.values()}
        is_changed_unseen = False
        for reference, name, is_result, written, version in leaves:
            if (value := reference()) is not None and value.tensor is not None:
                is_changed_unseen |= value.read and version not in (None, version_of(value.tensor))
                self._hold(value, name, is_result, written, exposed)
        self._update_route(is_changed_unseen)
        if not self.in_replay:
            fetch_on_entry(self._lenders, output)
            self._offer(offered, checking)
        if not self._saves:
            if checking and any(entry.label for entry in region.spec.keep):
                self._report_in_backward(output)
            if check is not None:
                check.note_backward()

    def _offer(self, offered: list[tuple[Tensor, TapeValue]], checking: bool) -> None:
        gathering = Gathering(self._call, self._lenders) if self._call.gathers else None
        for tensor, value in offered:
            made = value if gathering is None else gathering.stand_in(value)
            dropping.offer(self.region, tensor, made, checking=checking)

    def _update_route(self, is_changed_unseen: bool) -> None:
        routes, recorder = self._routes, self._follower.recorder
        if routes is not None and recorder is not None and not self._has_route:
            routes.learn(None if is_changed_unseen else recorder.route())
        elif routes is not None and (recorder is not None or is_changed_unseen):
            routes.note_left()
            if is_changed_unseen:
                raise self.region.refusal(
                    "a function, such as one in TorchScript, has begun to change a tensor in place that "
                    "earlier calls left alone",
                    "Use `mode: full`",
                )

    def _report_in_backward(self, output: Any) -> None:
        """Nothing of this call will be unpacked, and the rule's other regions may have yet to run."""
        region = self.region
        node = next(filter(None, (tensor.grad_fn for tensor in tensors_in(output))), None)
        if node is not None:
            node.register_prehook(lambda _: region.report_idle_keep_entries())

    def _droppable(self, outputs: Iterable[Tensor]) -> list[tuple[Tensor, TapeValue]]:
        found = []
        for tensor in outputs:
            track = self._tape.track_of(tensor)
            if track.value is None or track.value.recipe is None or track.blank:
                continue
            if not (self._call.copies_vectors and reads_weights(track.value)):
                track.value.tensor = track.value.origin = None
                found.append((tensor, track.value))
        return found

    def _hold(
        self, value: TapeValue, name: str | None, is_result: bool, written: bool, exposed: set[Any]
    ) -> None:
        region, detached = self.region, value.tensor
        assert detached is not None
        tensor = detached if value.origin is None else value.origin
        value.tensor = value.origin = None
        is_activation = is_result or name is not None
        is_weight = not is_activation and is_parameter(tensor)
        is_state = not (is_activation or is_weight or tensor.requires_grad)
        is_warm_up = self._check is not None and self._check.is_warm_up
        is_reachable = name is not None or detached.untyped_storage() in exposed
        if is_reachable and self._check is None and not self.in_replay:
            self._foreseen.append(ForeseenCopy(whole_storage(detached)))
        is_exposed = is_reachable and self._check is not None
        is_probed = is_warm_up and is_exposed
        is_placed = is_activation and not self._keeper.is_idle
        # What one call writes to, such as a cache or a running mean, the next one will.
        will_change = written and (is_state or (name is not None and not tensor.requires_grad))
        if not (
            is_state
            or will_change
            or is_probed
            or is_placed
            or (region.habits.written and (name or path_to(tensor)) in region.habits.written)
        ):
            value.held = Unguarded(region, detached, name, is_exposed=is_exposed)
            return
        path = name or path_to(tensor)
        if will_change:
            region.habits.written.add(path)
        guard = Guard(region, whole_storage(detached), path, is_state)
        guard.prepare(WriteCheck.COPY if is_probed else WriteCheck.VERSION, can_watch=False)
        if is_exposed:
            guard.share_lazily()
        guard.finish(self._keeper.pack if is_activation else Resident, has_run=False)
        if guard.dropped is None:
            value.held = Guarded(guard)
        else:
            on_fill = None if self.value_check is None else self.value_check.expect_input(detached)
            value.recipe = Borrowed(self._call, guard.dropped, value, on_fill)
            self._lenders.append(guard.dropped)


def _recorder(region: Region, tape: Tape, running: list[str], input_bytes: int) -> Recorder:
    return Recorder(tape, KeepFilter(region.spec.keep, is_compiled=region.spec.compile), running, input_bytes)


class Selective(Mode):
    follows_functions = True

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.routes: weakref.WeakKeyDictionary[Schedule, Routes] = weakref.WeakKeyDictionary()

    def run(self, call: Call) -> Any:
        call.keeper.leave_state_of(call.module)
        return TapeCall(self, call).run(call)
