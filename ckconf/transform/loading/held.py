"""The weights that have left the device as they arrived, and that no policy has placed yet."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ckconf.errors import BudgetError
from ckconf.policy import format_size
from ckconf.runtime.residency.offloaded import Offloaded, Pager, bring_back
from ckconf.runtime.residency.offloaded.finding import tensors_of


class Holder(Pager):
    """The pager of `loading`."""

    trained_away: Callable[[nn.Module], set[nn.Module]] | None = None


def held_bytes(models: Iterable[nn.Module]) -> int:
    weights = (weight for model in models for weight in model.parameters())
    return sum(part.nbytes for part in {tensor.part for tensor in _held(weights)})


def bring_back_trained(weights: Iterable[Tensor]) -> None:
    """For code that is about to take hold of trained weights, in a way that would not follow them later."""
    held = _held(weight for weight in weights if weight.requires_grad)
    try:
        bring_back(held)
    except torch.OutOfMemoryError:
        size = format_size(sum(part.nbytes for part in {tensor.part for tensor in held}))
        raise BudgetError(
            f"the trained weights, of {size}, do not fit on the device, and `offload_weights` alone moves "
            "only frozen ones. Freeze them and train adapters, or add `offload_optimizer` to the policy."
        ) from None


@cache
def follow_ddp() -> None:
    """DDP's hooks would stay with the offloaded tensors, and so average no gradient after `apply`."""
    register_module_module_registration_hook(_on_child)


def _on_child(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and model is not None:
        asked = {tensor.part.pager.trained_away for tensor in _held(model.parameters())}  # type: ignore[attr-defined]
        away = {w for ask in asked if ask for module in ask(model) for w in module.parameters(recurse=False)}
        bring_back_trained(weight for weight in model.parameters() if weight not in away)


def _held(weights: Iterable[Tensor]) -> list[Offloaded]:
    tensors = (each for weight in weights for each in tensors_of(weight) if isinstance(each, Offloaded))
    return [each for each in tensors if isinstance(each.part.pager, Holder)]
