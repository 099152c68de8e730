"""A training step as the user describes it, and the one way in which ckconf runs it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory.results import Phase
from ckconf.memory.state import Holdings, clear_gradients


@dataclass(frozen=True)
class Step:
    """One training step: `accumulate` forwards and backwards on `batch`, then the optimizer if any.

    `loss(model, batch)` runs the model and returns a scalar. `optimizer` is called on the trainable
    parameters, as `torch.optim.AdamW` can be. `autocast` is the dtype of a mixed-precision forward.
    """

    batch: Any = field(repr=False)
    loss: Callable[[Any, Any], torch.Tensor]
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    autocast: torch.dtype | None = None
    accumulate: int = 1

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise CkconfError(f"Step: loss must be a function of (model, batch), not {_kind(self.loss)}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise CkconfError(
                f"Step: optimizer must be a callable on parameters, not {_kind(self.optimizer)}. "
                "Try torch.optim.AdamW, or lambda params: torch.optim.SGD(params, lr=0.1)."
            )
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise CkconfError(
                f"Step: autocast must be torch.bfloat16, torch.float16 or None, not {self.autocast!r}."
            )
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise CkconfError(f"Step: accumulate must be a whole number from 1 up, not {self.accumulate!r}.")


def check_arguments(model: object, step: object) -> None:
    if not isinstance(model, nn.Module):
        raise CkconfError(f"model must be a torch.nn.Module, not {_kind(model)}.")
    if not isinstance(step, Step):
        raise CkconfError(f"step must be a ckconf.Step(batch, loss), not {_kind(step)}.")
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise CkconfError("The model has lazy parameters, which have no size yet. Run one forward first.")


def device_of(model: nn.Module, batch: Any = None) -> torch.device:
    """The device that a step runs on: an accelerator if any tensor is on one, else the CPU, else meta."""
    tensors = [*model.parameters(), *model.buffers()] or Holdings(batch).tensors
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    return min(devices, key=lambda d: (d.type == "meta", d.type == "cpu"), default=torch.device("cpu"))


def build_optimizer(model: nn.Module, step: Step) -> torch.optim.Optimizer | None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return step.optimizer(trainable) if step.optimizer and trainable else None


def run_step(
    model: nn.Module,
    step: Step,
    optimizer: torch.optim.Optimizer | None = None,
    mark: Callable[[Phase], None] = lambda phase: None,
) -> torch.Tensor:
    """Runs the step from `None` gradients, leaves the new ones in place, and returns the last loss.

    `mark` is told of each phase as it begins.
    """
    batch = Holdings(step.batch)
    clear_gradients(model, step.batch)
    device = device_of(model, step.batch)
    for _ in range(step.accumulate):
        try:
            mark("forward")
            precision = torch.autocast(device.type, step.autocast) if step.autocast else nullcontext()
            with torch.enable_grad():
                with precision:
                    loss = _checked(step.loss(model, step.batch))
                mark("backward")
                (loss / step.accumulate if step.accumulate > 1 else loss).backward()
            loss = loss.detach()
        finally:
            batch.put_back()  # a loss function may pop its labels
    if optimizer is not None:
        mark("optimizer")
        optimizer.step()
    return loss


def _checked(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else _kind(loss)
        raise CkconfError(f"Step: loss(model, batch) must return a tensor of one element, not {found}.")
    if not loss.requires_grad:
        raise CkconfError(
            "Step: the loss needs no gradient, so there is no backward. "
            "Is every parameter frozen, or the loss detached?"
        )
    return loss


def _kind(value: object) -> str:
    return "None" if value is None else f"an instance of {type(value).__name__}"
