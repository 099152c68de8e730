"""One steady-state step of a fake model, and what the ledger says of it."""

import gc
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ckconf import runtime
from ckconf._torch.ops import aten
from ckconf._torch.sharding import defers_reduction
from ckconf.devices.cuda import speed
from ckconf.devices.cuda.history import History
from ckconf.devices.cuda.queue import Launch, Task
from ckconf.errors import CkconfWarning
from ckconf.memory.results import Phase
from ckconf.memory.state import Holdings, clear_gradients, dense_parts
from ckconf.memory.step import Optimizers, as_trial, run_step
from ckconf.memory.tracing.fake_model import FakeModel, label_weights
from ckconf.memory.tracing.ledger import NEVER, Allocation, Kind, Ledger
from ckconf.memory.tracing.module_tracker import ROOT
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import TracedOp
from ckconf.policy import format_size
from ckconf.runtime.offload import OffloadedBytes, offloaded_bytes
from ckconf.runtime.replay.comparison import unchecked_save_listeners
from ckconf.runtime.residency.hooks import learns_prefetching

_MOST_STEPS = 3
_MOST_GROWING_STEPS = 20
_LEAST_GROWTH = 4096  # bytes in a step. A list of losses grows by less.
_NOTABLE_GROWTH = 0.001  # of the peak, in a step
# An optimizer may take more from a later step on, as RAdam and Lookahead do from the sixth. These do not.
_OPTIMIZER_STEPS = 10
_EVEN_OPTIMIZERS = re.compile(r"torch\.optim\.(?!radam)|bitsandbytes\.|torchao\.|transformers\.")
# Autograd and the regions call these far more often in a trace than in a real step.
_BOOKKEEPING = (aten.detach.default, aten.new_empty.default)


class Product(NamedTuple):
    """An op that has FLOPs. As a matmul, it takes `rows` rows from `width` columns to `columns`."""

    tick: int
    phase: Phase
    module: str
    rows: int
    width: int
    columns: int


@dataclass
class Trace:
    """Ticks count from the ledger's start; `levels` has the bytes held at each, from `start` on.

    All but `peaks` and `histories` is of the device with the highest peak.
    """

    start: int
    levels: np.ndarray = field(init=False)
    phases: list[tuple[int, Phase]] = field(default_factory=list)  # the tick at which each begins
    products: list[Product] = field(default_factory=list)  # but for the recomputed ones
    flops: int = 0
    recomputed_flops: int = 0
    tasks: list[Task] = field(default_factory=list)  # for a GPU
    activation_bytes: int = 0
    resident_bytes: int = 0
    offloaded: OffloadedBytes = field(default_factory=OffloadedBytes)
    at_peak: list[Allocation] = field(default_factory=list)
    peaks: dict[int, int] = field(default_factory=dict)  # by the device's index
    histories: list[History] = field(default_factory=list)  # of each GPU
    steady: bool = True
    outgrown: str | None = None  # says that later steps will take much more, if they will
    could_be_fused: bool = False  # the optimizer takes `fused=True`, and was not given it

    @property
    def peak_tick(self) -> int:
        return self.start + int(self.levels.argmax())

    @property
    def peaks_by_phase(self) -> dict[Phase, int]:
        peaks: dict[Phase, int] = {}
        parts = np.split(self.levels, [tick - self.start for tick, _ in self.phases[1:]])
        for (_, phase), part in zip(self.phases, parts, strict=True):
            peaks[phase] = int(part.max(initial=peaks.get(phase, 0)))
        return peaks

    @property
    def peak_phase(self) -> Phase:
        return next(phase for tick, phase in reversed(self.phases) if tick <= self.peak_tick)


def trace_step(fake: FakeModel, confirm: Callable[[], None] = lambda: None) -> Trace:
    """Runs the fake model's step until one is like all later ones, which is usually the first.

    `confirm` is called after the last, and may refuse the trace.
    """
    optimizer = fake.build_optimizer()
    ledger = fake.tracer.ledger
    first_step = len(ledger.order)
    with warnings.catch_warnings(), cycle_collector_off(), _checks_followed(ledger):
        warnings.simplefilter("ignore", CkconfWarning)  # regions keep their notices, and the result has them
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.fsdp")  # real steps will say it
        peak = 0
        for index in range(_MOST_GROWING_STEPS):
            last_step, held = len(ledger.order), _held(ledger)
            trace = _Recording(fake, is_first=index == 0).run(optimizer)
            end, last_peak, peak = len(ledger.order), peak, int(trace.levels.max())
            growth = _growth_from(held, ledger, is_thorough=index == 1) if index else 0
            is_notable = growth > 0 and max(growth, peak - last_peak) > _NOTABLE_GROWTH * peak
            # How many batches an evaluation keeps the results of is not the step's to say.
            if not (is_notable and fake.step.gradients) and (trace.steady or index + 1 >= _MOST_STEPS):
                break
            gc.collect(0)
        confirm()
    if growth:
        said = (
            f"the step still keeps {format_size(growth)} more each time after {index + 1} steps, and these "
            "figures leave out what later ones add"
        )
        fake.tracer.assume(said)
        trace.outgrown = said if is_notable and fake.step.gradients else None
    trace.could_be_fused = optimizer is not None and not optimizer.defaults.get("fused", True)
    if fake.tracer.target.kind == "cuda":
        trace.histories = [ledger.history(device, first_step, last_step, end) for device in trace.peaks]
    return trace


