"""One trace of the plain step, in which autograd holds nothing.

Each saved tensor is swapped for a stand-in of no size. The ledger then shows how long a storage lives
for the model's own sake, and the stand-in shows how long backward would have needed it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckconf._torch.autograd import next_node_number
from ckconf._torch.estimating import inner_tensors, running_node_number, with_inner_tensors
from ckconf.graph.ops import OpFacts, facts_of
from ckconf.memory.state import dense_parts
from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.memory.tracing.ledger import Allocation
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.trace import observed, trace_step
from ckconf.memory.tracing.tracer import TracedOp
from ckconf.planner.costs import Costs
from ckconf.runtime.layout import Layout
from ckconf.runtime.tensors import tensors_in


@dataclass(slots=True, eq=False)
class RecordedOp:
    """An op of the forward."""

    facts: OpFacts
    module: str
    reads: list[Allocation]
    writes: list[Allocation]
    makes: list[Allocation]
    elements: int  # of its first result
    workspace: int
    seconds: float
    shortcut_seconds: float | None
    tick: int


@dataclass(slots=True, eq=False)
class RecordedSave:
    """A tensor that autograd saved."""

    allocation: Allocation
    module: str
    stand_in: Allocation
    unpacked: int | None = None


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. Each range is half open, and complete once the call has ended."""

    module: nn.Module
    path: str
    arguments: list[Allocation]
    events: range
    ticks: range
    nodes: range  # of the autograd graph
    results: list[Allocation] = field(default_factory=list)
    children: list["ModuleCall"] = field(default_factory=list)


@dataclass
class Recording:
    """The step's last forward and what follows it. Earlier forwards hold less, having fewer gradients."""

    start: int = 0
    events: list[RecordedOp | RecordedSave] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)  # the outermost
    backward: list[tuple[int, int]] = field(default_factory=list)  # the node and tick of each op and unpack
    seconds: float = 0.0  # of the forward and the backward
    allocations: list[Allocation] = field(default_factory=list)
    levels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # from `start` on
    resident_bytes: int = 0


def record(fake: FakeModel, costs: Costs) -> Recording:
    recorder = _Recorder(fake, costs)
    step = replace(fake.step, loss=recorder.loss, accumulate=min(fake.step.accumulate, 2), in_flight=1)
    with recorder.listening():
        trace = trace_step(replace(fake, step=step, regions=[]))
    recording = recorder.recording
    recording.levels = trace.levels[recording.start - trace.start :]
    recording.allocations = fake.tracer.ledger.allocations
    recording.resident_bytes = trace.resident_bytes
    return recording


class _Recorder:
    def __init__(self, fake: FakeModel, costs: Costs) -> None:
        self.recording = Recording()
        self._fake, self._costs = fake, costs
        self._tracer, self._ledger = fake.tracer, fake.tracer.ledger
        self._open: list[ModuleCall] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        with observed(self._fake, self._observe), ExitStack() as undo:
            for module in self._fake.paths:
                if not isinstance(module, torch.jit.ScriptModule):  # takes no hooks, and no policy
                    # A region lies inside the module's own hooks.
                    undo.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    undo.enter_context(
                        module.register_forward_hook(self._leave, prepend=True, always_call=True)
                    )
            yield

    def loss(self, model: Any, batch: Any) -> Any:
        self.recording = Recording(self._ledger.clock)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            return self._fake.step.loss(model, batch)

    @property
    def _in_forward(self) -> bool:
        return self._tracer.phase == "forward"

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._in_forward:
            starts = len(self.recording.events), self._ledger.clock, next_node_number()
            events, ticks, nodes = (range(start, start) for start in starts)
            call = ModuleCall(
                self._fake.originals[module],
                self._fake.paths[module],
                _allocations((args, kwargs)),
                events,
                ticks,
                nodes,
            )
            (self._open[-1].children if self._open else self.recording.calls).append(call)
            self._open.append(call)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._open and self._open[-1].module is self._fake.originals[module]:
            call = self._open.pop()
            call.events = range(call.events.start, len(self.recording.events))
            call.ticks = range(call.ticks.start, self._ledger.clock)
            call.nodes = range(call.nodes.start, next_node_number())
            call.results = _allocations(output)

    def _observe(self, call: TracedOp) -> None:
        if call.phase == "optimizer":
            return
        seconds = self._costs.seconds(call)
        self.recording.seconds += seconds
        if call.phase == "backward":
            self._note_backward()
            return
        facts = facts_of(call.op)
        reads, results = _allocations(call.inputs), _allocations(call.outputs)
        self.recording.events.append(
            RecordedOp(
                facts=facts,
                module=call.module,
                reads=_allocations(call.inputs[1:]) if facts.is_factory else reads,
                writes=[each for each in results if each in reads] if facts.writes else [],
                makes=[each for each in results if each not in reads],
                elements=call.outputs[0].numel() if call.outputs else 0,
                workspace=call.kernel.workspace_bytes,
                seconds=seconds,
                shortcut_seconds=self._costs.shortcut_seconds(call),
                tick=call.tick,
            )
        )

    def _note_backward(self) -> None:
        if (node := running_node_number()) is not None:
            self.recording.backward.append((node, self._ledger.clock))

    def _pack(self, tensor: Tensor) -> tuple[Tensor, list[RecordedSave]]:
        first = len(self.recording.events)
        stand_in = self._stand_in(tensor)
        return stand_in, [each for each in self.recording.events[first:] if isinstance(each, RecordedSave)]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if inner_tensors(tensor):  # as under tensor parallelism
            with torch.no_grad():
                return with_inner_tensors(tensor, self._stand_in)
        if not isinstance(tensor, ShapeTensor):
            return tensor.detach()
        info, layout = info_of(tensor), Layout.of(tensor)
        module = self._tracer.modules.current()
        empty = self._tracer.new_storage(0, layout, "activations", module, info.recipe)
        self.recording.events.append(RecordedSave(info.allocation, module, empty.allocation))
        return ShapeTensor.owning(layout, tensor.untyped_storage().nbytes(), empty)

    def _unpack(self, packed: tuple[Tensor, list[RecordedSave]]) -> Tensor:
        tensor, parts = packed
        for saved in parts:
            if saved.unpacked is None and not self._in_forward:
                saved.unpacked = self._ledger.clock
                self._note_backward()
        return tensor


def _allocations(tensors: Any) -> list[Allocation]:
    shape_tensors = (tensor for tensor in dense_parts(tensors_in(tensors)) if isinstance(tensor, ShapeTensor))
    return list(dict.fromkeys(info_of(shape_tensor).allocation for shape_tensor in shape_tensors))
