"""`nn.Module`'s internals."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ckconf._torch.missing import REENTRANT, needed_for, private_or

# The entries of a module's `__dict__` that nn.Module itself puts there, by what forward does with them.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
MODULE_INTERNALS = frozenset(vars(nn.Module()))

# DataParallel calls this method to make a shallow copy of a module for each device.
REPLICATE_METHOD = "_replicate_for_data_parallel"


_GLOBAL_HOOKS = [
    private_or(f"torch.nn.modules.module._global_{kind}_hooks", {})
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def global_hooks() -> list[object]:
    return [hook for table in _GLOBAL_HOOKS for hook in table.values()]


def get_global_hooks(is_chosen: Callable[[Any], bool]) -> list[dict[int, Any]]:
    """The chosen ones of each table, for `set_global_hooks`. Empty if there are none."""
    if not any(_GLOBAL_HOOKS):
        return []
    found = [{key: hook for key, hook in table.items() if is_chosen(hook)} for table in _GLOBAL_HOOKS]
    return found if any(found) else []


def set_global_hooks(is_chosen: Callable[[Any], bool], hooks: list[dict[int, Any]]) -> None:
    for table, chosen in zip(_GLOBAL_HOOKS, hooks or [{}] * len(_GLOBAL_HOOKS), strict=True):
        wanted = {key: hook for key, hook in table.items() if not is_chosen(hook)} | chosen
        table.clear()
        table.update(sorted(wanted.items()))  # the keys count registrations


def hooks_its_last_op(module: nn.Module) -> bool:
    """Whether it has a hook from `register_backward_hook`, which torch puts on its output's `grad_fn`."""
    return bool((module._backward_hooks or _GLOBAL_HOOKS[2]) and module._get_backward_hooks()[1])


def registered_children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def modules_in(module: nn.Module) -> list[nn.Module]:
    """`modules()`, breadth first, in a fifth of the time."""
    found, seen = [module], {id(module), id(None)}
    for each in found:
        for child in each._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """For a hook whose handle is gone, as in a copy of the module."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def remove_forward_hooks(module: nn.Module, *hooks: object) -> None:
    """By the hooks themselves, for when an interrupt has lost their handles."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            module._forward_hooks_always_called.pop(key, None)
            del table[key]


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The module's hooks from before its forward and from after it, by their handles' ids."""
    return module._forward_pre_hooks, module._forward_hooks


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


@needed_for(REENTRANT)
def inside_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