def _held(ledger: Ledger) -> int:
    return sum(each.nbytes for each in ledger.allocations if each.died == NEVER)


def _growth_from(before: int, ledger: Ledger, is_thorough: bool) -> int:
    """By how much the held bytes have grown, less garbage. 0 if that is next to nothing."""
    for generation in (0, 2) if is_thorough else (0,):
        if _held(ledger) - before < _LEAST_GROWTH:
            return 0
        gc.collect(generation)
    growth = _held(ledger) - before
    return growth if growth >= _LEAST_GROWTH else 0


@contextmanager
def _checks_followed(ledger: Ledger) -> Iterator[None]:
    def note(call: int, tensor: torch.Tensor | None) -> None:
        if tensor is None or isinstance(tensor, ShapeTensor):
            ledger.note_checked_save(call, None if tensor is None else info_of(tensor).allocation)

    unchecked_save_listeners.append(note)
    try:
        yield
    finally:
        unchecked_save_listeners.remove(note)


@contextmanager
def cycle_collector_off() -> Iterator[None]:
    """When it would run is chance, so a tensor that is held by a cycle counts until the step ends."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Recording:
    def __init__(self, fake: FakeModel, is_first: bool) -> None:
        self._is_first, self._is_local = is_first, fake.step.no_sync or defers_reduction(fake.root)
        self._fake, self._regions = fake, fake.regions
        self._ledger = fake.tracer.ledger
        self._ledger.clock += 1  # a tick for what is held before the step
        self._trace = Trace(self._ledger.clock)
        self._activations: list[Allocation] = []
        self._first_of_step = self._first_of_phase = len(self._ledger.allocations)
        self._first_task = len(self._ledger.tasks)
        self._selective = {each.spec.path for each in self._regions if each.spec.mode == "selective"}
        self._is_watched = cache(lambda module: any(_is_inside(module, path) for path in self._selective))

    def run(self, optimizer: torch.optim.Optimizer | None) -> Trace:
        fake, trace, ledger = self._fake, self._trace, self._ledger
        ledger.flops = ledger.recomputed_flops = 0
        trace.steady = not (self._is_first and learns_prefetching(fake.originals))
        with observed(fake, self._count), offloaded_bytes() as trace.offloaded:
            run_step(fake.root, fake.step, optimizer, self._mark)
        trace.steady &= not any(region.learning for region in self._regions)
        # Nothing is fetched early until a step has shown the order of use.
        trace.steady &= not (self._is_first and any(region.spec.places_weights for region in self._regions))
        self._label_gradients()
        stop, trace.flops, trace.recomputed_flops = ledger.clock, ledger.flops, ledger.recomputed_flops
        trace.tasks = ledger.tasks[self._first_task :]
        self._label_state(optimizer, from_the_start=self._is_first)
        if optimizer is not None and trace.steady:
            stop = self._step_further(optimizer, stop)
        clear_gradients(fake.model, (fake.step.batch, fake.step.others))
        self._label_survivors()
        levels = ledger.levels(trace.start, stop)
        trace.peaks = {device: int(each.max()) for device, each in levels.items()}
        device = max(trace.peaks, key=trace.peaks.__getitem__)
        trace.levels = levels[device]
        trace.resident_bytes = sum(each.nbytes for each in ledger.live_at(trace.start - 1, device))
        trace.activation_bytes = sum(each.nbytes for each in self._activations if each.device == device)
        trace.at_peak = ledger.live_at(trace.peak_tick, device)
        return trace

    def _step_further(self, optimizer: torch.optim.Optimizer, stop: int) -> int:
        """Steps the optimizer on the same gradients. Returns a later `stop` if that takes more memory."""
        members = optimizer.members if isinstance(optimizer, Optimizers) else [optimizer]
        uneven = [each for each in members if not _EVEN_OPTIMIZERS.match(_home_of_step(each))]
        if not uneven:
            return stop
        try:
            with as_trial():
                for each in uneven * (_OPTIMIZER_STEPS - 1):
                    each.step()
        except Exception as error:  # it may read values, or need new gradients
            self._fake.tracer.assume(
                f"the optimizer takes no more in later steps, whose trace failed with {type(error).__name__}"
            )
        self._label_state(optimizer, from_the_start=False)
        ledger, ticks = self._ledger, stop - self._trace.start
        levels = ledger.levels(self._trace.start, ledger.clock).values()
        return ledger.clock if any(each.argmax() >= ticks for each in levels) else stop

    def _python_seconds(self, call: TracedOp) -> float:
        """A region's own, for an op. One that is recomputed has about one saved tensor, and is met twice."""
        if call.replaying is None:
            return speed.WATCHING if call.phase == "forward" and self._is_watched(call.module) else 0.0
        each_time = speed.RECORDING if call.replaying in self._selective else speed.PACKING
        return 2 * each_time if call.kernel.work else 0.0

    def _count(self, call: TracedOp) -> None:
        tracer = self._fake.tracer
        if tracer.target.card is not None and not tracer.is_in_list_op and call.op not in _BOOKKEEPING:
            self._ledger.tasks.append(Launch(call.kernel.work, self._python_seconds(call), runtime.repeats()))
        if flops := call.kernel.flops and call.kernel.flops * runtime.repeats():
            self._ledger.flops += flops
            if call.replaying is None:
                shape = call.outputs[0].shape if call.outputs and call.outputs[0].ndim else torch.Size([1])
                sizes = shape[:-1].numel(), call.kernel.flops // max(2 * shape.numel(), 1), shape[-1]
                self._trace.products.append(Product(call.tick, call.phase, call.module, *sizes))
            else:
                self._ledger.recomputed_flops += flops

    def _mark(self, phase: Phase) -> None:
        if phase != "backward":
            self._label_gradients()
        if phase == "forward" and self._fake.step.needs_lead_in:  # whose work is the last step's
            self._ledger.flops = self._ledger.recomputed_flops = 0
            self._trace.products.clear()
            self._first_task = len(self._ledger.tasks)
        if phase != "forward" and self._fake.parallelism.kind:
            label_weights(self._fake.paths)
        made = self._ledger.allocations[self._first_of_phase :]
        held = [each for each in made if each.died == NEVER and each.kind == "temporaries"]
        if self._fake.tracer.phase == "backward" and self._is_local:
            for allocation in held:  # FSDP keeps unreduced gradients to itself
                allocation.kind = "gradients"
        if phase == "backward":
            for allocation in held:
                allocation.kind = "activations"
            self._activations = max(held, self._activations, key=lambda some: sum(a.nbytes for a in some))
            self._trace.steady &= not any(region.learning for region in self._regions)
        if phase != "forward" or self._fake.tracer.phase != "forward":  # several may be in flight
            self._first_of_phase = len(self._ledger.allocations)
        self._fake.tracer.phase = phase
        self._trace.phases.append((self._ledger.clock if self._trace.phases else self._trace.start, phase))

    def _label_gradients(self) -> None:
        for parameter in self._fake.step.parameters(self._fake.model):
            if parameter.grad is not None:
                _label([parameter.grad], "gradients", parameter)

    def _label_state(self, optimizer: torch.optim.Optimizer | None, from_the_start: bool) -> None:
        optimizers = [*filter(None, [optimizer]), *self._fake.held_optimizers]
        for parameter, state in (item for each in optimizers for item in getattr(each, "state", {}).items()):
            for allocation in _label(Holdings(state).tensors, "optimizer state", parameter):
                if from_the_start:
                    allocation.born = 0  # which spares most estimates a second step

    def _label_survivors(self) -> None:
        """What outlives the first step is there from the start of every other."""
        for allocation in self._ledger.allocations[self._first_of_step :]:
            if self._is_first and allocation.died == NEVER and allocation.born and allocation.nbytes:
                if allocation.kind != "optimizer state":
                    allocation.kind = "buffers"  # a cache, or a result that the model keeps
                self._trace.steady = False


def _home_of_step(optimizer: torch.optim.Optimizer) -> str:
    return str(getattr(getattr(type(optimizer), "step", None), "__module__", None))


def _is_inside(module: str, path: str) -> bool:
    return not path or f"{module}.".startswith(f"{path}.")


def _label(tensors: Iterable[torch.Tensor], kind: Kind, parameter: torch.Tensor) -> list[Allocation]:
    """Says what some storages turned out to be, and counts them with the parameter's module."""
    weight = next(dense_parts([parameter])) if isinstance(parameter, torch.Tensor) else None
    module = info_of(weight).allocation.module if isinstance(weight, ShapeTensor) else ROOT
    allocations = [info_of(part).allocation for part in dense_parts(tensors) if isinstance(part, ShapeTensor)]
    allocations = [each for each in allocations if each.kind != "parameters"]
    for allocation in allocations:
        allocation.kind, allocation.module = kind, module
    return allocations


@contextmanager
def observed(fake: FakeModel, observer: Callable[[TracedOp], None]) -> Iterator[None]:
    fake.tracer.observers.append(observer)
    try:
        yield
    finally:
        fake.tracer.observers.remove(observer)
