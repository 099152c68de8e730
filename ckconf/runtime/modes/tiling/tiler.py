"""Runs a module tile by tile, forward and backward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import LeanDispatchMode
from ckconf.graph.ops import facts_of
from ckconf.runtime.modes.tiling.call import ModuleCall
from ckconf.runtime.modes.tiling.dropout import Dropout, GivenMasks
from ckconf.runtime.modes.tiling.gradients import GradientSums, gradients_with_graph, private_graph
from ckconf.runtime.modes.tiling.row_tracker import Product
from ckconf.runtime.modes.tiling.rows import Places, put_rows, row_count, take_rows, tiles
from ckconf.runtime.region import Region, ReplayOf


@dataclass(frozen=True)
class RowFunction:
    """What is known of a module that treats each row by itself."""

    width: int
    dtype: torch.dtype
    device: torch.device  # not the input's, where a hook of accelerate moves that to the weights
    trained: tuple[int, ...]  # the places of the weights that get a gradient
    dropouts: tuple[Dropout, ...] = ()
    unread: Mapping[int, Product] = field(default_factory=dict)  # matmuls whose results backward never reads


class _Skipping(LeanDispatchMode):
    """Gives zeros for some matmuls. Their nodes are still made, and give the right gradients."""

    def __init__(self, skipped: Mapping[int, Product]) -> None:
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


@dataclass
class Tiler:
    """One call of a module. Gradients are numbered by the inputs, and then by the trained weights."""

    region: Region
    call: ModuleCall
    function: RowFunction
    size: int  # the rows in a tile
    inputs: Sequence[Tensor]
    masks: Sequence[Tensor] | None  # for each dropout; None keeps every element
    weights: Mapping[int, Tensor]  # stand-ins, by place among the call's weights

    def input_rows(self, places: Places) -> list[Tensor]:
        return [self.call.shaped(take_rows(tensor.detach(), places)) for tensor in self.inputs]

    def run(self, rows: Sequence[Tensor], places: Places, *, for_backward: bool = False) -> Tensor:
        """The module's result as a matrix. `for_backward`, only its graph is right, and not its values."""
        modes: list[Any] = []
        if self.function.dropouts:
            masks = self.masks and [take_rows(mask, places) for mask in self.masks]
            modes.append(GivenMasks(row_count(rows[0]), masks))
        if for_backward and self.function.unread:
            modes.append(_Skipping(self.function.unread))
        return self.call.run(rows, self.weights, *modes).reshape(-1, self.function.width)

    def forward(self) -> Tensor:
        first, function = self.inputs[0], self.function
        output = first.new_empty(
            (*first.shape[:-1], function.width), dtype=function.dtype, device=function.device
        )
        with torch.no_grad():
            for places in tiles(row_count(first), self.size, has_values=self.call.has_values):
                put_rows(output, places, self.run(self.input_rows(places), places))
        return output

    def backward(self, cotangent: Tensor, needed: Sequence[bool], sums: GradientSums) -> None:
        for places in tiles(row_count(cotangent), self.size, has_values=self.call.has_values):
            self._backward_tile(places, take_rows(cotangent, places), needed, sums)

    def leaves(self, rows: Sequence[Tensor], needed: Sequence[bool]) -> dict[int, Tensor]:
        """What to differentiate a tile by, under the numbers of the gradients."""
        tensors = [*rows, *(self.weights[place] for place in self.function.trained)]
        return {number: tensor.requires_grad_() for number, tensor in enumerate(tensors) if needed[number]}

    def add_gradient(self, sums: GradientSums, number: int, places: Places, gradient: Tensor) -> None:
        if number < len(self.inputs):
            sums.add_rows(number, self.inputs[number], places, gradient.contiguous())
        else:
            sums.add(number, gradient)

    def differentiable_gradients(self, tensors: Sequence[Tensor], cotangent: Tensor) -> list[Tensor | None]:
        """For `create_graph`, which needs the whole call's graph. `tensors` are the real ones, in order."""
        self.region.notify("runs whole in a backward with create_graph=True, which saves nothing there")
        count = len(self.inputs)

        def whole(aliases: list[Tensor]) -> Tensor:
            weights = {**self.weights, **dict(zip(self.function.trained, aliases[count:], strict=True))}
            return self.call.run(aliases[:count], weights, GivenMasks(row_count(cotangent), self.masks))

        return gradients_with_graph(whole, tensors, cotangent)

    def _backward_tile(self, places: slice, cotangent: Tensor, needed: Sequence[bool], sums: Any) -> None:
        rows = self.input_rows(places)
        leaves = self.leaves(rows, needed)
        with ReplayOf(self.region), torch.enable_grad(), private_graph():
            # An edge, so that the result's memory is free during its backward.
            output = self.run(rows, places, for_backward=True)
            if not output.requires_grad:
                return
            edge = torch.autograd.graph.get_gradient_edge(output)
            del output
        found = list(torch.autograd.grad([edge], list(leaves.values()), [cotangent], allow_unused=True))
        for number in reversed(leaves):
            if (gradient := found.pop()) is not None:
                self.add_gradient(sums, number, places, gradient)
