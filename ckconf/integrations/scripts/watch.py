"""Joins a supervisor to each training that a process runs: a known trainer's, or a loop of its own."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckconf.errors import CkconfError, CkconfWarning, PolicyError
from ckconf.integrations.lightning_hooks import SupervisingHooks
from ckconf.integrations.scripts import finding
from ckconf.integrations.scripts.attach import called_by_ckconf
from ckconf.integrations.scripts.exchange import Exchange
from ckconf.integrations.scripts.reporting import ReportingSupervisor
from ckconf.integrations.supervisor import Supervisor
from ckconf.transform import assign, find_blocks


class Watch:
    def __init__(self, exchange: Exchange) -> None:
        self.request, self._exchange = exchange.request(), exchange
        # Weak, or a model that the script has deleted would stay in memory.
        self._latest: Callable[[], ReportingSupervisor | None] = lambda: None
        self._is_loop = False
        self._roots: tuple[set[int], list[weakref.ref[nn.Module]]] = set(), []

    @property
    def is_in_a_trainer(self) -> bool:
        latest = self._latest()
        return latest is not None and latest.is_active and not self._is_loop

    def finish(self) -> None:
        """A loop of the script's own has no end that could be hooked."""
        if latest := self._latest():
            with suppress(CkconfError, CkconfWarning):  # its report has the failure
                latest.finish() if self._is_loop else latest.stop()

    def join_transformers(self, handler: Any) -> None:
        from ckconf.integrations.transformers import SupervisingCallback

        others = self._without_policy_callbacks(handler.callbacks)
        handler.callbacks = [SupervisingCallback(self._new_supervisor(is_loop=False)), *others]

    def join_lightning(self, trainer: Any, base: type) -> None:
        others = self._without_policy_callbacks(trainer.callbacks)
        callback = type("PolicyCallback", (SupervisingHooks, base), {})(self._new_supervisor(is_loop=False))
        trainer.callbacks = [callback, *others]
        callback.on_train_start(trainer, trainer.lightning_module)  # the others have had theirs

    def join_loop(
        self, called: nn.Module, optimizers: Sequence[Optimizer], on_found: Callable[[], None]
    ) -> None:
        """Starts supervising if `called` is, or is a part of, the model that trains."""
        trained = finding.trained_by(optimizers)
        if not optimizers:  # a loop that updates the weights by hand shows itself by their gradients
            trained = {id(each) for each in called.parameters() if each.is_leaf and each.grad is not None}
        if trained.isdisjoint(map(id, called.parameters())):
            return
        with self._reporting_failure():
            model = finding.model_around(called, self._roots_for(trained), trained)
        if model is None:
            return
        on_found()
        own = {id(parameter) for parameter in model.parameters()}
        optimizers = [each for each in optimizers if not own.isdisjoint(finding.trained_by([each]))]
        supervisor = self._new_supervisor(is_loop=True)
        supervisor.start(model, optimizers, others=finding.roots_of(finding.live_modules()))
        supervisor.watch_calls(called, accumulate=1, when=lambda: not called_by_ckconf())
        if optimizers:
            _end_steps_with(optimizers, supervisor)
        else:
            supervisor.warn("the script has no torch optimizer, so its first step ran without the policy.")
            supervisor.give_up_measuring("with no torch optimizer, a step has no end")

    def _roots_for(self, trained: set[int]) -> list[nn.Module]:
        """Searching takes a moment, and modules that are not the model may be called many times first."""
        if self._roots[0] != trained:
            if name := self.request.model:
                roots = list(filter(None, [finding.the_one_named(name, finding.named(name), trained)]))
            else:
                roots = finding.trained_roots(trained, self._suits)
            self._roots = trained, [weakref.ref(root) for root in roots]
        return [root for reference in self._roots[1] if (root := reference()) is not None]

    def _suits(self, model: nn.Module) -> bool:
        try:
            return bool(assign(model, self.request.policy).specs or find_blocks(model))
        except PolicyError:
            return self.request.budget is not None and bool(find_blocks(model))

    def _new_supervisor(self, *, is_loop: bool) -> ReportingSupervisor:
        self.finish()
        supervisor = ReportingSupervisor(self.request, self._exchange, chooses_model=not is_loop)
        self._latest, self._is_loop = weakref.ref(supervisor), is_loop
        return supervisor

    def _without_policy_callbacks(self, callbacks: Sequence[Any]) -> list[Any]:
        """The command line's policy takes the place of one that the script gives."""
        kept = []
        for callback in callbacks:
            if not isinstance(supervisor := getattr(callback, "_supervisor", None), Supervisor):
                kept.append(callback)
                continue
            supervisor.stop()
            if not isinstance(supervisor, ReportingSupervisor):
                supervisor.inform("the command line's policy takes the place of the script's PolicyCallback.")
        return kept

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except CkconfError as error:
            ReportingSupervisor(self.request, self._exchange, chooses_model=False).report(error)
            raise


def _end_steps_with(optimizers: Sequence[Optimizer], supervisor: Supervisor) -> None:
    """A step ends once each of the model's optimizers has stepped, or one has twice."""
    stepped: set[int] = set()

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        is_repeat = id(optimizer) in stepped
        stepped.add(id(optimizer))
        if is_repeat or len(stepped) == len(optimizers):
            stepped.clear()
            supervisor.end_step()

    for optimizer in optimizers:
        supervisor.hooks.callback(
            optimizer.register_step_post_hook(torch.compiler.disable(after_step)).remove
        )
