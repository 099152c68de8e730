"""Runs a module tile by tile, forward and backward."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.compiler import never_traced
from ckconf._torch.graphs import NotCompiled
from ckconf._torch.ops import LeanDispatchMode
from ckconf.graph.ops import facts_of
from ckconf.runtime.compiling.graph_call import GraphCall
from ckconf.runtime.compiling.obstacles import obstacle_in
from ckconf.runtime.modes.tiling.call import RowCall, Untileable, transcript_for
from ckconf.runtime.modes.tiling.dropout import GivenMasks
from ckconf.runtime.modes.tiling.gradients import GradientSums, gradients_with_graph
from ckconf.runtime.modes.tiling.row_tracker import RowMatmul
from ckconf.runtime.modes.tiling.rows import Places, put_rows, row_count, take_rows, tiles
from ckconf.runtime.modes.tiling.trace import RowFunction, trace
from ckconf.runtime.region import ReplayOf
from ckconf.runtime.saved.holding import Packer, Resident
from ckconf.runtime.undo import Undo, interruptible


class _Skipping(LeanDispatchMode):
    """Gives zeros for some matmuls. Their nodes are still made, and give the right gradients."""

    def __init__(self, skipped: Mapping[int, RowMatmul]) -> None:
        super().__init__()
        self._skipped, self._count = skipped, 0

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = facts_of(op)
        if facts.family == "matmul":
            product = self._skipped.get(self._count)
            self._count += 1
            if product is not None and product.op is op:
                rows = args[product.operand]
                return rows.new_zeros((*rows.shape[:-1], product.width), dtype=product.dtype)
        return facts.run(*args, **(kwargs or {}))


class _Unread(torch.autograd.Function):
    """Does for a compiled tile what `_Skipping` does: the compiler leaves out what only the values need."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return torch.empty(output.shape, dtype=output.dtype, device=output.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _unread(output: Tensor) -> Any:
    return _Unread.apply(output)


class _TileGraph(Packer):
    """Takes what a tile saves for backward, so that the saved-tensor hooks around the call do not see it."""

    def __init__(self, *, is_held: bool, on_save: Callable[[Tensor], None] | None = None) -> None:
        self._is_held, self._on_save = is_held, on_save

    def pack(self, tensor: Tensor) -> Any:
        if self._on_save is not None:
            self._on_save(tensor)
        return Resident(tensor) if self._is_held else None


