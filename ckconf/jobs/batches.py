"""The tensors inside a batch of any shape."""

import copy
import dataclasses
import statistics
from collections.abc import Callable, MutableMapping

from torch import Tensor

from ckconf.jobs.workload import Batch


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """A new batch of the same types. To torch's pytrees a tokenizer's output or a dataclass is a leaf."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, value in batch.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(
            batch, **{name: map_tensors(function, getattr(batch, name)) for name in fields}
        )
    return batch


def tensors_of(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def bytes_of(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(batch))


def rows_of(batch: Batch) -> int:
    """The number of examples: the length that most of the tensors have."""
    return statistics.mode([len(tensor) for tensor in tensors_of(batch) if tensor.ndim] or [1])


def resized(batch: Batch, rows: int) -> Batch:
    """The first `rows` examples."""
    given = rows_of(batch)
    if rows == given:
        return batch
    return map_tensors(
        lambda tensor: tensor[:rows] if tensor.ndim and len(tensor) == given else tensor, batch
    )
