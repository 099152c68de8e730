"""Fingerprints of all that one run saved and returned, to hold against another run's."""

from typing import Any, NamedTuple

from torch import Tensor

from ckconf._torch.autograd import next_node_number
from ckconf.runtime.fingerprint import Fingerprint, agree, fingerprint
from ckconf.runtime.tensors import alias, tensors_in


class _Mark(NamedTuple):
    contents: Fingerprint | None
    needs_grad: bool


class Trail:
    def __init__(self) -> None:
        self._saved: list[_Mark] = []
        self._outputs: list[Fingerprint | None] = []
        self._pending: list[tuple[Tensor, bool]] = []
        self._node = -1

    def add(self, tensor: Tensor) -> None:
        # An op may save a tensor before filling it, so each is read only once the next op has begun.
        if self._node != (node := next_node_number()):
            self._node = node
            self._read_pending()
        self._pending.append((alias(tensor), tensor.requires_grad))

    def finish(self, output: Any) -> None:
        self._read_pending()
        self._outputs = [fingerprint(tensor) for tensor in tensors_in(output)]

    def difference(self, other: "Trail", *, outputs_matter: bool) -> str | None:
        """What differs between two runs, in words."""
        if len(self._saved) != len(other._saved):
            return f"it saved {len(self._saved)} tensors for backward, and {len(other._saved)} when run again"
        same_output = len(self._outputs) == len(other._outputs) and all(
            map(agree, self._outputs, other._outputs)
        )
        for place, (mine, theirs) in enumerate(zip(self._saved, other._saved, strict=True)):
            # Kernels save scratch space that they never initialise. That neither needs a gradient
            # nor changes the output.
            if (mine.needs_grad or not same_output) and not agree(mine.contents, theirs.contents):
                return (
                    f"saved tensor {place + 1} of {len(self._saved)} had other values when it was run again"
                )
        if outputs_matter and not same_output:
            return "its output had other values when it was run again"
        return None

    def _read_pending(self) -> None:
        self._saved += [_Mark(fingerprint(tensor), needs_grad) for tensor, needs_grad in self._pending]
        self._pending.clear()
