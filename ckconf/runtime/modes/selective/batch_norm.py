"""Repeats a CPU's batch norm from the statistics that it found, and so skips its two slowest passes."""

from typing import Any

import torch
from torch import Tensor


def has_shortcut(args: Any) -> bool:
    """Whether `normalise` gives this call of `native_batch_norm` to the last bit."""
    tensor, weight, _, _, _, training = args[:6]
    return (
        training
        and tensor.is_cpu
        # Only for dense layouts does the kernel fold weight and spread into one factor.
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
        and weight is not None
        and weight.dtype in (torch.float32, torch.float64)
        and all(part is None or part.is_contiguous() for part in args[1:5])
    )


def normalise(
    tensor: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, inverse_spread: Tensor
) -> Tensor:
    scale, unit_variance = inverse_spread * weight, torch.ones_like(mean)
    return torch.native_batch_norm(tensor, scale, bias, mean, unit_variance, False, 0.0, 0.0)[0]
