"""Gradients that are gathered tile by tile, and reach autograd once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.autograd import outside_batched_backward, saved_tensor_hooks
from ckconf._torch.tensors import has_storage
from ckconf.runtime.modes.tiling.rows import Places, as_index
from ckconf.runtime.offload.stores import fakes_are_cuda
from ckconf.runtime.tensors import alias, is_shape_only


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are kept."""
    return torch.promote_types(dtype, torch.float32)


def needs_loss_scale(dtype: torch.dtype) -> bool:
    """Whether its range is too narrow for a gradient that has not been scaled, as float16's is."""
    return dtype.is_floating_point and dtype.itemsize <= 2 and dtype != torch.bfloat16


def _widens_products(matrix: Tensor) -> bool:
    """Whether a matmul can add its product to a float32 sum. cuBLAS's can, from Ampere on."""
    if matrix.dtype not in (torch.float16, torch.bfloat16):
        return False
    if not matrix.is_cuda:
        return is_shape_only(matrix) and fakes_are_cuda.get()
    return torch.version.hip is None and torch.cuda.get_device_capability(matrix.device) >= (8, 0)


class GradientSums(dict[int, Tensor]):
    """The gradients so far of some tensors, by their numbers."""

    is_reached = False  # by a loss over no rows, which gives zeros and not None

    def add(self, place: int, gradient: Tensor) -> None:
        if place in self:
            self[place].add_(gradient)
        else:
            self[place] = gradient.to(wide(gradient.dtype), copy=True)

    def add_product(self, place: int, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, if possible with no temporary of its size."""
        if _widens_products(left):
            if place not in self:
                self[place] = left.new_zeros((len(left), right.shape[1]), dtype=torch.float32)
            torch.addmm(self[place], left, right, out_dtype=torch.float32, out=self[place])
        elif place not in self:
            self[place] = torch.mm(left, right).to(wide(left.dtype))
        elif self[place].dtype == left.dtype:
            torch.addmm(self[place], left, right, out=self[place])
        else:
            self[place].add_(torch.mm(left, right))

    def add_rows(self, place: int, like: Tensor, places: Places, gradient: Tensor) -> None:
        if place not in self:
            self[place] = like.new_zeros(like.shape)
        matrix, index = self[place].view(-1, like.shape[-1]), as_index(places, like.device)
        if isinstance(index, slice):
            matrix[index].add_(gradient.view(-1, like.shape[-1]))
        else:
            matrix.index_add_(0, index, gradient.view(-1, like.shape[-1]).to(like.dtype))

    def cloned(self) -> "GradientSums":
        other = GradientSums({place: each.clone() for place, each in self.items()})
        other.is_reached = self.is_reached
        return other

    def absorb(self, other: "GradientSums") -> None:
        """Add the other's sums to these, and empty it."""
        while other:
            place, gradient = other.popitem()
            self[place] = self[place].add_(gradient) if place in self else gradient

    def hand_over(self, tensors: Mapping[int, Tensor]) -> list[Tensor | None]:
        """The gradient of each tensor in its own dtype. Each sum is let go as it is cast."""
        missing = torch.zeros_like if self.is_reached else lambda tensor: None
        return [self.pop(place).to(t.dtype) if place in self else missing(t) for place, t in tensors.items()]


def private_graph() -> AbstractContextManager[Any]:
    """For a tile's graph, which is used at once: the saved-tensor hooks around it must not see it."""
    if saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(alias, lambda tensor: tensor)


def needs_whole_graph(cotangent: Tensor) -> bool:
    """Whether this backward has `create_graph` or `is_grads_batched`, which sums in place cannot serve."""
    return torch.is_grad_enabled() or not has_storage(cotangent)


def gradients_with_graph(
    function: Callable[[list[Tensor]], Tensor], tensors: Sequence[Tensor], cotangent: Tensor
) -> list[Tensor | None]:
    """The gradients of `function(tensors)`, run whole. They can be differentiated if gradients are on."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), outside_batched_backward():
        # Aliases, so that the tensors' own hooks do not fire.
        aliases = [tensor.view_as(tensor) if tensor.requires_grad else tensor for tensor in tensors]
        output = function(aliases)
    wanted = [tensor for tensor in aliases if tensor.requires_grad]
    if not (wanted and output.requires_grad):
        return [None] * len(tensors)
    found = iter(
        torch.autograd.grad(output, wanted, cotangent, create_graph=differentiable, allow_unused=True)
    )
    return [next(found) if tensor.requires_grad else None for tensor in aliases]


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of one element that has a result's place in the graph, before the result is computed."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class Fill(torch.autograd.Function):
    """Gives `compute()` the place of a placeholder. Its node also leads to `others`, which get nothing."""

    @staticmethod
    def forward(ctx: Any, place: Tensor, compute: Callable[[], Tensor], *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
