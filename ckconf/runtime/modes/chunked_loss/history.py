"""The user's own calls on a head's output, kept so that they can be made again on the whole tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.tensors import version_of
from ckconf.runtime.modes.chunked_loss.head import Head, stale
from ckconf.runtime.modes.tiling.call import without_autocast_cache
from ckconf.runtime.modes.tiling.gradients import Fill, gradients_with_graph
from ckconf.runtime.replay.settings import OpSettings
from ckconf.runtime.undo import Undo


class Provenance:
    """How to compute a whole tensor."""

    def replay(self, known: dict["Provenance", Any]) -> Any:
        """Tensors that are replayed with one `known` share memory as the user's would have."""
        if self not in known:
            known[self] = self._compute(known)
        return known[self]

    def _compute(self, known: dict["Provenance", Any]) -> Any:
        raise NotImplementedError


class Origin(Provenance):
    """A tensor whose gradient goes to a placeholder. It keeps a head's `inlet` alive."""

    def __init__(self, place: Tensor, compute: Callable[[], Tensor], inlet: Tensor | None = None) -> None:
        self._place, self._values, self._inlet = place, compute, inlet

    def _compute(self, known: dict[Provenance, Any]) -> Any:
        return Fill.apply(self._place, self._values)


class Invocation(Provenance):
    """A function of tensors, of which those that are not computed are given as their histories."""

    def __init__(self, head: Head, function: Callable[..., Any], args: Any, kwargs: Any, copies: Any) -> None:
        self._copies = copies  # they keep its large operands as they were
        self._head, self._function, self._arguments = head, function, (args, kwargs)
        self._settings, self._has_graph = OpSettings(), torch.is_grad_enabled()
        self._operands = list(find(self._arguments, (Tensor, Provenance)))
        self._versions = [version_of(each) for each in self._operands if isinstance(each, Tensor)]

    def gradients(self, cotangent: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """The whole gradient of each operand."""
        tensors = self._tensors({})
        if not torch.is_grad_enabled():
            tensors = [each.detach().requires_grad_(need) for each, need in zip(tensors, needed, strict=True)]
        return gradients_with_graph(
            lambda aliases: next(find(self._run(aliases), Tensor)), tensors, cotangent
        )

    def _compute(self, known: dict[Provenance, Any]) -> Any:
        tensors = self._tensors(known)
        with torch.set_grad_enabled(self._has_graph and torch.is_grad_enabled()):
            return self._run(tensors)

    def _tensors(self, known: dict[Provenance, Any]) -> list[Tensor]:
        if self._versions != [version_of(each) for each in self._operands if isinstance(each, Tensor)]:
            raise stale(self._head.region, "a tensor that it was combined with")
        return [each.replay(known) if isinstance(each, Provenance) else each for each in self._operands]

    def _run(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        args, kwargs = replace(self._arguments, (Tensor, Provenance), lambda _: next(remaining))
        with Undo() as undo:
            self._settings.restore(undo)
            without_autocast_cache(undo)
            return self._function(*args, **kwargs)


def find(value: Any, kinds: Any) -> Iterator[Any]:
    """What is of those kinds among nested arguments, in order."""
    if isinstance(value, kinds):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find(item, kinds)


def replace(value: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """The nested arguments with `function` of each that `find` finds."""
    if isinstance(value, kinds):
        return function(value)
    if next(find(value, kinds), None) is None:
        return value
    if isinstance(value, dict):
        return {key: replace(item, kinds, function) for key, item in value.items()}
    items = [replace(item, kinds, function) for item in value]
    return items if isinstance(value, list) else tuple(items)
