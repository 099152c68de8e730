"""Takes a model's calls for a trainer's batches, where the code of its loss is out of reach."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import in_backward, in_torchs_selective_checkpoint, inside_function_transform
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.memory import Step
from ckconf.memory.casting import autocast_dtype
from ckconf.memory.state import Holdings
from ckconf.runtime.identity import WeakIdSet
from ckconf.supervision.batches import LAST_OUTPUT, Arguments, CallLoss, without_floats
from ckconf.supervision.supervisor import Supervisor
from ckconf.transform.tree import build_tree

# A loop may call a cell a thousand times before its backward. So past this many, the calls are estimated
# each time that their number has doubled, and all of them as the step ends.
_FEW_CALLS = 8


class CallWatcher:
    """A forward hook or pre-hook that does nothing in a copied or saved model."""

    def __init__(self, observe: Callable[..., None] | None = None) -> None:
        self._observe = observe

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> None:
        if self._observe is not None and not (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            with without_dispatch_modes() if in_torchs_selective_checkpoint() else nullcontext():
                self._observe(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _EagerWatcher(CallWatcher):
    """For a module inside a wrapper, which may have compiled it as one graph."""

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            super().__call__(*arguments)


@dataclass(eq=False)
class _Call:
    """A call that waits for its backward. Its graph alone holds it, as a hook, so it goes when that does."""

    module: nn.Module
    arguments: Arguments | None
    output: weakref.ref[torch.Tensor] | None = None

    def __call__(self, gradients: Any) -> None:
        self.arguments = None


class Calls:
    """Tells a supervisor of the outermost calls of some modules. Those with one backward make one step."""

    def __init__(
        self, supervisor: Supervisor, accumulate: int = 1, when: Callable[[], bool] = lambda: True
    ) -> None:
        self._supervisor, self._accumulate, self._when = supervisor, accumulate, when
        self._device = supervisor.training.device
        self._watched: WeakIdSet[nn.Module] = WeakIdSet()
        self._outermost: nn.Module | None = None
        self._latest: _Call | None = None
        self._waiting: list[weakref.ref[_Call]] = []
        self._unreported: tuple[list[tuple[nn.Module, Any]], torch.dtype | None] | None = None
        supervisor.unreported_calls = self._take_unreported

    def watch(self, module: nn.Module, within: nn.Module | None = None) -> None:
        """The supervised model that it is `within` then lives as long as it does.

        A wrapper's model is watched too, since `generate` calls the one inside PEFT's.
        """
        if module not in self._watched:
            # A module that held itself would keep its weights on the device until a full collection.
            self._hook(module, CallWatcher, None if within is module else within)
            self._hook(build_tree(module).module, _EagerWatcher, None)

    def _hook(self, module: nn.Module, watcher: type[CallWatcher], within: nn.Module | None) -> None:
        if module not in self._watched:
            self._watched.add(module)
            before = module.register_forward_pre_hook(watcher(self._before), prepend=True, with_kwargs=True)
            after = module.register_forward_hook(watcher(partial(self._after, within)), always_call=True)
            for hook in before, after:
                self._supervisor.hooks.callback(hook.remove)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The same module is not within itself: Ctrl-C has ended its last call, and that runs no hook.
        is_inner = self._outermost is not None and self._outermost is not module
        if is_inner or not self._supervisor.is_active or in_backward() or not self._when():
            return
        if inside_function_transform():  # no trace can run there, so such a call is only measured
            return
        if (device := self._supervisor.training.device) != self._device:
            self._device, self._waiting = device, []
        gradients = torch.is_grad_enabled()
        live = [call for each in self._waiting if (call := each()) and call.arguments]
        self._waiting = [weakref.ref(call) for call in live]
        earlier = [(call.module, call.arguments) for call in live if gradients]
        count, autocast = len(earlier) + 1, autocast_dtype(self._device)
        last = live[-1].output if earlier else None
        if last and args and (output := last()) is not None and args[0] is output:
            args = (LAST_OUTPUT, *args[1:])
        latest = _Call(module, without_floats((args, kwargs))) if gradients else None
        if count <= _FEW_CALLS or count.bit_count() == 1:
            self._supervisor.before_batch(
                self._step([*earlier, (module, (args, kwargs))], autocast, gradients)
            )
        elif latest and count >= len(self._unreported[0] if self._unreported else ()):
            self._unreported = [*earlier, (module, latest.arguments)], autocast
        self._latest, self._outermost = latest, module

    def _step(
        self, calls: list[tuple[nn.Module, Any]], autocast: torch.dtype | None, gradients: bool = True
    ) -> Step:
        loss = CallLoss([module for module, _ in calls])
        batch = [arguments for _, arguments in calls]
        return Step(batch, loss, autocast=autocast, accumulate=self._accumulate, gradients=gradients)

    def _take_unreported(self) -> Step | None:
        unreported, self._unreported = self._unreported, None
        return self._step(*unreported) if unreported else None

    def _after(self, within: nn.Module | None, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if module is not self._outermost or not self._supervisor.is_active:
            return
        call, self._latest, self._outermost = self._latest, None, None
        if call and (nodes := [each.grad_fn for each in Holdings(output).tensors if each.grad_fn]):
            call.output = weakref.ref(output) if isinstance(output, torch.Tensor) else None
            for node in nodes:
                node.register_prehook(call)
            self._waiting.append(weakref.ref(call))
