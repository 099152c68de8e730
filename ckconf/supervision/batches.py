"""How large a batch is, and the step that stands for a trainer's loss where its code is out of reach."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory import Step
from ckconf.memory.state import Holdings

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class SkippedBatch(CkconfError):
    """Raised by a step's loss where the trainer would not train on the batch."""


@dataclass(frozen=True)
class CallLoss:
    """Calls each module on its part of the batch, and sums the losses that they return, or stand-ins.

    A stand-in holds nothing, or with `as_cross_entropy`, what a cross-entropy of the last output would.
    """

    modules: Sequence[nn.Module]
    as_cross_entropy: bool = False

    def __call__(self, model: nn.Module, calls: Sequence[Arguments]) -> torch.Tensor | None:
        losses = []
        for count, (module, (args, kwargs)) in enumerate(zip(self.modules, calls, strict=True), start=1):
            losses += _loss_of(module(*args, **kwargs), self.as_cross_entropy and count == len(calls))
        if not losses and torch.is_grad_enabled():
            raise SkippedBatch
        return sum(losses[1:], start=losses[0]) if losses else None


def _loss_of(output: Any, as_cross_entropy: bool) -> list[torch.Tensor]:
    """Empty if no gradient would flow."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"].mean()
    tensors = [tensor for tensor in Holdings(output).tensors if tensor.requires_grad]
    if not (tensors and torch.is_grad_enabled()):
        return []
    result = next((tensor for tensor in tensors if tensor.numel() == 1), tensors[0])
    if result.numel() > 1 and as_cross_entropy:
        rows = result.reshape(-1, result.shape[-1])
        return [nn.functional.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.long))]
    return [result.mean()]


@dataclass(frozen=True)
class Extents:
    """What decides a step's memory. Only steps of one `kind` can be compared by their `sizes`."""

    kind: Hashable
    sizes: Mapping[Hashable, int]  # for each dtype and rank: the elements, and each dimension's longest

    @classmethod
    def of(cls, step: Step) -> Self:
        tensors = Holdings(step.batch).tensors
        sizes: Counter[Hashable] = Counter()
        for tensor in tensors:
            sizes[tensor.dtype, tensor.ndim] += tensor.numel()
            for dimension, length in enumerate(() if tensor.is_nested else tensor.shape):
                key = tensor.dtype, tensor.ndim, dimension
                sizes[key] = max(sizes[key], length)
        called = tuple(map(id, step.loss.modules)) if isinstance(step.loss, CallLoss) else ()
        kind = step.gradients, called, frozenset(sizes), _regular_rows(tensors)
        return cls(kind, sizes)

    def growth(self, known: "Extents") -> float:
        """The most by which any size is larger than in `known`, as a factor from 1 up."""
        if self.kind != known.kind:
            return math.inf
        return max([1.0, *(size / max(known.sizes[key], 1) for key, size in self.sizes.items())])


def elements_of(batch: Any) -> int:
    return sum(tensor.numel() for tensor in Holdings(batch).tensors)


def _regular_rows(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """How many of the integer tensors have rows that are constant, and how many have rows that count up.

    A model builds a mask of length x length only if its mask has padding, or its positions start again.
    """
    found = []
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_plain and tensor.ndim == 2 and not (tensor.is_floating_point() or tensor.is_complex()):
            steps = (tensor.byte() if tensor.dtype == torch.bool else tensor).diff()
            found.append(torch.stack([(steps == 0).all(), (steps == 1).all()]))
    return tuple(torch.stack([each.to(found[0].device) for each in found]).sum(0).tolist()) if found else ()