@dataclass
class Tiler:
    """One call of a module. Gradients go by the numbers of `function.trained`."""

    call: RowCall
    function: RowFunction
    size: int  # the rows in a tile
    inputs: Sequence[Tensor]
    masks: Sequence[Tensor]  # for each dropout
    weights: Sequence[Tensor]  # stand-ins
    alike: list[Hashable] | None = None  # another transcript that has been found to mean the same
    _compiles: bool = False  # the next tile

    def check_custom_backward(self) -> None:
        """For a run after the call has returned. No transcript shows what forward leaves on a `ctx`."""
        function = self.function
        if (
            function.has_custom_backward
            and trace(self.call, self.inputs, self.weights).steps != function.steps
        ):
            raise Untileable("a custom backward depends on state that has since changed")

    def input_rows(self, places: Places) -> list[Tensor]:
        rows = [self.call.shaped(take_rows(tensor.detach(), places)) for tensor in self.inputs]
        guards = self.call.snapshot.inputs if self.call.has_graph else ()
        for tensor, guard in zip(rows, guards, strict=False):
            tensor.requires_grad_(guard.needs_grad)
        return rows

    def run(
        self, rows: Sequence[Tensor], places: Places, on_save: Any = None, *, is_read: bool = True
    ) -> Tensor:
        """The module's result as a matrix, with a graph if gradients are on. Unless `is_read`, only that."""
        masks, count = [take_rows(mask, places) for mask in self.masks], row_count(rows[0])
        if count == 1 < row_count(self.inputs[0]):  # many a module takes another path for a single token
            with torch.enable_grad():
                rows, masks = ([torch.cat([each, each], -2) for each in some] for some in (rows, masks))
        graph = _TileGraph(is_held=torch.is_grad_enabled(), on_save=on_save)
        output = None
        # The first tile is the one that is checked, and a short last one is not worth a graph of its own.
        if self._compiles and count == self.size:
            output = self._run_compiled(rows, graph, is_read=is_read)
        if output is None:
            skipping = [] if is_read or not self.function.unread else [_Skipping(self.function.unread)]
            output = self._run(rows, self.weights, masks, graph.hooks(), *skipping)
            self._compiles = self.call.region.spec.compile and self.call.has_values
        output = output.reshape(-1, self.function.width)
        output = output if torch.is_grad_enabled() else output.detach()
        return output if len(output) == count else output[:count]

    def forward(self, on_save: Callable[[Tensor], None] | None = None) -> Tensor:
        """`on_save` is shown what the first tile saves."""
        first, function = self.inputs[0], self.function
        shape = (*first.shape[:-1], function.width)
        output = first.new_empty(shape, dtype=function.dtype, device=function.device)
        if function.strides is not None:
            output.as_strided_(shape, function.strides)
        with torch.no_grad():
            for places in tiles(row_count(first), self.size, has_values=self.call.has_values):
                put_rows(output, places, self.run(self.input_rows(places), places, on_save))
                on_save = None
        return output

    def backward(self, cotangent: Tensor, sums: GradientSums, on_save: Any = None) -> None:
        for places in tiles(row_count(cotangent), self.size, has_values=self.call.has_values):
            self._backward_tile(places, take_rows(cotangent, places), sums, on_save)
            on_save = None

    def leaves(self, rows: Sequence[Tensor]) -> dict[int, Tensor]:
        """What to differentiate a tile by."""
        tensors = [*rows, *self.weights]
        return {number: tensors[number] for number in self.function.trained}

    def add_gradient(self, sums: GradientSums, number: int, places: Places, gradient: Tensor) -> None:
        if number < len(self.inputs):
            sums.add_rows(number, self.inputs[number], places, gradient.contiguous())
        else:
            sums.add(number, gradient)

    def differentiable_gradients(self, trained: Sequence[Tensor], cotangent: Tensor) -> list[Tensor | None]:
        """For `create_graph`, which needs the whole call's graph. `trained` are the real tensors."""
        self.call.region.notify(
            "runs whole in a backward with create_graph=True or batched gradients, which saves nothing there"
        )
        count = len(self.inputs)

        def whole(aliases: list[Tensor]) -> Tensor:
            given = dict(zip(self.function.trained, aliases, strict=True))
            tensors = [given.get(number, each) for number, each in enumerate((*self.inputs, *self.weights))]
            return self._run(tensors[:count], tensors[count:], self.masks)

        return gradients_with_graph(whole, trained, cotangent)

    @interruptible
    def _run(self, rows: Sequence[Tensor], weights: Sequence[Tensor], masks: Any, *modes: Any) -> Tensor:
        """Raises `Untileable` if forward does not do what it did on blanks."""
        call, function, transcript = self.call, self.function, transcript_for(weights)
        with call.region.lock_for(call.module), Undo() as undo, ExitStack() as stack:
            args, kwargs, _ = call.enter(rows, weights, undo)
            for mode in (*modes, *[GivenMasks(row_count(rows[0]), masks)] * bool(masks), transcript):
                stack.enter_context(mode)
            output: Tensor = call.forward(*args, **kwargs)
        if output.dtype != function.dtype:  # a custom op obeys autocast, and its meta kernel does not
            raise Untileable(f"it gives {output.dtype} on a tile, and {function.dtype} without data")
        if function.transcript is not None and transcript.entries not in (function.transcript, self.alike):
            # Compiled code shows no functions, so ask again on blanks.
            if trace(call, rows, self.weights, as_given=True).transcript != function.transcript:
                raise Untileable(
                    "its ops depend on the number of tokens, on a weight's identity, or on changed state"
                )
            self.alike = transcript.entries
        return output

    @interruptible
    def _run_compiled(self, rows: Sequence[Tensor], graph: _TileGraph, *, is_read: bool) -> Tensor | None:
        """None if the tile has yet to run."""
        call = self.call
        # A tile whose graph is let go should write nothing for it.
        graph_call = GraphCall(call.region, "none" if torch.is_grad_enabled() else "full")
        finish = None if is_read else _unread
        with call.region.lock_for(call.module), Undo() as undo, graph.hooks():
            args, kwargs, _ = call.enter(rows, self.weights, undo)
            try:
                if (
                    obstacle := "its tiles share a dropout mask"
                    if self.masks
                    else obstacle_in(call.region, call.module, rows)
                ):
                    raise NotCompiled(obstacle)
                return graph_call.call(call.module, call.forward, args, kwargs, finish=finish, dynamic=False)
            except NotCompiled as cause:
                call.region.note_uncompiled(str(cause))
        return None

    def _backward_tile(self, places: slice, cotangent: Tensor, sums: GradientSums, on_save: Any) -> None:
        rows = self.input_rows(places)
        leaves = self.leaves(rows)
        with ReplayOf(self.call.region), torch.enable_grad():
            # An edge, so that the result's memory is free during its backward.
            edge = torch.autograd.graph.get_gradient_edge(self.run(rows, places, on_save, is_read=False))
        found = list(torch.autograd.grad([edge], list(leaves.values()), [cotangent], allow_unused=True))
        for number in reversed(leaves):
            if (gradient := found.pop()) is not None:
                self.add_gradient(sums, number, places, gradient)
