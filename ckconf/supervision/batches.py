"""How large a batch is, and the step that stands for a trainer's loss where its code is out of reach."""

import copy
import math
import re
from collections import Counter, UserDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory import Step
from ckconf.memory.state import Holdings, leaves_of, nodes_behind

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
LAST_OUTPUT = ...  # as a call's first argument: what the call before it returned
_PLACES = 8  # a sequence's later members are taken together, since a batch may have any number of images
_CHOICE = re.compile(r"[A-Za-z_]{1,32}")  # and not a prompt, a path or an example's number
_SUBTRACTED_AS = {  # torch cannot subtract most of the unsigned types
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8), torch.int8),
    **dict.fromkeys((torch.uint16, torch.int16), torch.int16),
    **dict.fromkeys((torch.uint32, torch.int32), torch.int32),
    **dict.fromkeys((torch.uint64, torch.int64), torch.int64),
}


class SkippedBatch(CkconfError):
    """Raised by a step's loss where the trainer would not train on the batch."""


@dataclass(frozen=True)
class CallLoss:
    """Calls each module on its part of the batch, and sums the losses that they return, or stand-ins.

    A stand-in holds nothing. With `as_cross_entropy` it holds what a cross-entropy of the last output would,
    and that output is held too, as a loop's variable would hold it.
    """

    modules: Sequence[nn.Module]
    as_cross_entropy: bool = False

    @property
    def remedy(self) -> str:
        is_in_doubt = torch.is_grad_enabled() and not any(each.training for each in self.modules)
        return (
            " The model is in eval mode. If no backward follows, call it under torch.no_grad()." * is_in_doubt
        )

    def __call__(self, model: nn.Module, calls: Sequence[Arguments]) -> Any:
        losses: list[torch.Tensor] = []
        fed: list[Any] = []
        for count, (module, (args, kwargs)) in enumerate(zip(self.modules, calls, strict=True), start=1):
            output = module(fed.pop(), *args[1:], **kwargs) if fed else module(*args, **kwargs)
            if count < len(calls) and (following := calls[count][0]) and following[0] is LAST_OUTPUT:
                fed.append(output)
            else:
                losses += _loss_of(output, self.as_cross_entropy and count == len(calls))
            held = output if self.as_cross_entropy and count == len(calls) else None
            del output
        if not losses and torch.is_grad_enabled():
            raise SkippedBatch
        loss = sum((each.to(losses[0].device) for each in losses[1:]), start=losses[0]) if losses else None
        return (loss, held) if self.as_cross_entropy else loss


def _loss_of(output: Any, as_cross_entropy: bool) -> list[torch.Tensor]:
    """Empty if no gradient would flow."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [each for each in Holdings(output if loss is None else loss).tensors if each.requires_grad]
    if not (tensors and torch.is_grad_enabled()):
        return []
    first, *rest = _ends(tensors)
    if loss is None and first.numel() > 1 and as_cross_entropy:
        rows = first.reshape(-1, first.shape[-1])
        first = nn.functional.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.long))
    return [each.mean() for each in (first, *rest)]


def _ends(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that no other was computed from, so that a backward from them reaches all. Scalars come last."""
    if len(tensors) == 1:
        return tensors
    behind = nodes_behind(tensors)
    if tensors[0].numel() == 1 and leaves_of(nodes_behind(tensors[:1])) >= leaves_of(behind):
        return tensors[:1]  # a tuple that starts with its loss
    ends = [each for each in tensors if each.grad_fn is not None and each.grad_fn not in behind]
    return sorted(ends or tensors, key=lambda each: each.numel() == 1)


@dataclass(frozen=True)
class Extents:
    """What decides a step's memory. Only steps of one `kind` can be compared by their `sizes`."""

    kind: Hashable
    sizes: Mapping[Hashable, int]  # the data's elements and dimensions, and each count among the arguments
    idle_bytes: int = field(
        default=0, compare=False
    )  # gradients and optimizer state that only wait meanwhile
    setup: int = field(default=0, compare=False)  # as `Training.setup` gives it

    @classmethod
    def of(cls, step: Step, idle_bytes: int = 0, setup: int = 0) -> Self:
        held = _Data(step.batch)
        sizes: Counter[Hashable] = Counter()
        for place, elements, shape in held.shapes():
            sizes[place] += elements
            for dimension, length in enumerate(shape):
                sizes[place, dimension] = max(sizes[place, dimension], length)
        choices: set[Hashable] = set()
        for name, value in _arguments_of(step):
            if type(value) is int and value > 0:  # it may count the steps, so only a doubling is a change
                sizes[name] = 1 << (value - 1).bit_length()
            elif type(value) in (int, float):
                choices.add((name, (value > 0) - (value < 0)))
            elif isinstance(value, bool | Enum | torch.dtype) or (
                type(value) is str and _CHOICE.fullmatch(value)
            ):
                choices.add((name, value))
        called = tuple(map(id, step.loss.modules)) if isinstance(step.loss, CallLoss) else ()
        passes = step.accumulate > 1, step.needs_lead_in
        kind = (
            step.gradients,
            passes,
            called,
            getattr(step.loss, "code_path", None),  # where a trainer has several for batches that are alike
            frozenset(sizes),
            frozenset(choices),
            _regular_rows(held.tensors),
        )
        return cls(kind, sizes, idle_bytes, setup)

    def growth(self, known: "Extents") -> float:
        """The most by which any size is larger than in `known`, as a factor from 1 up."""
        if self.kind != known.kind or self.setup != known.setup:
            return math.inf
        return max([1.0, *(size / max(known.sizes[key], 1) for key, size in self.sizes.items())])


