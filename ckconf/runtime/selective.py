"""`mode: selective`: record the ops of a call, and in backward run only those that a saved tensor needs.

Forward is never called again, so module state, hooks and Python's control flow cannot differ.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ckconf.runtime import dropping
from ckconf.runtime.fingerprint import Fingerprint, agree, fingerprint
from ckconf.runtime.guard import Guard
from ckconf.runtime.holding import Keeper, Packer, Resident, Watched
from ckconf.runtime.keeping import KeepFilter
from ckconf.runtime.region import Probation, Region
from ckconf.runtime.steps import Call, Step, TapeValue
from ckconf.runtime.tape import Tape, Track
from ckconf.runtime.tensors import alias, is_imaginary, is_parameter, is_strided, tensors_in, whole_storage
from ckconf.runtime.values import Held, Layout, Value


class _Saved(Layout):
    __slots__ = ("__weakref__", "_recording", "check", "track")

    def __init__(self, tensor: Tensor, track: Track, recording: "Recording") -> None:
        super().__init__(tensor)
        self.track = track
        self.check: tuple[weakref.ref[Value], Fingerprint | None] | None = None
        self._recording = recording

    def get(self) -> Tensor:
        value = self.track.value
        assert value is not None
        self._recording.note_backward()
        tensor = self.over(value.get())
        if (
            self.check is not None
            and self.check[0]() is value
            and not agree(self.check[1], fingerprint(tensor))
        ):
            raise self._recording.region.refusal(
                "a recomputed tensor had other values. Something writes to it without going through "
                "torch's ops, as an in-place Triton kernel does, or an op has state of its own",
                "Use `mode: full`",
            )
        return tensor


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

    def __init__(self, owner: Call, lender: Value, borrower: Value) -> None:
        self.owner = owner
        self.inputs = [lender]
        self._borrower = weakref.ref(borrower)

    def run(self) -> None:
        if (borrower := self._borrower()) is not None:
            borrower.fill(self.inputs[0].get())


class Recording(Packer):
    """One call of a selective region."""

    def __init__(self, region: Region, module: nn.Module, keeper: Keeper, inputs: list[Tensor]) -> None:
        self.region = region
        self.rehearsing = keeper.rehearsing
        self._keeper = keeper
        self._call = Call(region, module)
        self._keep = KeepFilter(region.spec.keep)
        self._tape = Tape(self._call, self._keep)
        self._saved: list[weakref.ref[_Saved]] = []
        self._stand_ins: list[tuple[TapeValue, TapeValue]] = []
        self._awaits_backward = not self.rehearsing
        self._probation: Probation | None = None
        if not self.rehearsing and not any(map(is_imaginary, inputs)):
            self._probation = region.probation(module.training)
        for place, tensor in enumerate(inputs):
            if is_strided(tensor) and not is_parameter(tensor):
                self._tape.tracks.setdefault(tensor.untyped_storage(), Track(name=f"input tensor {place}"))

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with ExitStack() as undo:
                self._keep.follow_submodules(module, undo)
                with self.hooks(), self._tape:
                    output = forward(*args, **kwargs)
            self._tape.paused = True
            self._finish(output)
        finally:
            # The model's tensors lead to the graph, and so back here.
            for value in [reference() for reference, _ in self._tape.leaves] + [
                v for v, _ in self._stand_ins
            ]:
                if value is not None:
                    value.origin = None
            self._tape.leaves, self._stand_ins = [], []
            self._tape.tracks.clear()
        return output

    def pack(self, tensor: Tensor) -> Held:
        paused, self._tape.paused = self._tape.paused, True
        try:
            return self._pack(tensor)
        finally:
            self._tape.paused = paused

    def note_backward(self) -> None:
        if self._awaits_backward:
            self._awaits_backward = False
            self.region.report_idle_keep_entries()
            if self._probation is not None:
                self._probation.passed += 1

    def _pack(self, tensor: Tensor) -> Held:
        track = self._tape.tracks.get(tensor.untyped_storage()) if is_strided(tensor) else None
        if track is None or not (track.is_result or track.name):
            # Whether an outside tensor is saved can depend on autocast's cache, so it is never counted.
            return Resident(tensor) if self._keeper.counts else self._keeper.pack(tensor)
        track.saved = True
        value = self._tape.value_of(tensor, track)
        saved = _Saved(tensor, track, self)
        self._saved.append(weakref.ref(saved))
        if not isinstance(value.recipe, Step):
            value.claimed = True
            return Watched(tensor, saved)
        self._consider_exchange(tensor, value)
        # An op's extra results may be scratch space that it never initialises.
        if self._probation is not None and (tensor.requires_grad or len(value.recipe.outputs) <= 1):
            saved.check = weakref.ref(value), fingerprint(tensor)
        return Watched(tensor, saved)

    def _consider_exchange(self, tensor: Tensor, value: TapeValue) -> None:
        """A rotated query, held in place of the projection it came from, is as large and saves work."""
        source = value.source and value.source()
        if source is None or source.claimed or value.tensor is not None:
            return
        if source.kept_bytes / 2 <= tensor.untyped_storage().nbytes() <= source.kept_bytes:
            source.claimed = True
            value.tensor, value.origin = alias(tensor), tensor
            self._stand_ins.append((value, source))

    def _finish(self, output: Any) -> None:
        region, tape = self.region, self._tape
        region.note_kept(self._keep.used())
        returned = dropping.own_outputs(output)
        offered = self._droppable(returned.values()) if dropping.offers_outputs(region) else []
        self._exchange([value for _, value in offered])
        leaves = [(reference, track.name, track.is_result, track.written) for reference, track in tape.leaves]
        tape.leaves = [(reference, Track()) for reference, _ in tape.leaves]
        tape.tracks.clear()
        exposed = {tensor.untyped_storage() for tensor in returned.values()}
        for reference, name, is_result, written in leaves:
            if (value := reference()) is not None:
                assert value.tensor is not None
                self._hold(value, name, is_result, written, exposed=value.tensor.untyped_storage() in exposed)
        if not self.rehearsing:
            for tensor, value in offered:
                dropping.offer(region, tensor, value, checking=self._probation is not None)
        if not self._saved:
            self.note_backward()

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
        roots = [
            saved.track.value for reference in self._saved if (saved := reference()) is not None
        ] + offered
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
            self._tape.leaves.append((weakref.ref(value), Track(is_result=True)))
        self._stand_ins = []

    def _hold(
        self, value: TapeValue, name: str | None, is_result: bool, written: bool, *, exposed: bool
    ) -> None:
        tensor = value.tensor if value.origin is None else value.origin
        assert tensor is not None
        is_activation = is_result or name is not None
        is_weight = is_parameter(tensor)
        is_state = not (is_activation or is_weight or tensor.requires_grad)
        way = name or f"a {'weight' if is_weight else 'tensor'} of shape {list(tensor.shape)} that it reads"
        if is_state and written:
            self.region.written.add(way)
        storage = whole_storage(tensor)
        guard = Guard(self.region, storage, way, is_state=is_state)
        guard.arm(probe=self._probation is not None and (name is not None or exposed))
        guard.settle(self._keeper.pack if is_activation else Resident)
        value.tensor = value.origin = None
        value.weight = storage if is_weight else None
        if guard.dropped is None:
            value.held = _Guarded(guard)
        else:
            value.recipe = _Borrowed(self._call, guard.dropped, value)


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
    inputs = list(tensors_in((args, kwargs)))
    return Recording(region, module, keeper, inputs).run(module, forward, args, kwargs)
