"""One call of a region whose rule has `compile: true`, and that is not cut into tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ckconf._torch.graphs import CompiledGraph, NotCompiled
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.compiling.foreseen import run_foreseen
from ckconf.runtime.compiling.graph_call import GraphCall
from ckconf.runtime.compiling.obstacles import obstacle_in
from ckconf.runtime.modes.full import Frame, Full
from ckconf.runtime.modes.selective.held import path_to
from ckconf.runtime.region import Region
from ckconf.runtime.replay.guard import Guard, WriteCheck, overwritten
from ckconf.runtime.replay.probe import SMALL_BYTES
from ckconf.runtime.saved import dropping
from ckconf.runtime.saved.holding import Overwritten, Packer, Resident
from ckconf.runtime.saved.values import Held
from ckconf.runtime.tensors import duplicate, is_parameter, is_shape_only, storage_of, tensors_in


def run_compiled(mode: Mode, call: Call, run_uncompiled: Callable[[Call], Any]) -> Any:
    region, inputs = mode.region, list(tensors_in((call.args, call.kwargs)))
    try:
        if obstacle := _obstacle(mode, call, inputs):
            raise NotCompiled(obstacle)
        if any(map(is_shape_only, [*inputs, *call.module.parameters()])):
            return run_foreseen(call, run_uncompiled)
        if isinstance(mode, Full) and dropping.offers_outputs(region):
            return _run_replayed(mode, call)
        return _HoldingCall(region, call, inputs).call(call.module, call.forward, call.args, call.kwargs)
    except NotCompiled as cause:
        region.note_uncompiled(str(cause))
    return run_uncompiled(call)


def _obstacle(mode: Mode, call: Call, inputs: list[Tensor]) -> str | None:
    if call.module is not mode.region.module:
        return "DataParallel calls it from several threads"
    if call.keeper.records:
        return "a selective region around it follows each of its ops"
    if mode.region.habits.takes_data:
        return "its code reads or writes a tensor's `data`"
    if mode.region.habits.has_unused_results:
        return "the loss does not use one of its results, which a graph would differentiate all the same"
    if mode.region.spec.mode == "selective" and dropping.offers_outputs(mode.region):
        return "a graph cannot make its output again from what `keep` holds, as `group` and `drop_output` ask"
    return obstacle_in(mode.region, call.module, inputs)


def _run_replayed(mode: Full, call: Call) -> Any:
    """An output that is dropped is made again by calling the module, so the mode stays around the graph."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return GraphCall(mode.region, "none").call(call.module, call.forward, args, kwargs)
        except NotCompiled as cause:
            mode.region.note_uncompiled(str(cause))
        return call.forward(*args, **kwargs)

    with mode.lock_for(call):
        return Frame(mode, forward, mode.snapshot(call)).first_run(call._replace(forward=forward))


class _HoldingCall(GraphCall, Packer):
    """Guards the graph's inputs, which backward reads though an uncompiled one might not."""

    def __init__(self, region: Region, call: Call, inputs: list[Tensor]) -> None:
        super().__init__(region, region.spec.mode)
        self._keeper, self._first = call.keeper, storage_of(inputs[0]) if inputs else None
        self._names = {storage_of(each): f"input tensor {place}" for place, each in enumerate(inputs)}
        self._given: set[Any] = set()
        self._is_warm_up = False

    def run(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Any:
        self._given = {storage_of(each) for each in inputs if isinstance(each, Tensor)}
        if not self._keeper.in_replay:
            check = self.region.begin_call("compiled")
            self._is_warm_up = check.is_warm_up
            check.end_first_run(0)
            check.note_backward()
        try:
            with self.hooks():
                return super().run(graph, inputs)
        finally:
            self._given, self._names, self._first = set(), {}, None  # autograd keeps the hook

    def pack(self, tensor: Tensor) -> Held:
        storage = storage_of(tensor)
        if storage is None or storage not in self._given:
            return self._keeper.pack(tensor)
        if is_parameter(tensor):
            return _Read(partial(_weight, self.region, Resident(tensor)))
        name = self._names.get(storage)
        is_state = name is None and not tensor.requires_grad
        is_small = tensor.nbytes <= SMALL_BYTES and not tensor.requires_grad
        if is_small or (is_state and not storage.resizable()):  # NumPy's memory changes with no sign
            return Resident(duplicate(tensor))
        guard = Guard(self.region, tensor, name or path_to(tensor), is_state)
        # A mask or a table of positions goes on to other graphs, and each would copy it if it were probed.
        is_probed = self._is_warm_up and (tensor.requires_grad or storage is self._first)
        guard.prepare(WriteCheck.COPY if is_probed else WriteCheck.VERSION, can_watch=False)
        guard.finish(Resident if is_state else self._keeper.pack, has_run=False)
        return _Read(guard.contents)


class _Read:
    def __init__(self, get: Callable[[], Tensor]) -> None:
        self.get = get


def _weight(region: Region, held: Resident) -> Tensor:
    try:
        return held.get()
    except Overwritten:
        raise overwritten(region, path_to(held.tensor)) from None
