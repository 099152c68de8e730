"""One call of a region whose rule has `compile: true`, and that is not cut into tiles."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ckconf._torch.graphs import NotCompiled
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.compiling.foreseen import run_foreseen
from ckconf.runtime.compiling.graph_call import GraphCall
from ckconf.runtime.compiling.holding_call import HoldingCall
from ckconf.runtime.compiling.obstacles import obstacle_in
from ckconf.runtime.modes.full import Frame, Full
from ckconf.runtime.saved import dropping
from ckconf.runtime.tensors import is_shape_only, tensors_in


def run_compiled(mode: Mode, call: Call, run_uncompiled: Callable[[Call], Any]) -> Any:
    region, inputs = mode.region, list(tensors_in((call.args, call.kwargs)))
    try:
        if obstacle := _obstacle(mode, call, inputs):
            raise NotCompiled(obstacle)
        if any(map(is_shape_only, [*inputs, *call.module.parameters()])):
            return run_foreseen(call, run_uncompiled)
        if isinstance(mode, Full) and dropping.offers_outputs(region):
            return _run_replayed(mode, call)
        return HoldingCall(region, call, inputs).call(call.module, call.forward, call.args, call.kwargs)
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
