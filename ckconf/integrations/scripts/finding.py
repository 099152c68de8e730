"""Which of a script's modules is the model that it trains."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from ckconf.errors import CkconfError


class AmbiguousModel(CkconfError):
    """The script's model cannot be told without the setting `model`, or with the one given."""


def trained_by(optimizers: Sequence[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}


def live_modules() -> list[nn.Module]:
    gc.collect()
    # By type, since `isinstance` would ask lazy proxies for their class. Some modules are still being built.
    return [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "training" in vars(each)
    ]


def roots_of(modules: Sequence[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def trained_roots(trained: set[int], suits: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The outermost modules around the one model that trains: itself, or such as its DDP and EMA wrappers.

    Where several train, those that the policy does not suit are passed over: a projection, a learnt loss.
    """
    roots = roots_of(live_modules())
    shares = {id(root): _share(root, trained) for root in roots}
    models: dict[frozenset[int], list[nn.Module]] = {}
    for root in roots:
        if (share := shares[id(root)]) and not any(share < other for other in shares.values()):
            models.setdefault(share, []).append(root)
    if len(models) > 1 and (
        suited := {share: each for share, each in models.items() if any(map(suits, each))}
    ):
        if len(suited) > 1:
            raise _ambiguous([each[0] for each in suited.values()])
        models = suited
    return max(models.values(), key=lambda each: _size(each[0]), default=[])


def model_around(called: nn.Module, roots: Sequence[nn.Module], trained: set[int]) -> nn.Module | None:
    """The smallest module that has `called` in it and all that trains under `roots`."""
    holders = [
        module
        for root in roots
        for module in root.modules()
        if _holds(module, called) and _share(module, trained) == _share(root, trained)
    ]
    return min(holders, key=lambda module: len(list(module.modules())), default=None)


def named(name: str, within: nn.Module | None = None) -> list[nn.Module]:
    """The modules that `model=name` could mean: a path in `within`, a variable of the script, or a class."""
    first, *path = name.split(".")
    starts = [getattr(within, first, None), *(table.get(first) for table in _variables())]
    for value in starts:
        for attribute in path:
            value = getattr(value, attribute, None)
        if issubclass(type(value), nn.Module):
            return [cast(nn.Module, value)]
    modules = live_modules() if within is None else within.modules()
    return [each for each in modules if any(kind.__name__ == name for kind in type(each).__mro__)]


def the_one_named(name: str, found: Sequence[nn.Module], trained: set[int]) -> nn.Module | None:
    training = [module for module in found if _share(module, trained)] if trained else list(found)
    if len(training) > 1:
        raise _ambiguous(training, f"model={name} fits several")
    return training[0] if training else None


def _ambiguous(
    models: Sequence[nn.Module], cause: str = "the script trains several models"
) -> AmbiguousModel:
    names = sorted((_variable_of(model) or type(model).__name__, type(model).__name__) for model in models)
    listed = ", ".join(name if name == kind else f"{name} ({kind})" for name, kind in names)
    return AmbiguousModel(
        f"{cause}: {listed}. Choose one by its variable or class, as in model={names[0][0]}."
    )


def _variable_of(model: nn.Module) -> str | None:
    for table in reversed(list(_variables())):
        for name, value in table.items():
            if value is model:
                return name
            if name == "self" and type(value).__module__ != "builtins":
                for attribute, member in getattr(value, "__dict__", {}).items():
                    if member is model:
                        return f"self.{attribute}"
    return None


def _variables() -> Iterator[dict[str, Any]]:
    """The variables of the calling code outside torch and ckconf, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("ckconf", "torch"):
            yield from (dict(frame.f_locals), frame.f_globals)


def _share(module: nn.Module, trained: set[int]) -> frozenset[int]:
    return frozenset(trained.intersection(map(id, module.parameters())))


def _holds(module: nn.Module, inner: nn.Module) -> bool:
    return any(each is inner for each in module.modules())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
