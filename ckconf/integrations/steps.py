"""Takes a model's calls for a trainer's batches, where the code of its loss is out of reach."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import in_backward
from ckconf.memory import Step
from ckconf.memory.state import Holdings
from ckconf.supervision.batches import Arguments, CallLoss
from ckconf.supervision.isolation import autocast_dtype
from ckconf.supervision.supervisor import Supervisor

_MOST_CALLS = 8  # in one estimate. A loop may call a cell a thousand times before its backward.


class CallWatcher:
    """A forward hook or pre-hook that does nothing in a copied or saved model."""

    def __init__(self, observe: Callable[..., None] | None = None) -> None:
        self._observe = observe

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> None:
        if self._observe is not None and not (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            self._observe(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@dataclass(eq=False)
class _Call:
    """A call that waits for its backward. Its graph alone holds it, as a hook, so it goes when that does."""

    module: nn.Module
    arguments: Arguments | None

    def __call__(self, gradients: Any) -> None:
        self.arguments = None


class Calls:
    """Tells a supervisor of the outermost calls of some modules. Those with one backward make one step."""

    def __init__(
        self, supervisor: Supervisor, accumulate: int = 1, when: Callable[[], bool] = lambda: True
    ) -> None:
        self._supervisor, self._accumulate, self._when = supervisor, accumulate, when
        self._device = supervisor.training.device
        self._watched: set[nn.Module] = set()
        self._outermost: nn.Module | None = None
        self._latest: _Call | None = None
        self._waiting: list[weakref.ref[_Call]] = []

    def watch(self, module: nn.Module) -> None:
        if module not in self._watched:
            self._watched.add(module)
            before = module.register_forward_pre_hook(
                CallWatcher(self._before), prepend=True, with_kwargs=True
            )
            after = module.register_forward_hook(CallWatcher(self._after), always_call=True)
            for hook in before, after:
                self._supervisor.hooks.callback(hook.remove)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The same module is not within itself: Ctrl-C has ended its last call, and that runs no hook.
        is_inner = self._outermost not in (None, module)
        if is_inner or not self._supervisor.is_active or in_backward() or not self._when():
            return
        gradients = torch.is_grad_enabled()
        live = [call for each in self._waiting if (call := each()) and call.arguments]
        self._waiting = [weakref.ref(call) for call in live]
        earlier = live if gradients else []
        if len(earlier) < _MOST_CALLS:
            step = Step(
                [*(call.arguments for call in earlier), (args, kwargs)],
                CallLoss([*(call.module for call in earlier), module]),
                autocast=autocast_dtype(self._device),
                accumulate=self._accumulate,
                gradients=gradients,
            )
            self._supervisor.before_batch(step)
            self._latest = _Call(module, _without_floats((args, kwargs))) if gradients else None
        self._outermost = module

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if module is not self._outermost or not self._supervisor.is_active:
            return
        call, self._latest, self._outermost = self._latest, None, None
        if call and (nodes := [each.grad_fn for each in Holdings(output).tensors if each.grad_fn]):
            for node in nodes:
                node.register_prehook(call)
            self._waiting.append(weakref.ref(call))


def _without_floats(value: Any) -> Any:
    """The same arguments with meta tensors for activations, whose memory must not be held."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_floats, value))
    if type(value) is dict:
        return {key: _without_floats(item) for key, item in value.items()}
    if type(value) is torch.Tensor and value.is_floating_point() and value.ndim > 1 and not value.is_nested:
        return torch.empty_like(value, device="meta", requires_grad=value.requires_grad)
    return value
