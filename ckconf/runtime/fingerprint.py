"""A cheap digest of a tensor, to tell whether a recomputation gave the first run's values."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.tensors import is_imaginary, is_strided, span_of, was_freed

_SAMPLES = 127
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Relative error put down to a GPU's atomic additions, in single precision and below it.
_NOISE, _HALF_PRECISION_NOISE = 1e-3, 3e-2


@dataclass(frozen=True, slots=True, eq=False)
class Fingerprint:
    checksum: int  # of every bit, but blind to order
    samples: np.ndarray  # sees order, and how large a difference is
    noise: float
    deterministic: bool

    def equals(self, other: "Fingerprint") -> bool:
        return self.checksum == other.checksum and np.array_equal(self.samples, other.samples, equal_nan=True)

    def is_near(self, other: "Fingerprint") -> bool:
        if self.samples.shape != other.samples.shape:
            return False
        # Rounding may tip a value into overflow, which loss scaling expects.
        finite = np.isfinite(self.samples) & np.isfinite(other.samples)
        mine, theirs = self.samples[finite], other.samples[finite]
        return bool(np.linalg.norm(mine - theirs) <= self.noise * np.linalg.norm(mine))


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """Reads the tensor once and allocates next to nothing. None where there are no values to read."""
    if not is_strided(tensor) or is_imaginary(tensor) or tensor.numel() == 0 or was_freed(tensor):
        return None
    with hidden_from_modes():
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        bits = values.view(_INTEGER_OF_WIDTH[values.element_size()])
        checksum = int(bits.sum(dtype=bits.dtype))
        samples = _sample(values).double().tolist()
    return Fingerprint(
        checksum,
        np.array(samples),
        _NOISE if values.element_size() >= 4 else _HALF_PRECISION_NOISE,
        deterministic=tensor.is_cpu,
    )


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    # An odd step does not fall on the same column of every row.
    step = (count // _SAMPLES) | 1
    if span_of(tensor) == count:
        return tensor.as_strided((count,), (1,))[::step].cpu()
    return tensor.take(torch.arange(0, count, step, device=tensor.device)).cpu()


def agree(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Whether two runs computed the same: bitwise on a CPU, to within noise elsewhere."""
    if first is None or second is None:
        return True
    return first.equals(second) if first.deterministic else first.is_near(second)
