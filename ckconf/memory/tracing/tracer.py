"""The dispatch mode that runs ops on shape tensors, and books each storage in the ledger."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from ckconf._torch.estimating import (
    NEEDS_VALUES,
    current_stream_id,
    has_own_dispatch,
    is_view,
    running_node_name,
    without_dispatch,
    written_arguments,
)
from ckconf._torch.ops import LeanDispatchMode, OpOverload
from ckconf._torch.sharding import in_fake_mode
from ckconf._torch.tensors import CONJUGATE, mark_conjugated
from ckconf.devices.cuda.queue import Launch
from ckconf.devices.cuda.speed import Work
from ckconf.devices.requests import OpCall
from ckconf.devices.target import Target
from ckconf.memory.results import Phase
from ckconf.memory.tracing import values
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.kernels import Kernel, Result, describe, kernels_for, key_of
from ckconf.memory.tracing.ledger import Allocation, Kind, Ledger
from ckconf.memory.tracing.module_tracker import ModuleTracker
from ckconf.memory.tracing.shape_tensor import ShapeTensor, StorageInfo, info_of, value_of
from ckconf.memory.tracing.values import UnknownValueError
from ckconf.memory.tracing.work import bytes_touched
from ckconf.runtime import repeats, replaying
from ckconf.runtime.layout import Layout

aten = torch.ops.aten

_ADD, _CONVOLUTION, _MASKED_FILL = aten.add.Tensor, aten.convolution.default, aten.masked_fill.Scalar
_CPU = torch.device("cpu")
_DEFAULT_CPU_STREAM = torch.cpu.current_stream()
_MOST_GUESSES = 2_000  # by one module, before we take it for a loop that waits on real values

# Autograd does these in place, but not while any dispatch mode is watching.
_IN_PLACE_IN_BACKWARD = {
    aten.index_add.default,
    aten.index_put.default,
    aten.masked_scatter.default,
    aten.scatter.src,
    aten.scatter_add.default,
}
_NODES_THAT_MASK_IN_PLACE = ("MaximumBackward", "MinimumBackward", "ClampMinBackward", "ClampMaxBackward")
_IN_PLACE_IN_BINARY_CROSS_ENTROPY = {aten.mul.Tensor, aten.sigmoid.default, aten.sub.Tensor}


def _is_really_in_place(op: OpOverload, operand: ShapeTensor) -> bool:
    if op is _ADD:  # gradients are summed into one that is nobody's view
        return not is_view(operand)
    if op is _MASKED_FILL:
        return running_node_name().startswith(_NODES_THAT_MASK_IN_PLACE)
    return op in _IN_PLACE_IN_BACKWARD


def _overwrites_intermediate(op: OpOverload, operand: ShapeTensor) -> bool:
    """Likewise in binary cross-entropy's backward, where the operand lives on to the end of the formula."""
    return (
        op in _IN_PLACE_IN_BINARY_CROSS_ENTROPY
        and running_node_name().startswith("BinaryCrossEntropyWithLogitsBackward")
        and info_of(operand).allocation.kind == "temporaries"
    )


def _view(op: OpOverload, result: Result, base: ShapeTensor) -> ShapeTensor:
    view = base if result.is_base else ShapeTensor.viewing(result.layout, base)
    if result.layout.dtype.is_complex and base.is_conj() != (op is CONJUGATE):
        mark_conjugated(view)  # so that torch resolves it with a copy, as it really does
    return view


def _place(device: torch.device) -> tuple[int, int]:
    """The device's index, and the stream whose cache an allocation would come from."""
    if device != _CPU and device.type == "cuda":
        return device.index or 0, current_stream_id(device)
    stream = torch.cpu.current_stream()  # FSDP switches streams on a CPU just as on a GPU
    return 0, 0 if stream is _DEFAULT_CPU_STREAM else id(stream)


class TracedOp(NamedTuple):
    """One op, as an observer sees it. An observer that keeps the tensors keeps their memory booked."""

    op: OpOverload
    inputs: list[ShapeTensor]
    outputs: list[ShapeTensor]
    kernel: Kernel
    module: str
    phase: Phase
    replaying: str | None
    tick: int


@cache
def _is_other_wrapper(kind: type[torch.Tensor]) -> bool:
    return has_own_dispatch(kind) and not issubclass(kind, ShapeTensor)


