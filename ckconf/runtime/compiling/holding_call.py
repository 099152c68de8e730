"""Guards the inputs and weights that a graph saves, which backward reads though an uncompiled one might not.

They have the guards and the schedule of checks of an uncompiled call. That call compares what it recomputes
with its first run. A graph does not show what it recomputes, so here what it reads is compared instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ckconf._torch.graphs import CompiledGraph
from ckconf.runtime.call import Call
from ckconf.runtime.compiling.graph_call import GraphCall
from ckconf.runtime.modes.selective.held import path_to
from ckconf.runtime.region import Region
from ckconf.runtime.replay.fingerprint import differing, fingerprint
from ckconf.runtime.replay.guard import Guard, WriteCheck, overwritten
from ckconf.runtime.replay.probe import SMALL_BYTES
from ckconf.runtime.replay.sample import quick_sample
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.replay.schedule import CallCheck, argument_structure
from ckconf.runtime.saved.holding import Overwritten, Packer, Resident
from ckconf.runtime.saved.values import Held
from ckconf.runtime.tensors import duplicate, is_parameter, storage_of


class HoldingCall(GraphCall, Packer):
    def __init__(self, region: Region, call: Call, inputs: list[Tensor]) -> None:
        super().__init__(region, region.spec.mode)
        self._keeper = call.keeper
        self._situation = "compiled", call.module.training, argument_structure(call.args, call.kwargs)
        self._names = {storage_of(each): f"input tensor {place}" for place, each in enumerate(inputs)}
        self._given: set[Any] = set()
        self._check: CallCheck | None = None
        self._awaits_backward = False

    def run(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Any:
        self._given = {storage_of(each) for each in inputs if isinstance(each, Tensor)}
        if not self._keeper.in_replay:
            self._check = self.region.begin_call(self._situation)
            self._check.end_first_run(0)
        try:
            with self.hooks():
                return super().run(graph, inputs)
        finally:
            self._given, self._names = set(), {}  # autograd keeps the hook
            if self._check is not None and not self._awaits_backward:
                self._check.note_backward()

    def pack(self, tensor: Tensor) -> Held:
        storage, region = storage_of(tensor), self.region
        if storage is None or storage not in self._given:
            return self._keeper.pack(tensor)
        name = self._names.get(storage)
        path = name or path_to(tensor)
        if is_parameter(tensor):
            read = partial(_weight, region, Resident(tensor))
            return self._compared(tensor, read, partial(_changed_weight, region, path))
        is_state = name is None and not tensor.requires_grad
        is_small = tensor.nbytes <= SMALL_BYTES and not tensor.requires_grad
        if is_small or (is_state and not storage.resizable()):  # NumPy's memory changes with no sign
            return Resident(duplicate(tensor))
        guard = Guard(region, tensor, path, is_state)
        is_warm_up = self._check is not None and self._check.is_warm_up
        guard.prepare(WriteCheck.COPY if is_warm_up else WriteCheck.VERSION, can_watch=False)
        guard.share_probe()
        guard.finish(Resident if is_state else self._keeper.pack, has_run=False)
        # What another region makes again may have its noise, and that region compares it.
        is_made_again = not is_state and (guard.dropped is not None or self._keeper.counts)
        return self._compared(
            None if is_made_again else tensor, guard.contents, partial(overwritten, region, path)
        )

    def _compared(
        self, tensor: Tensor | None, read: Callable[[], Tensor], refusal: Callable[[], Exception]
    ) -> Held:
        self._awaits_backward = True
        return _Compared(self.region, self._check, tensor, read, refusal)


class _Compared:
    """What `read` gives, if it has the values that `tensor` has now: all in a checked call, else a sample."""

    def __init__(
        self,
        region: Region,
        check: CallCheck | None,
        tensor: Tensor | None,
        read: Callable[[], Tensor],
        refusal: Callable[[], Exception],
    ) -> None:
        self._check, self._read = check, read
        self._samples = SampleCheck(region, lambda _: refusal())
        self._fingerprint = self._sample = None
        if check is not None and tensor is not None:
            if check.is_on:
                self._fingerprint = fingerprint(tensor)
            else:
                self._sample = quick_sample(tensor, storage_of(tensor))

    def get(self) -> Tensor:
        tensor, before = self._read(), self._fingerprint
        differs = before is not None and differing([(before, fingerprint(tensor))])
        if differs or not self._samples.matches(0, self._sample, tensor):
            raise self._samples.refusal(0)
        if self._check is not None:
            self._check.note_backward()
        return tensor


def _weight(region: Region, held: Resident) -> Tensor:
    try:
        return held.get()
    except Overwritten:
        raise overwritten(region, path_to(held.tensor)) from None


def _changed_weight(region: Region, path: str) -> Exception:
    """No copy would help later calls, as autograd itself would read some weights as they are by then."""
    return region.refusal(
        f"a weight, {path}, was changed before backward, as through `.data` or by a fused optimizer",
        "Change it after backward, take `compile` off the rule",
    )
