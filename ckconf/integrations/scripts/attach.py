"""Hooks into torch, transformers and Lightning, each once the script has imported it.

A script may set CUDA_VISIBLE_DEVICES or the allocator's options first, so nothing here imports them.
"""

import atexit
import functools
import importlib.util
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckconf.errors import CkconfWarning

if TYPE_CHECKING:
    from ckconf.integrations.scripts.watch import Watch


FOLDER_VARIABLE = "CKCONF_RUN"


def attach() -> None:
    """For a process that the script has started."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        atexit.register(Attachment(folder).close)


class Attachment:
    """The hooks of one process. It is a finder on `sys.meta_path`, to learn of imports."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._undo = ExitStack()
        self._optimizers: list[weakref.ref[Any]] = []  # those made since a model was last found
        self._module_call: Callable[..., Any] | None = None
        self._waiting: dict[str, Callable[[Any], None]] = {
            "torch": self._hook_torch,
            "transformers.trainer_callback": self._hook_transformers,
            "lightning.pytorch.strategies.strategy": self._hook_lightning,
            "pytorch_lightning.strategies.strategy": self._hook_lightning,
        }
        for name in self._waiting.keys() & sys.modules.keys():
            self._waiting.pop(name)(sys.modules[name])
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        """Makes the last checks, and takes the hooks off."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if "watch" in vars(self):
            self.watch.finish()
        self._stop_looking()
        self._undo.close()

    @functools.cached_property
    def watch(self) -> "Watch":
        from ckconf.integrations.scripts.exchange import Exchange
        from ckconf.integrations.scripts.watch import Watch

        watch = Watch(Exchange(self._folder))
        if watch.request.strict:
            warnings.simplefilter("error", CkconfWarning)
        return watch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if hook := self._waiting.pop(module.__name__, None):
                    hook(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _precede(self, owner: type, name: str, hook: Callable[..., None]) -> None:
        """Calls `hook` before each call of a method, with the same arguments."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            hook(*args, **kwargs)
            return method(*args, **kwargs)

        setattr(owner, name, preceded)
        self._undo.callback(setattr, owner, name, method)

    def _hook_transformers(self, module: Any) -> None:
        def begin(handler: Any, *args: Any, **kwargs: Any) -> None:
            self._found()
            self.watch.join_transformers(handler)

        self._precede(module.CallbackHandler, "on_train_begin", begin)

    def _hook_lightning(self, module: Any) -> None:
        def begin(strategy: Any) -> None:
            self._found()
            self.watch.join_lightning(strategy.lightning_module.trainer, module.pl.Callback)

        self._precede(module.Strategy, "on_train_start", begin)

    def _hook_torch(self, torch: Any) -> None:
        def note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if not called_by_ckconf() and not self.watch.is_in_a_trainer:
                self._optimizers.append(weakref.ref(optimizer))
                self._see_eagerly  # noqa: B018 (made now, since a compiled step could not make it)
                self._look()

        self._torch = torch
        self._precede(torch.optim.Optimizer, "__init__", note)
        self._look()

    def _look(self) -> None:
        """Sees every module's calls until a model is found. torch's own hook for that hides keywords."""
        if self._module_call is not None:
            return
        torch = self._torch
        self._module_call = call = torch.nn.Module.__call__

        def watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._module_call is not None and torch.is_grad_enabled():
                self._see_eagerly(module)
            return call(module, *args, **kwargs)

        torch.nn.Module.__call__ = watched_call

    @functools.cached_property
    def _see_eagerly(self) -> Callable[[Any], None]:
        return self._torch.compiler.disable(self._see)

    def _see(self, module: Any) -> None:
        optimizers = [each for reference in self._optimizers if (each := reference()) is not None]
        if not called_by_ckconf():
            self.watch.join_loop(module, optimizers, on_found=self._found)

    def _found(self) -> None:
        self._optimizers.clear()
        self._stop_looking()

    def _stop_looking(self) -> None:
        if self._module_call is not None:
            self._torch.nn.Module.__call__, self._module_call = self._module_call, None


def called_by_ckconf() -> bool:
    """Whether this is within an estimate or a trial step, which build optimizers and call models too."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if str(frame.f_globals.get("__name__")).startswith(("ckconf.memory", "ckconf.planner")):
            return True
    return False