# Runs an op in the tracer's place, or declines with `NotImplemented`.
Handler = Callable[["Tracer", OpOverload, Any, dict[str, Any]], Any]


class Tracer(LeanDispatchMode):
    def __init__(
        self, device: torch.device, target: Target, handler_for: Callable[[OpOverload], Handler | None]
    ) -> None:
        super().__init__()
        self.handler_for = handler_for
        self.device = device  # where the shape tensors say that they are
        self.target = target  # what they stand for
        self.stands_in = target.kind != device.type  # CPU shape tensors for CUDA ones
        self.ledger = Ledger(target.granule)
        self.convolved = False
        self.most_borrowed = 0  # bytes, at one launch
        self.communicated = False  # in the forward of one of the model's parts
        self.reads = 0  # of values
        self.modules = ModuleTracker()
        self.observers: list[Callable[[TracedOp], None]] = []
        self.phase: Phase = "forward"
        self.active = True
        self.is_in_list_op = False  # the running op is one part of what a GPU does as one kernel
        self.meta_is_device = False
        self.assumptions: dict[str, dict[str, None]] = {}  # each with the modules that needed it
        self.outsiders: dict[Allocation, int] = {}  # the bytes that ops have read, but that are not booked
        # Real tensors that were reached past the copy, each with its gradient.
        self.external_tensors: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        # The copies end as garbage in cycles, so this alone holds real memory, until the trace ends.
        self.borrowed: list[torch.UntypedStorage] = []
        self._kernels = kernels_for(target.card)
        self._adopted: dict[torch.UntypedStorage, ShapeTensor] = {}
        self._guesses: Counter[str] = Counter()
        self._maybe_in_place: tuple[Allocation, Allocation] | None = None

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if in_fake_mode():
            return op(*args, **kwargs or {})
        if types != (ShapeTensor,) and any(map(_is_other_wrapper, types)):
            return NotImplemented  # it comes back with the shape tensors inside it
        return self.run(op, args, kwargs or {})

    # Making shape tensors

    def adopt(self, tensor: torch.Tensor, *, known: bool, is_kept: bool = False) -> ShapeTensor:
        """A shape tensor for a real or meta one, not yet booked. Tensors that shared a storage still do.

        Unless it `is_kept`, the real one may be freed once the trace has ended.
        """
        layout = Layout.of(tensor)._replace(device=self.place(tensor.device))
        storage = tensor.untyped_storage()
        if storage not in self._adopted:
            recipe = values.given(tensor, None if is_kept else self.borrowed) if known else None
            info = self.new_storage(0, layout, "buffers", "", recipe)
            info.unbooked = storage.nbytes()
            self._adopted[storage] = ShapeTensor.owning(layout, storage.nbytes(), info)
        return ShapeTensor.viewing(layout, self._adopted[storage])

    def book(self, tensor: torch.Tensor, kind: Kind, module: str, nbytes: int | None = None) -> None:
        """Counts an adopted tensor's storage from now on, if it is not counted yet."""
        info = info_of(tensor := self.own(tensor))
        if info.unbooked:
            self.outsiders.pop(info.allocation, None)
            info.allocation = self._allocate(nbytes or info.unbooked, tensor.device, kind, module)
            info.unbooked = 0

    def forget_adopted(self) -> None:
        """Lets the adopted storages die with their shape tensors."""
        self._adopted.clear()

    def place(self, device: torch.device) -> torch.device:
        return self.device if device.type == "meta" and self.meta_is_device else device

    def new_storage(
        self, nbytes: int, layout: Layout, kind: Kind, module: str, recipe: values.Formula | None
    ) -> StorageInfo:
        return StorageInfo(self, self._allocate(nbytes, layout.device, kind, module), recipe)

    def _allocate(self, nbytes: int, device: torch.device, kind: Kind, module: str) -> Allocation:
        booked = nbytes if device == self.device or device.type == self.device.type else 0
        return self.ledger.allocate(booked, kind, module, *_place(device))

    def own(self, tensor: torch.Tensor) -> ShapeTensor:
        """A real tensor that the step reaches past the copy can be read, but never changed."""
        if isinstance(tensor, ShapeTensor):
            if info_of(tensor).tracer is self:
                return tensor
            layout, nbytes = Layout.of(tensor), tensor.untyped_storage().nbytes()
            return ShapeTensor.owning(
                layout, nbytes, self.new_storage(0, layout, "buffers", "", info_of(tensor).recipe)
            )
        if tensor.is_leaf:
            self.external_tensors.setdefault(id(tensor), (tensor, tensor.grad))
        # One on the host may be a constant that the step has just made, for a cache that outlives the trace.
        return self.adopt(tensor, known=not tensor.requires_grad, is_kept=tensor.is_cpu)

    def launch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Books a GPU's kernel that no observer sees, and that goes once over each of these."""
        work = Work("streaming", sum(map(bytes_touched, tensors)))
        self.ledger.tasks.append(Launch((work,), times=repeats()))

    def borrow(self, sizes: list[int], beside: torch.Tensor) -> None:
        """Books scratch memory that such a kernel may take on a tensor's device, and frees at once."""
        self.settle()
        self.most_borrowed = max(self.most_borrowed, sum(sizes))
        call, (device, stream) = OpCall((), {}, []), _place(beside.device)
        call.borrow(*sizes)
        self.ledger.reorder(len(self.ledger.order), call.requests, [], (device, stream, "main"))
        self.ledger.allocate_briefly(sum(sizes), "workspace", self.modules.current(), device)

    # Running ops

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if special := self.handler_for(op):
            outcome = special(self, op, args, kwargs)
            if outcome is not NotImplemented:
                return outcome
        return self.run_kernel(op, args, kwargs)

    def run_kernel(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], work_out: Callable[..., Kernel] | None = None
    ) -> Any:
        if kwargs and kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self.place(torch.device(kwargs["device"]))}
        inputs: list[ShapeTensor] = []
        key = key_of((args, kwargs) if kwargs else args, inputs)
        for each in inputs:
            if not isinstance(each, ShapeTensor) or (info := info_of(each)).tracer is not self:
                args, kwargs = mapped((args, kwargs), torch.Tensor, self.own)
                return self.run_kernel(op, args, kwargs, work_out)
            if info.unbooked and each.device == self.device:
                self.outsiders[info.allocation] = info.unbooked
        try:
            kernel = self._kernels.find(key, op, args, kwargs, work_out)
        except NEEDS_VALUES:
            kernel = None
        if kernel is None:
            return self._run_on_values(op, args, kwargs, inputs)
        return self._book(op, args, kwargs, inputs, kernel)

    def _book(self, op: OpOverload, args: Any, kwargs: Any, inputs: list[ShapeTensor], kernel: Kernel) -> Any:
        self.settle()
        module, region = self.modules.current(), replaying()
        if self.phase == "optimizer" and inputs:
            module = info_of(inputs[0]).allocation.module
        outputs: list[ShapeTensor] = []
        is_overwritten = False
        if (
            op.is_view and type(kernel.results) is Result and kernel.results.base is not None
        ):  # half of all ops
            outputs.append(returned := _view(op, kernel.results, inputs[kernel.results.base]))
        else:
            kind: Kind = "temporaries" if region is None else "recomputed activations"
            returned = self._make_results(op, args, kwargs, inputs, kernel, outputs, kind, module)
            if self.phase == "backward" and region is None and inputs:
                is_overwritten = _overwrites_intermediate(op, inputs[0])
                if is_overwritten or _is_really_in_place(op, inputs[0]):
                    self._maybe_in_place = info_of(inputs[0]).allocation, info_of(outputs[0]).allocation
        for observer in self.observers:
            observer(TracedOp(op, inputs, outputs, kernel, module, self.phase, region, self.ledger.clock))
        if kernel.workspace_bytes:
            device = _place(outputs[0].device)[0] if outputs else 0
            self.ledger.allocate_briefly(kernel.workspace_bytes, "workspace", module, device)
        else:
            self.ledger.clock += 1
        if is_overwritten:
            self.ledger.release(info_of(inputs[0]).allocation)
        return returned

    def _make_results(
        self,
        op: OpOverload,
        args: Any,
        kwargs: Any,
        inputs: list[ShapeTensor],
        kernel: Kernel,
        outputs: list[ShapeTensor],
        kind: Kind,
        module: str,
    ) -> Any:
        """What the op returns. Its tensors are also added to `outputs`."""
        known: Any = None  # the arguments as values, if the results follow from them
        if op.overloadpacket in values.TAKE_SHAPE_ONLY:
            known = mapped((args, kwargs), torch.Tensor, values.blank)
        elif all(info_of(each).recipe for each in inputs):
            known = mapped((args, kwargs), torch.Tensor, value_of)

        def make(result: Result) -> ShapeTensor:
            layout = result.layout
            if result.base is not None:
                outputs.append(_view(op, result, inputs[result.base]))
                return outputs[-1]
            if known:
                recipe: values.Formula | None = values.computed(op, known, len(outputs), layout)
            else:
                recipe = None if layout.dtype.is_floating_point else values.decided(op, args, kwargs, layout)
            info = self.new_storage(result.storage_bytes, layout, kind, module, recipe)
            outputs.append(ShapeTensor.owning(layout, result.storage_bytes, info))
            return outputs[-1]

        for index, layout in kernel.reshaped:
            self._reshape(inputs[index], layout, kind, module)
        since = len(self.ledger.order)
        returned = mapped(kernel.results, Result, make)
        if kernel.requests:
            made = [info_of(each).allocation for each in outputs]
            new = [each if each in self.ledger.order[since:] else None for each in made]
            thread = "autograd" if running_node_name() else "main"  # autograd has one for each GPU
            device, stream = _place(outputs[0].device) if outputs else (0, 0)
            self.ledger.reorder(since, kernel.requests, new, (device, stream, thread))
        self.convolved |= op is _CONVOLUTION
        self._note_writes(op, args, kwargs, inputs, known)
        return returned

    def settle(self) -> None:
        """An operand that died straight after an op that is really in place would have been its result."""
        if self._maybe_in_place is None:
            return
        (operand, result), self._maybe_in_place = self._maybe_in_place, None
        if operand.died == self.ledger.clock and operand.nbytes == result.nbytes:
            self.ledger.overwrite(operand, result)

    def _reshape(self, tensor: ShapeTensor, layout: Layout, kind: Kind, module: str) -> None:
        if layout.stop <= tensor.untyped_storage().nbytes():
            tensor.data = ShapeTensor.viewing(layout, tensor)
        else:
            info = self.new_storage(layout.stop, layout, kind, module, None)
            tensor.data = ShapeTensor.owning(layout, layout.stop, info)

    def _note_writes(
        self, op: OpOverload, args: Any, kwargs: Any, inputs: list[ShapeTensor], known: Any
    ) -> None:
        for position, name in written_arguments(op):
            for tensor in leaves(args[position] if position < len(args) else kwargs.get(name), torch.Tensor):
                info = info_of(tensor)
                if known:
                    index = next(index for index, each in enumerate(inputs) if each is tensor)
                    info.recipe = values.overwritten(op, known, index, tensor.untyped_storage().nbytes())
                else:
                    info.recipe = None

    # Reading values

    def assume(self, assumption: str) -> None:
        self.assumptions.setdefault(assumption, {})[self.modules.current()] = None

    def read(self, tensor: ShapeTensor) -> torch.Tensor:
        """The real values of a shape tensor, or stand-ins for them under an assumption."""
        self.reads += 1
        value = value_of(tensor)
        with without_dispatch():
            found = None if value is None else values.evaluate(value)
            real, assumptions = found or values.stand_in(Layout.of(tensor))
        module = self.modules.current()
        for assumption in sorted(assumptions):
            self.assume(assumption)
        if real.numel() == 1 and assumptions - {values.EVEN_ROUTING}:
            self._guesses[module] += 1
            if self._guesses[module] > _MOST_GUESSES:
                raise UnknownValueError("it loops until values that depend on the weights meet a condition")
        return real

    def _run_on_values(self, op: OpOverload, args: Any, kwargs: Any, inputs: list[ShapeTensor]) -> Any:
        """Really runs an op that needs values, such as `nonzero`, or that has no meta kernel."""
        real = mapped((args, kwargs), ShapeTensor, self.read)
        with without_dispatch():
            if written_arguments(op):
                real = mapped(real, torch.Tensor, torch.Tensor.clone)
            returned = values.run_for_real(op, *real)
            results = describe(returned, leaves(real, torch.Tensor))
        if inputs and inputs[0].device != _CPU:
            device = inputs[0].device
            results = mapped(results, Result, lambda result: result.moved_to(device))
        outcome = self._book(op, args, kwargs, inputs, Kernel(results))
        certain = torch.Tag.dynamic_output_shape in op.tags
        for result, tensor in zip(leaves(outcome, ShapeTensor), leaves(returned, torch.Tensor), strict=True):
            if certain and not tensor.is_floating_point():
                info_of(result).recipe = values.given(tensor)
        return outcome
