"""What a copy of a model must know of state that torch keeps outside Python's attributes."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ckconf._torch.missing import ESTIMATES, explained, needed_for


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
