"""TRL's Triton kernel for log-probabilities and entropy, which it uses on a GPU, run tile by tile.

It is inside a custom `Function`, and torch lets no tensor subclass stand in for one of those.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckconf.runtime.modes.chunked_loss.expression import Apply
from ckconf.runtime.modes.chunked_loss.logits import Logits
from ckconf.runtime.modes.chunked_loss.use import Use, require

_NAME = "_fused_logprob_entropy"


class ByRows:
    """Stands in for TRL's function. Any tensor but a stand-in goes straight to that."""

    def __init__(self, fused: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._fused = fused

    def __call__(self, logits: Tensor, index: Tensor, **options: Any) -> tuple[Tensor, ...]:
        if not isinstance(logits, Logits) or options.keys() - {"temperature", "row_mask"}:
            return self._fused(logits, index, **options)
        mask = options.get("row_mask")
        columns = [None if each is None else each.unsqueeze(-1) for each in (index, mask)]
        temperature = options.get("temperature", 1.0)
        arguments = logits, *columns, temperature, self._fused
        both = Logits.__torch_function__(log_probs_and_entropy, (Logits,), arguments)
        return tuple(each.clone() for each in both.unbind(-1))


def log_probs_and_entropy(logits: Tensor, index: Tensor, mask: Any, temperature: float, fused: Any) -> Tensor:
    """Side by side, since a reduction takes the gradient of one result."""
    mask = None if mask is None else mask[..., 0]
    return torch.stack(fused(logits, index[..., 0], temperature=temperature, row_mask=mask), -1)


def reduce(use: Use, logits: Tensor, index: Tensor, mask: Any, temperature: float, fused: Any) -> Tensor:
    require(logits is use.first and use.source.axis == logits.ndim - 1)
    columns = [use.node_of(each, columns=1) for each in (index, mask)]
    return use.reduced(Apply(log_probs_and_entropy, use.node_of(logits), *columns, temperature, fused))[0]


def adapt() -> None:
    utilities = sys.modules.get("trl.trainer.utils")
    if callable(fused := getattr(utilities, _NAME, None)) and not isinstance(fused, ByRows):
        setattr(utilities, _NAME, ByRows(fused))
