"""What a copy of a model must know of state that torch keeps outside Python's attributes."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ckconf._torch.missing import ESTIMATES, explained, needed_for, private_or

_ON_MODULES = ("forward", "forward_pre", "backward", "backward_pre")
_ON_REGISTRATION = ("buffer_registration", "module_registration", "parameter_registration")
# The hooks for all modules and all optimizers, each by its handle's id, which is their order.
GLOBAL_HOOK_TABLES: list[dict[int, Any]] = [
    private_or(f"torch.{home}_{kind}_hooks", {})
    for home, kinds in (
        ("nn.modules.module._global", (*_ON_MODULES, *_ON_REGISTRATION)),
        ("optim.optimizer._global_optimizer", ("pre", "post")),
    )
    for kind in kinds
]


@explained(ESTIMATES)
def archive_writer() -> tuple[Any, str]:
    """The owner and the name of what `torch.save` opens its file with, in C++."""
    return torch._C, torch._C.PyTorchFileWriter.__name__


@needed_for(ESTIMATES)
def active_dispatch_modes() -> list[Any]:
    """Those of this thread."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def gradient_hooks(tensor: torch.Tensor) -> Iterator[tuple[Callable[..., Any], Any]]:
    """Each hook on a leaf, after the method that registers it."""
    for hook in (tensor._backward_hooks or {}).values():
        yield torch.Tensor.register_hook, hook
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        yield torch.Tensor.register_post_accumulate_grad_hook, hook


def scripted_copy(module: Any) -> tuple[Any, dict[str, Any], Callable[[str, Any], None]] | None:
    """Of a TorchScript module: a shallow copy, the parts that C++ holds, and a function to replace one."""
    if type(vars(module).get("_c")).__name__ != "ScriptModule":
        return None
    shallow, children = copy.copy(module), dict(module._modules.items())

    def assign(name: str, value: Any) -> None:
        if name in children:
            shallow._modules[name] = value
        else:
            shallow._c.setattr(name, value)

    return shallow, {**dict(module._parameters.items()), **dict(module._buffers.items()), **children}, assign