class _Data(Holdings):
    """A batch's tensors, and what a step may make tensors of: arrays, texts and lists of numbers."""

    largest_array_bytes = -1  # nothing is put back

    def __init__(self, batch: Any) -> None:
        self._arrays: list[tuple[Hashable, Any]] = []
        self._rows: defaultdict[Hashable, list[int]] = defaultdict(list)  # their lengths
        super().__init__((batch,))

    def shapes(self) -> Iterator[tuple[Hashable, int, Sequence[int]]]:
        """The place, elements and dimensions of each. Rows count as if padded to the longest."""
        for tensor, path, *_ in self.found:
            shape = () if tensor.is_nested else tensor.shape
            yield (_place(path), tensor.dtype, tensor.ndim), tensor.numel(), shape
        for path, array in self._arrays:
            yield (_place(path), array.dtype.name, array.ndim), array.size, array.shape
        for place, lengths in self._rows.items():
            yield (place, "rows"), len(lengths) * max(lengths), (len(lengths), max(lengths))

    def _queue(self, items: Iterable[tuple[Any, Any]], path: Hashable, is_state: bool, depth: int) -> bool:
        entries = []
        for key, value in islice(items, self.most_items):
            if issubclass(type(value), np.ndarray) and value.dtype.kind in "OSTU":  # objects or texts
                value = value.tolist()
            if issubclass(kind := type(value), np.ndarray):
                self._arrays.append(((path, key), value))
            elif issubclass(kind, str | bytes) or (
                kind in (list, tuple) and value and all(type(each) in (int, float, bool) for each in value)
            ):
                self._rows[_place(_without_last_index((path, key)))].append(len(value))
            else:
                entries.append((key, value))
        return super()._queue(entries, path, is_state, depth)


def _without_last_index(path: Any) -> Hashable:
    """That index numbers the examples, whose order says nothing of the step's memory."""
    if type(path) is not tuple:
        return path
    return path[0] if type(path[1]) is int else (_without_last_index(path[0]), path[1])


def _place(path: Any) -> Hashable:
    """Of a tensor in its batch. Sources that are shorter make no room for targets that are longer."""
    if type(path) is tuple:
        return tuple(map(_place, path))
    return min(path, _PLACES) if type(path) is int else path if isinstance(path, str) else None


def _arguments_of(step: Step) -> Iterator[tuple[Hashable, Any]]:
    """The calls' arguments or the batch's entries, with those of mappings in them. A list's are data."""
    pending: list[tuple[tuple[Any, ...], Any]]
    if isinstance(step.loss, CallLoss):
        pending = [((n,), dict(enumerate(args)) | kwargs) for n, (args, kwargs) in enumerate(step.batch)]
    else:
        parts = step.batch[:_PLACES] if type(step.batch) in (list, tuple) else [step.batch]
        pending = [((n,), each) for n, each in enumerate(parts) if isinstance(each, Mapping)]
    for name, value in pending:
        if not isinstance(value, Mapping):
            yield name, value
        elif len(name) <= 2:
            pending += [((*name, key), each) for key, each in value.items() if isinstance(key, str | int)]


def elements_of(batch: Any) -> int:
    return sum(elements for _, elements, _ in _Data(batch).shapes())


def _regular_rows(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """How many of the integer tensors have rows that are constant, and how many have rows that count up.

    A model builds a mask of length x length only if its mask has padding, or its positions start again.
    """
    found = []
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_plain and tensor.ndim == 2 and tensor.dtype in _SUBTRACTED_AS:
            steps = tensor.view(_SUBTRACTED_AS[tensor.dtype]).diff()
            found.append(torch.stack([(steps == 0).all(), (steps == 1).all()]))
    return tuple(torch.stack([each.to(found[0].device) for each in found]).sum(0).tolist()) if found else ()


def without_floats(value: Any) -> Any:
    """The same arguments with meta tensors for images and activations, whose memory must not be held."""
    if type(value) in (list, tuple):
        return type(value)(map(without_floats, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(without_floats, value))
    if type(value) is dict:
        return {key: without_floats(item) for key, item in value.items()}
    if isinstance(value, UserDict):  # as transformers' batches are
        (value := copy.copy(value)).data = without_floats(value.data)
    if type(value) is torch.Tensor and value.is_floating_point() and value.ndim > 1 and not value.is_nested:
        return torch.empty_like(value, device="meta", requires_grad=value.requires_grad)
    return value
