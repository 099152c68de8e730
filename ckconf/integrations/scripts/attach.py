"""Hooks into torch, transformers and Lightning, each once the script has imported it.

A script may set CUDA_VISIBLE_DEVICES or the allocator's options first, so nothing here imports them.
"""

import atexit
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckconf.errors import CkconfWarning
from ckconf.integrations.scripts import FOLDER_VARIABLE

if TYPE_CHECKING:
    from ckconf.integrations.scripts.loop import Loop
    from ckconf.integrations.scripts.watch import Watch
    from ckconf.supervision.prelude import Prelude


def attach() -> None:
    """For a process that the script has started."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        atexit.register(Attachment(folder).close)


class Attachment:
    """The hooks of one process. It is a finder on `sys.meta_path`, to learn of imports."""

    def __init__(self, folder: str, *, is_script: bool = False) -> None:
        self._folder, self._is_script = folder, is_script
        self._undo = ExitStack()
        self._is_looking = False
        self._module_call: Callable[..., Any] | None = None  # torch's own, while ours stands in for it
        self._waiting: dict[str, Callable[[Any], None]] = {
            "torch": self._hook_torch,
            "transformers.trainer_callback": self._hook_transformers,
            "transformers.trainer": self._hook_evaluation,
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
        if self._is_script and "_prelude" in vars(self):
            self.watch.check_unsupervised()
        self._look(False)
        self._undo.close()

    @functools.cached_property
    def watch(self) -> "Watch":
        from ckconf.integrations.scripts.exchange import Exchange
        from ckconf.integrations.scripts.watch import Watch

        watch = Watch(Exchange(self._folder), self._prelude)
        if watch.request.strict:
            warnings.simplefilter("error", CkconfWarning)
        return watch

    @functools.cached_property
    def _prelude(self) -> "Prelude":
        from ckconf._torch.counters import around_resets
        from ckconf.supervision.prelude import Prelude

        self._undo.enter_context(around_resets((prelude := Prelude()).before_reset))
        return prelude

    @functools.cached_property
    def loop(self) -> "Loop":
        from ckconf.integrations.scripts.loop import Loop

        return Loop(self.watch, self._look)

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

    def _precede(
        self, owner: type, name: str, hook: Callable[..., None], undo: ExitStack | None = None
    ) -> None:
        """Calls `hook` before each call of a method, with the same arguments."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            hook(*args, **kwargs)
            return method(*args, **kwargs)

        setattr(owner, name, preceded)
        (undo or self._undo).callback(setattr, owner, name, method)

    def _hook_transformers(self, module: Any) -> None:
        def begin(handler: Any, *args: Any, **kwargs: Any) -> None:
            self.loop.forget()
            self.watch.join_transformers(handler)

        self._precede(module.CallbackHandler, "on_train_begin", begin)

    def _hook_evaluation(self, module: Any) -> None:
        for name in "evaluate", "predict":
            self._precede(module.Trainer, name, lambda trainer, *_, **__: self.watch.join_evaluation(trainer))

    def _hook_lightning(self, module: Any) -> None:
        def begin(strategy: Any) -> None:
            trainer = strategy.lightning_module.trainer
            if trainer.training or trainer.sanity_checking:
                self.loop.forget()
                self.watch.join_lightning(trainer, module.pl.Callback)
            elif trainer.state.fn != "fit":
                self.watch.join_lightning_evaluation(trainer, module.pl.Callback)

        for hook in "on_validation_start", "on_train_start", "on_test_start", "on_predict_start":
            self._precede(module.Strategy, hook, begin)

    def _hook_torch(self, torch: Any) -> None:
        construct = torch.optim.Optimizer.__init__

        @functools.wraps(construct)
        def note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            from ckconf.memory.step import in_trial

            construct(optimizer, *args, **kwargs)
            if not in_trial() and not self.watch.is_in_a_trainer:
                self._see  # noqa: B018 (made now, since a compiled step could not make it)
                self.loop.note_optimizer(optimizer)

        self._torch = torch
        torch.optim.Optimizer.__init__ = note
        self._undo.callback(setattr, torch.optim.Optimizer, "__init__", construct)
        self._await_a_module(torch)
        self._look(True)

    def _await_a_module(self, torch: Any) -> None:
        """Follows weights and peaks from the first module on. An import of ckconf's may now be half done."""
        from ckconf.integrations.scripts.exchange import Exchange

        try:
            request = Exchange(self._folder).request()
        except FileNotFoundError:  # the process has outlived the command
            return

        def begin(*args: Any, **kwargs: Any) -> None:
            waiting.close()
            self._prelude  # noqa: B018 (it now sees the script's resets)
            if not places_weights:
                return
            from ckconf.transform.loading import loading_for_a_plan, loading_for_a_script

            self._undo.enter_context(
                loading_for_a_plan(
                    request.budget, request.planner_options.get("offload_weights"), request.offload_dir
                )
                if request.budget
                else loading_for_a_script(request.policy, request.offload_dir)
            )

        keys = (
            key for rule in request.policy.rules for key in (rule.offload_weights, rule.offload_optimizer)
        )
        places_weights, limits = request.budget or any(key != "none" for key in keys), request.policy.validate
        if places_weights or limits.budget is not None or limits.fits is not None:
            waiting = self._undo.enter_context(ExitStack())
            for name in "__init__", "__setstate__":
                self._precede(torch.nn.Module, name, begin, waiting)

    def _look(self, is_on: bool) -> None:
        """Starts or stops seeing every module's calls. torch's own hook for that hides keywords."""
        self._is_looking = is_on
        self._stand_in(is_on)

    def _stand_in(self, is_on: bool) -> None:
        if is_on == (self._module_call is not None):
            return
        torch = self._torch
        if not is_on:
            torch.nn.Module.__call__, self._module_call = self._module_call, None
            return
        self._module_call = call = torch.nn.Module.__call__

        def watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (self._is_looking and torch.is_grad_enabled() and self._see(module, (args, kwargs))):
                return call(module, *args, **kwargs)
            try:
                return call(module, *args, **kwargs)
            finally:
                self._resume()

        torch.nn.Module.__call__ = watched_call

    @functools.cached_property
    def _see(self) -> Callable[[Any, Any], bool]:
        """Says whether the call is a model's. Within one, torch's own `__call__` is back."""

        def see(module: Any, arguments: Any) -> bool:
            from ckconf.memory.step import in_trial

            if is_a_models := not in_trial() and self.loop.see(module, arguments):
                self._stand_in(False)
            return is_a_models

        self._resume = self._torch.compiler.disable(lambda: self._stand_in(self._is_looking))
        return self._torch.compiler.disable(see)
