"""Compares what a call saved and returned with what its replays save and return."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ckconf._torch.autograd import is_result_of_latest_kernel, next_node_number
from ckconf._torch.streams import StreamKey, stream_key, wait_to_read
from ckconf._torch.tensors import tensors_sharing
from ckconf.runtime.replay import noise
from ckconf.runtime.replay.fingerprint import Fingerprint, differing, fingerprint
from ckconf.runtime.tensors import alias, is_strided, tensors_in

# Tensors without data are not checked. These are told of each that `FirstRunRecord` would have held, and get
# None where it would have finished.
unchecked_save_listeners: list[Callable[[int, Tensor | None], None]] = []


def note_unchecked_save(call: object, tensor: Tensor | None) -> None:
    for listener in unchecked_save_listeners:
        listener(id(call), tensor)


def measured(tensor: Tensor) -> Fingerprint | None:
    """A fingerprint that can show noise, where there can be any."""
    return fingerprint(tensor, magnitudes=not tensor.is_cpu)


class RunRecord:
    """The fingerprints of one run. Saved tensors are known by their place in the order of saving."""

    def __init__(self) -> None:
        self.saved: dict[int, Fingerprint | None] = {}
        self.count = 0
        self.outputs: list[Fingerprint | None] = []
        self.inputs: list[Fingerprint | None] = []  # those that another region recomputes

    def finish(self, count: int, output: Any, recomputed_inputs: Iterable[Tensor]) -> None:
        self.count = count
        self.outputs = [measured(tensor) for tensor in tensors_in(output)]
        self.inputs = [measured(tensor) for tensor in recomputed_inputs]


class FirstRunRecord(RunRecord):
    """Reads each saved tensor when forward is done with it, as that is what backward would find."""

    def __init__(self) -> None:
        super().__init__()
        self.needs_grad: set[int] = set()
        self._in_use: dict[Any, dict[int, Tensor]] = {}  # by storage
        self._streams: dict[int, StreamKey | None] = {}  # on which each was saved
        self._node_of: dict[int, int] = {}
        self._saved_their_result: set[int] = set()

    def add(self, place: int, tensor: Tensor) -> None:
        for storage, tensors in list(self._in_use.items()):
            if storage is None or tensors_sharing(storage) <= len(tensors):
                self._read(storage)
        storage = tensor.untyped_storage() if is_strided(tensor) else None
        self._in_use.setdefault(storage, {})[place] = alias(tensor)
        self._streams[place] = stream_key(tensor)
        if not tensor.requires_grad:
            self._node_of[place] = next_node_number()
            return
        self.needs_grad.add(place)
        if is_result_of_latest_kernel(tensor):
            self._saved_their_result.add(next_node_number())

    def finish(self, count: int, output: Any, recomputed_inputs: Iterable[Tensor]) -> None:
        for storage in list(self._in_use):
            self._read(storage)
        # Attention and recurrent kernels save space that they never initialise. Their result is compared.
        for place, node in self._node_of.items():
            if node in self._saved_their_result:
                del self.saved[place]
        super().finish(count, output, recomputed_inputs)

    def read_again(self, saved: Mapping[int, Tensor]) -> RunRecord:
        """A record of a replay's tensors, at the places that this one has."""
        record = RunRecord()
        record.saved = _measure_each(
            {place: tensor for place, tensor in saved.items() if place in self.saved}
        )
        return record

    def _read(self, storage: Any) -> None:
        for place, tensor in (tensors := self._in_use.pop(storage)).items():
            if (stream := self._streams.pop(place)) is not None:
                wait_to_read(tensor, stream)
        self.saved.update(_measure_each(tensors))


def _measure_each(tensors: Mapping[int, Tensor]) -> dict[int, Fingerprint | None]:
    """A tensor that several ops have saved is read once."""
    if len(tensors) == 1:
        return {place: measured(tensor) for place, tensor in tensors.items()}
    known: dict[Any, Fingerprint | None] = {}
    found = {}
    for place, t in tensors.items():
        key = (
            (t.untyped_storage(), t.storage_offset(), t.shape, t.stride(), t.dtype)
            if is_strided(t)
            else place
        )
        found[place] = known[key] if key in known else known.setdefault(key, measured(t))
    return found


def changed_places(one: RunRecord, other: RunRecord) -> list[int]:
    """Of the saved tensors that `other` has, those that differ in `one`."""
    places = list(other.saved)
    return [places[at] for at in differing([(one.saved[place], other.saved[place]) for place in places])]


class Changed(Exception):
    """The replay is not the first run. The message says how."""


class Comparison:
    """Takes whole replays of one call until they show that it can be replayed, or that it cannot.

    If the first replay `is_only`, none can measure noise, and any difference that may be noise is accepted.
    """

    def __init__(
        self, first: FirstRunRecord, module: nn.Module, *, outputs_matter: bool, is_only: bool
    ) -> None:
        self._first, self._module, self._is_only = first, module, is_only
        self._outputs_matter = outputs_matter
        self._replays: list[RunRecord] = []
        self.found_noise = False

    def accepts(self, replay: RunRecord) -> bool:
        """False asks for one more replay. Raises `Changed`."""
        first = self._first
        if first.count != replay.count:
            raise Changed(f"it saved {first.count} tensors for backward, and {replay.count} when run again")
        places = list(replay.saved)
        pairs = [(first.saved[place], replay.saved[place]) for place in places]
        changed = differing([*pairs, *zip(first.outputs, replay.outputs, strict=False)])
        changed_saved = [places[at] for at in changed if at < len(places)]
        has_same_outputs = len(changed_saved) == len(changed) and len(first.outputs) == len(replay.outputs)
        # A tensor that needs no gradient and changes no output is a kernel's scratch space.
        if first.needs_grad.isdisjoint(changed_saved) and (
            has_same_outputs or not (changed_saved or self._outputs_matter)
        ):
            return True
        self._replays.append(replay)
        cause = self._beyond_noise(changed_saved)
        if cause is None:
            self.found_noise = True
            return True
        is_cpu = all(each.is_cpu for each in (*first.saved.values(), *first.outputs) if each)
        if is_cpu or self._is_only or len(self._replays) == noise.MOST_REPLAYS:
            raise Changed(cause)
        return False

    def _beyond_noise(self, changed_saved: list[int]) -> str | None:
        first, latest, runs = self._first, self._replays[-1], [self._first, *self._replays]
        rounding = noise.rounding_of([*first.saved.values(), *first.outputs])
        places = [place for place in latest.saved if place in first.needs_grad]
        outputs = list(zip(*(run.outputs for run in runs), strict=False))
        inherited = noise.inherited_noise(list(zip(first.inputs, latest.inputs, strict=False)), rounding)
        unmeasured = noise.loudest_noise(rounding, is_known=False) if self._is_only else 0.0
        at = noise.first_change(
            [*([run.saved.get(place) for run in runs] for place in places), *outputs],
            rounding,
            max(inherited, unmeasured, noise.between_algorithms(self._module, rounding)),
        )
        if at is not None and at < len(places):
            return self._saved_cause(places[at])
        if at is None and len(first.outputs) == len(latest.outputs):
            return None
        # The outputs have changed, so a changed tensor that needs no gradient is no scratch space.
        suspects = [place for place in changed_saved if place not in first.needs_grad]
        if suspects:
            return self._saved_cause(suspects[0])
        return "its output had other values when it was run again" if self._outputs_matter else None

    def _saved_cause(self, place: int) -> str:
        return f"saved tensor {place + 1} of {self._first.count} had other values when it was run again"
