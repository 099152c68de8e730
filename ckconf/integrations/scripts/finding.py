"""Which of a script's modules are its models."""

import gc
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from ckconf.errors import CkconfError
from ckconf.memory.stacks import unfollowed_stack
from ckconf.memory.tracing.copier import is_copy
from ckconf.transform import find_blocks


def trained_by(optimizers: Sequence[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}


def trained_through_copies(called: nn.Module, optimizers: Sequence[Optimizer]) -> set[int]:
    """The module's weights if an optimizer has flat or wider copies in their place, as under DeepSpeed."""
    weights = [each for each in called.parameters() if each.requires_grad]
    found = set(map(id, weights))
    if not found or found & (trained := trained_by(optimizers)):
        return set()
    if unfollowed_stack([called]) == "DeepSpeed":
        return found
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    is_alike = _elements(weights) == _elements(each for group in groups for each in group["params"])
    # Or the optimizer's are a twin's.
    return found if is_alike and not any(share_of(root, trained) for root in live_roots()) else set()


def _elements(weights: Iterable[nn.Parameter]) -> int:
    return sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))


def share_of(module: nn.Module, trained: set[int]) -> set[int]:
    return trained.intersection(map(id, module.parameters()))


def is_frozen(module: nn.Module) -> bool:
    """Whether it has weights, of which none trains."""
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def holds(module: nn.Module, inner: nn.Module) -> bool:
    return any(each is inner for each in module.modules())


def is_a_piece(called: nn.Module, model: nn.Module) -> bool:
    """Whether the model has blocks outside `called`."""
    return not set(called.modules()).issuperset(find_blocks(model).values())


def live_modules() -> list[nn.Module]:
    gc.collect()
    # By type, since `isinstance` would ask lazy proxies for their class. Some modules are still being built.
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [each for each in modules if "training" in vars(each) and not is_copy(each)]


def live_roots() -> list[nn.Module]:
    modules = live_modules()
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def model_around(called: nn.Module, roots: Sequence[nn.Module], trained: set[int]) -> nn.Module:
    """The smallest module that has `called` in it and all that trains under its root, or a frozen root."""
    holders = []
    for root in roots:
        if holds(root, called):
            share = share_of(root, trained)
            around = [each for each in root.modules() if holds(each, called)] if share else [root]
            holders += [each for each in around if share_of(each, trained) == share]
    return min(holders, key=lambda module: len(list(module.modules())), default=called)


def named(name: str, trained: set[int], within: nn.Module | None = None) -> nn.Module | None:
    """The module that `model=name` means: a path in `within`, a variable of the script, or a class."""
    first, *path = name.split(".")
    starts = [getattr(within, first, None), *(table.get(first) for table in _variables())]
    for value in starts:
        for attribute in path:
            value = getattr(value, attribute, None)
        if issubclass(type(value), nn.Module):
            return cast(nn.Module, value)
    for modules in ([] if within is None else [within.modules()]) + [live_modules()]:
        found = [each for each in modules if any(kind.__name__ == name for kind in type(each).__mro__)]
        found = [each for each in found if share_of(each, trained)] or found
        if len(found) > 1:
            raise CkconfError(f"model={name} fits {len(found)} models. Name the variable or the path of one.")
        if found:
            return found[0]
    return None


def _variables() -> Iterator[dict[str, Any]]:
    """The variables of the calling code outside torch and ckconf, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("ckconf", "torch"):
            yield from (dict(frame.f_locals), frame.f_globals)
