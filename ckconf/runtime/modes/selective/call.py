"""`mode: selective`: record the ops of a call, and in backward run only those that a saved tensor needs.

Forward is never called again, so module state, hooks and Python's control flow cannot differ.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ckconf._torch.tensors import base_of, version_of
from ckconf.runtime.checks.comparison import measured
from ckconf.runtime.checks.fingerprint import Fingerprint
from ckconf.runtime.checks.schedule import CallCheck, argument_structure
from ckconf.runtime.layout import Layout
from ckconf.runtime.modes.selective.keeping import KeepFilter
from ckconf.runtime.modes.selective.steps import Call, Step, TapeValue
from ckconf.runtime.modes.selective.tape import Tape, Track
from ckconf.runtime.modes.selective.tape_check import TapeCheck
from ckconf.runtime.region import Region
from ckconf.runtime.saved import dropping
from ckconf.runtime.saved.holding import Keeper, Overwritten, Packer, Resident
from ckconf.runtime.saved.values import Held, Value
from ckconf.runtime.state.guard import Guard, WriteCheck, freed, overwritten
from ckconf.runtime.tensors import (
    alias,
    is_parameter,
    is_shape_only,
    is_strided,
    tensors_in,
    version_witness,
    was_freed,
    whole_storage,
)
from ckconf.runtime.undo import Undo

_NO_TRACK = Track()


class _Saved:
    """A tensor that autograd saved, as a place in whatever its storage ends up holding."""

    check: tuple[weakref.ref[Value], Fingerprint | None] | None = None
    _witness: Tensor | None = None

    def __init__(self, tensor: Tensor, track: Track, recording: "Recording") -> None:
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
            return self.layout.over(value.get())
        return values.get(
            value, self.layout, self.check[1] if self.check and self.check[0]() is value else None
        )


def _watch(reference: weakref.ref[_Saved]) -> None:
    if (saved := reference()) is not None:
        saved.watch()


class _Unguarded:
    """A held storage that nothing has been known to write to."""

    __slots__ = ("_name", "_region", "_tensor", "_version")

    def __init__(self, region: Region, tensor: Tensor, name: str | None) -> None:
        self._region = region
        self._tensor = tensor
        self._name = name
        self._version = version_of(tensor)

    def get(self) -> Tensor:
        tensor = self._tensor
        if version_of(tensor) != self._version:
            error = overwritten(self._region, self._name or _path_to(tensor))
            if not is_shape_only(tensor):
                raise error
        if was_freed(tensor):
            raise freed(self._region, self._name or _path_to(tensor))
        return tensor


def _path_to(tensor: Tensor) -> str:
    return f"a tensor of shape {list(tensor.shape)} that it reads"


class _Guarded:
    __slots__ = ("_guard",)

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def get(self) -> Tensor:
        storage = self._guard.contents()
        # Layouts count from the start of the storage.
        return storage.clone() if storage.storage_offset() else storage


class _Borrowed:
    """The recipe for an input that another region has dropped and will make again."""

    def __init__(
        self, owner: Call, lender: Value, borrower: Value, on_fill: Callable[[Tensor], None] | None
    ) -> None:
        self._on_fill = on_fill
        self.owner = owner
        self.inputs = [lender]
        self._borrower = weakref.ref(borrower)

    def run(self) -> None:
        if (borrower := self._borrower()) is not None:
            tensor = self.inputs[0].get()
            if self._on_fill is not None:
                self._on_fill(tensor)
            borrower.fill(tensor)


class Recording(Packer):
    """One call of a selective region."""

    records = True

    def __init__(self, region: Region, module: nn.Module, keeper: Keeper, args: Any, kwargs: Any) -> None:
        inputs = list(tensors_in((args, kwargs)))
        self.region = region
        self.in_replay = keeper.in_replay
        self._keeper = keeper
        self._call = Call(region, module)
        self._keep = KeepFilter(region.spec.keep)
        strided = [tensor for tensor in inputs if is_strided(tensor)]
        self._tape = Tape(self._call, self._keep, strided[0].nbytes if strided else 0)
        self._saved: list[weakref.ref[_Saved]] = []
        self._resident: list[weakref.ref[TapeValue]] = []  # saved, and held in the ordinary way
        self._skipped: list[Held] = []
        self._stand_ins: list[tuple[TapeValue, TapeValue]] = []
        self._awaits_backward = not self.in_replay
        self._check: CallCheck | None = None
        self.value_check: TapeCheck | None = None
        if not self.in_replay and not any(map(is_shape_only, inputs)):
            self._check = region.begin_call(module, (module.training, argument_structure(args, kwargs)))
        for place, tensor in enumerate(strided):
            if not is_parameter(tensor):
                track = self._tape.track_of(tensor)
                track.name = track.name or f"input tensor {place}"

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with Undo() as undo:
                self._keep.follow_submodules(module, undo)
                with self.hooks(), self._tape:
                    output = forward(*args, **kwargs)
            self._tape.paused = True
            self._finish(output)
        finally:
            # The model's tensors lead to the graph, and so back here.
            for reference, _ in self._tape.leaves:
                if (value := reference()) is not None:
                    value.origin = None
            for value, _ in self._stand_ins:
                value.origin = None
            self._tape.leaves, self._stand_ins, self._skipped = [], [], []
            self._tape.tracks.clear()
        return output

    def pack(self, tensor: Tensor) -> Held:
        tape, is_idle = self._tape, self._keeper.is_idle
        if is_idle and type(base_of(tensor)) is nn.Parameter:
            return Resident(tensor, is_input=True)
        track = tape.tracks.find(tensor) if is_strided(tensor) else None
        paused, tape.paused = tape.paused, True
        try:
            if track is None or not (track.is_result or track.name):
                # Whether an outside tensor is saved can depend on autocast's cache, so it is never counted.
                return Resident(tensor) if is_idle or self._keeper.counts else self._keeper.pack(tensor)
            track.saved = True
            value = track.value
            if not is_idle or (value is not None and value.recipe is not None):
                return self._save(tensor, track)
            if value is not None:
                value.claimed = True
                self._resident.append(weakref.ref(value))
            return Resident(tensor)
        finally:
            tape.paused = paused

    def skip(self, tensor: Tensor) -> None:
        if self._keeper.counts:  # the outer region's replay will hand it over, so this run must too
            self._skipped.append(self.pack(tensor))

    def note_backward(self) -> None:
        if self._awaits_backward:
            self.region.report_idle_keep_entries()
            self._awaits_backward = False
            if self._check is not None:
                self._check.note_backward(is_conclusive=self.value_check is None)

    def _checked_values(self) -> TapeCheck | None:
        if self.value_check is None and self._check is not None and self._check.is_on:
            self.value_check = TapeCheck(self._call, self._check)
        return self.value_check

    def _save(self, tensor: Tensor, track: Track) -> Held:
        value = self._tape.value_of(tensor, track)
        saved = _Saved(tensor, track, self)
        reference = weakref.ref(saved)
        self._saved.append(reference)
        if (check := self._check) is not None:
            check.follow(tensor.ndim)
        if check is None or not check.is_on:
            track.watchers += (partial(_watch, reference),)
        else:
            saved.watch()
        if not isinstance(value.recipe, Step):
            value.claimed = True
            return saved
        self._consider_exchange(tensor, value)
        # An op's extra results may be scratch space that it never initialises.
        if check is not None and check.is_on and (tensor.requires_grad or value.recipe.made_first(value)):
            self._checked_values()
            saved.check = weakref.ref(value), measured(tensor)
        return saved

    def _consider_exchange(self, tensor: Tensor, value: TapeValue) -> None:
        """A rotated query, held in place of the projection it came from, is as large and saves work."""
        source = None if value.source is None else value.source()
        if source is None or source.claimed or value.tensor is not None:
            return
        if source.kept_bytes / 2 <= tensor.untyped_storage().nbytes() <= source.kept_bytes:
            source.claimed = True
            value.tensor, value.origin = alias(tensor), tensor
            self._stand_ins.append((value, source))

    def _finish(self, output: Any) -> None:
        region, tape = self.region, self._tape
        region.note_kept(self._keep.used())
        if (check := self._check) is not None:
            check.end_first_run()
        offers, checking = dropping.offers_outputs(region), check is not None and check.is_on
        returned = dropping.own_outputs(output) if offers or checking else {}
        offered = self._droppable(returned.values()) if offers else []
        if self._stand_ins:
            self._exchange([value for _, value in offered])
        # With the tracks goes every value that no saved tensor needs.
        leaves = [(reference, track.name, track.is_result, track.written) for reference, track in tape.leaves]
        tape.leaves = [(reference, _NO_TRACK) for reference, _ in tape.leaves]
        tape.tracks.clear()
        exposed = {tensor.untyped_storage() for tensor in returned.values()}
        for reference, name, is_result, written in leaves:
            if (value := reference()) is not None:
                self._hold(value, name, is_result, written, exposed)
        if not self.in_replay:
            for tensor, value in offered:
                dropping.offer(region, tensor, value, checking=checking)
        if not self._saved:
            if checking and any(entry.label for entry in region.spec.keep):
                self._report_in_backward(output)
            if check is not None:
                check.note_backward()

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
            if track.value is not None and track.value.recipe is not None and not track.blank:
                track.value.tensor = track.value.origin = None
                found.append((tensor, track.value))
        return found

    def _exchange(self, offered: list[TapeValue]) -> None:
        """Keep each stand-in whose source nothing else needs, and let the others be recomputed."""
        roots = [saved.track.value for reference in self._saved if (saved := reference()) is not None]
        roots += [*offered, *(reference() for reference in self._resident)]
        stand_ins = [(value, source) for value, source in self._stand_ins if value.tensor is not None]
        while stand_ins:
            needed = _needed_for(roots)
            useless = [value for value, source in stand_ins if source in needed or value not in needed]
            if not useless:
                break
            for value in useless:
                value.tensor = value.origin = None
            stand_ins = [(value, source) for value, source in stand_ins if value.tensor is not None]
        for value, _ in stand_ins:
            value.recipe = None
            self._tape.leaves.append((weakref.ref(value), Track(True)))
        self._stand_ins = []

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
        if is_weight:
            value.weight = detached
        is_warm_up = self._check is not None and self._check.is_warm_up
        is_probed = is_warm_up and (name is not None or detached.untyped_storage() in exposed)
        is_placed = is_activation and not self._keeper.is_idle
        # What one call writes to, such as a cache or a running mean, the next one will.
        will_change = written and (is_state or (name is not None and not tensor.requires_grad))
        if not (
            is_state
            or will_change
            or is_probed
            or is_placed
            or (region.written and (name or _path_to(tensor)) in region.written)
        ):
            value.held = _Unguarded(region, detached, name)
            return
        path = name or _path_to(tensor)
        if will_change:
            region.written.add(path)
        guard = Guard(region, whole_storage(detached), path, is_state)
        guard.prepare(WriteCheck.COPY if is_probed else WriteCheck.VERSION, can_watch=False)
        guard.finish(self._keeper.pack if is_activation else Resident, has_run=False)
        if guard.dropped is None:
            value.held = _Guarded(guard)
        else:
            on_fill = None if self.value_check is None else self.value_check.expect_input(detached)
            value.recipe = _Borrowed(self._call, guard.dropped, value, on_fill)


def _needed_for(roots: Iterable[Value | None]) -> set[Value]:
    needed: set[Value] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value is not None and value not in needed:
            needed.add(value)
            if value.tensor is None and value.recipe is not None:
                pending += value.recipe.inputs
    return needed


def call_selective(
    region: Region, module: nn.Module, forward: Callable[..., Any], keeper: Keeper, args: Any, kwargs: Any
) -> Any:
    return Recording(region, module, keeper, args, kwargs).run(module, forward, args, kwargs)
