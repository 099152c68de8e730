"""What every kind of model gives the verbs: a model, its loss and its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ckconf.jobs.settings import SettingsError

Batch = Any

_MOST_BLOCKS = 4096


class Data(Protocol):
    @property
    def description(self) -> str: ...

    def sample(self) -> Batch:
        """A batch with the shapes and types of the real ones. Reads no data where it can do without."""

    def batches(self, rank: int, world_size: int) -> Iterator[Batch]:
        """This rank's batches, without end. Between them the ranks see what one larger batch would hold."""


class Workload(ABC):
    name: str
    data: Data
    uses_every_parameter = False  # where that is certain, DDP need not search for unused ones

    @abstractmethod
    def build(self, dtype: torch.dtype) -> nn.Module:
        """The model with its weights, on the CPU."""

    def build_unquantized(self, dtype: torch.dtype) -> nn.Module:
        """For merging adapters, whose small updates quantized weights would round away."""
        return self.build(dtype)

    def outline(self, dtype: torch.dtype) -> nn.Module:
        """A model of the same shape, which holds no memory if that can be helped."""
        return without_weights(lambda: self.build(dtype))

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...


class ImageClassifier(Workload):
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        output = model(batch["pixel_values"])
        # GoogLeNet and Inception also give the logits of their auxiliary heads.
        heads = output if isinstance(output, tuple) else (output,)
        losses = [
            nn.functional.cross_entropy(logits, batch["labels"]) for logits in heads if logits is not None
        ]
        return sum(losses[1:], start=losses[0])


def require_buildable(key: str, blocks: int) -> None:
    """Even without weights, a model of a mistyped depth would take minutes and gigabytes to build."""
    if blocks > _MOST_BLOCKS:
        raise SettingsError(f"{key}: {blocks:,} blocks are more than the limit of {_MOST_BLOCKS:,}.")


def without_weights(create: Callable[[], nn.Module]) -> nn.Module:
    """Create a model on the meta device."""
    try:
        with torch.device("meta"):
            return create()
    except (NotImplementedError, RuntimeError):
        # Some constructors read a tensor's values (RegNet's widths), which a meta tensor hasn't got.
        return create().to("meta")
