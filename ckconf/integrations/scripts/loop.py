"""Follows a training loop of the script's own: finds its models as it calls them, and its steps' ends."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckconf._torch.autograd import in_backward
from ckconf.integrations.scripts import finding
from ckconf.integrations.scripts.watch import Watch
from ckconf.integrations.steps import Calls
from ckconf.memory import Step
from ckconf.memory.casting import autocast_dtype
from ckconf.memory.state import Holdings
from ckconf.runtime.identity import WeakIdSet
from ckconf.supervision.batches import Arguments, CallLoss
from ckconf.supervision.forecaster import Forecaster
from ckconf.supervision.installation import Installation
from ckconf.supervision.record import Record
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training, parts_apart


class Loop:
    """`look` starts or stops the showing of every module's calls to `see`.

    That is needed in the first step, and again when other weights begin to train. Otherwise hooks on the
    models are enough. A training lasts as long as any of its models, and all that comes meanwhile joins it.
    """

    def __init__(self, watch: Watch, look: Callable[[bool], None]) -> None:
        self._watch, self._look = watch, look
        # All weak, or what the script has deleted would stay in memory.
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._roots: tuple[set[int], list[weakref.ref[nn.Module]]] | None = None
        self._passed_over: WeakIdSet[nn.Module] = WeakIdSet()
        self._without_adapters: WeakIdSet[nn.Module] = WeakIdSet()
        self._calls: Callable[[], Calls | None] = lambda: None
        self._supervisor: Callable[[], Supervisor | None] = lambda: None
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_in_this_step: set[int] = set()
        self._trained: set[int] | None = None  # as the latest step ended
        self._steps_to_look = 0
        self._may_be_over = False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers = [each for each in (*self._optimizers, weakref.ref(optimizer)) if each()]
        if (supervisor := self._supervisor()) and supervisor.is_active:
            supervisor.training.add_optimizers([optimizer])
            self._follow(optimizer, supervisor)
            self._may_be_over = True
        self._look_again()

    def _look_again(self) -> None:
        """For the rest of this step, and all of the next."""
        self._steps_to_look = 2
        self._passed_over.clear()
        self._look(True)

    def _follow(self, optimizer: Optimizer, supervisor: Supervisor) -> None:
        hook = optimizer.register_step_post_hook(torch.compiler.disable(self._after_step))
        supervisor.hooks.callback(hook.remove)

    def _drop_if_over(self, called: nn.Module) -> None:
        """The supervisor goes with the last of its models, once the collector has found them."""
        supervisor = self._supervisor()
        if supervisor and not any(finding.holds(model, called) for model in supervisor.training.models):
            supervisor, self._may_be_over = None, False
            gc.collect()

    def forget(self) -> None:
        self._optimizers, self._roots = [], None
        self._supervisor = self._calls = lambda: None
        self._look(False)

    def see(self, called: nn.Module, arguments: Arguments) -> bool:
        """For a call with gradients on. True if it is of a model that is supervised."""
        if self._may_be_over:
            self._drop_if_over(called)
        supervisor, calls = self._supervisor(), self._calls()
        if called in self._passed_over or in_backward() or (supervisor and not supervisor.is_active):
            return False
        optimizers = [each for reference in self._optimizers if (each := reference()) is not None]
        trained = finding.trained_by(optimizers)
        if not optimizers:  # a loop that updates the weights by hand shows itself by their gradients
            trained = {id(each) for each in called.parameters() if each.is_leaf and each.grad is not None}
        models = supervisor.training.models if supervisor else []
        if not any(finding.holds(model, called) for model in models):
            copied = finding.trained_through_copies(called, optimizers)
            if not (trained := trained | copied):
                return False
            with self._watch.reporting_failure():
                model = self._model_of(called, arguments, trained, models)
            if model is None:
                return False
            if supervisor is None:
                supervisor, calls = self._start(model, called, optimizers, trained, is_copied=bool(copied))
            elif id(model) not in map(id, models):
                supervisor.add_model(model)
        assert calls is not None
        assert supervisor is not None
        around = (each for each in supervisor.training.models if finding.holds(each, called))
        calls.watch(called, next(around, None))
        return True

    def _model_of(
        self, called: nn.Module, arguments: Arguments, trained: set[int], models: Sequence[nn.Module]
    ) -> nn.Module | None:
        """If gradients pass through `called`: the model around it, or the one that `model=` names."""
        is_trained = bool(finding.share_of(called, trained))
        is_fed = any(each.requires_grad for each in Holdings(arguments).tensors)
        may_have_adapters = finding.is_frozen(called) and called not in self._without_adapters
        if next(called.parameters(), None) is not None and (is_trained or is_fed or may_have_adapters):
            roots = self._live_roots(trained)
            if self._trained is not None and (supervisor := self._supervisor()):
                supervisor.training.add_others(roots)
            apart = parts_apart([finding.model_around(called, roots, trained)], models)
            model = next((each for each in apart if finding.holds(each, called)), None)
            chosen = finding.named(name, trained) if (name := self._watch.request.model) else model
            if model is None or chosen is None or not self._suits(model, chosen, trained):
                self._passed_over.add(called)
            elif is_trained or is_fed or self._has_adapters(called, arguments, model, roots):
                return chosen
        # What a teacher's parts are given may need gradients, though none will flow.
        self._passed_over.update(
            each for each in called.modules() if each is not called and not finding.share_of(each, trained)
        )
        return None

    def _suits(self, model: nn.Module, chosen: nn.Module, trained: set[int]) -> bool:
        if self._watch.request.model and (finding.holds(model, chosen) or finding.holds(chosen, model)):
            return True
        # If the policy suits no model at all, applying it to the one that trains says why.
        if self._watch.suits(model):
            return True
        if not finding.share_of(model, trained):
            return False
        return not (self._watch.tells_of_a_later_one(model) or self._candidates(trained))

    def _has_adapters(
        self, called: nn.Module, arguments: Arguments, model: nn.Module, roots: Sequence[nn.Module]
    ) -> bool:
        """Whether a frozen model calls something that trains. Only a trace can tell before it runs."""
        if supervisor := self._supervisor():
            probe: Supervisor | Forecaster = supervisor
        else:
            training = Training(model, others=roots)
            probe = Forecaster(Installation(training, Record(self._watch.request.policy), None), None)
        step = Step([arguments], CallLoss([called]), autocast=autocast_dtype(Training(model).device))
        if not (found := bool(probe.reached_by_gradients(step, [called]))):
            self._without_adapters.add(called)
        return found

    def _live_roots(self, trained: set[int]) -> list[nn.Module]:
        """Searching takes a moment, and modules that are no model may be called many times first."""
        if self._roots is None or self._roots[0] != trained:
            self._roots = trained, [weakref.ref(root) for root in finding.live_roots()]
        return [root for reference in self._roots[1] if (root := reference()) is not None]

    def _candidates(self, trained: set[int]) -> list[nn.Module]:
        """The script's models that the policy suits, and that gradients may pass through."""
        roots = self._live_roots(trained)
        possible = (each for each in roots if finding.share_of(each, trained) or finding.is_frozen(each))
        return list(filter(self._watch.suits, possible))

    def _start(
        self,
        model: nn.Module,
        called: nn.Module,
        optimizers: Sequence[Optimizer],
        trained: set[int],
        *,
        is_copied: bool,
    ) -> tuple[Supervisor, Calls]:
        training = Training(model, optimizers, others=self._live_roots(trained))
        beside = parts_apart(self._candidates(trained), [model])
        training.has_several = any(map(self._watch.suits, beside))
        training.is_lenient = training.has_several and not self._watch.request.model
        # Where the blocks are called one by one, the first call shows as little as one model of several.
        if self._watch.request.budget and finding.is_a_piece(called, model):
            training.has_several = True
        supervisor = self._watch.new_supervisor(is_loop=True, several=[model, *beside] * training.has_several)
        self._steps_to_look, self._trained, self._may_be_over = 1, None, False
        self._stepped_in_this_step.clear()
        obstacle = "no estimate follows an optimizer that has copies of the weights" if is_copied else None
        supervisor.start(training, self._watch.new_record(supervisor.policy), obstacle=obstacle)
        calls = Calls(supervisor)
        self._supervisor, self._calls = weakref.ref(supervisor), weakref.ref(calls)
        for optimizer in optimizers:
            self._follow(optimizer, supervisor)
        if not optimizers:
            self._look(False)
            supervisor.record.warn(
                "the script has no torch optimizer, so its first step ran without the policy."
            )
            supervisor.give_up_measuring("with no torch optimizer, a step has no end")
        return supervisor, calls

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """A step ends once each of the optimizers has stepped, or one has twice."""
        supervisor = self._supervisor()
        if supervisor is None or not supervisor.is_active:
            return
        if optimizer not in (optimizers := supervisor.training.optimizers):  # it wraps one of them
            return
        if optimizer not in self._stepped and self._trained is not None:  # its model may not have been seen
            self._look_again()
        is_repeat = id(optimizer) in self._stepped_in_this_step
        self._stepped.add(optimizer)
        self._stepped_in_this_step.add(id(optimizer))
        if is_repeat or self._stepped_in_this_step >= set(map(id, optimizers)):
            self._stepped_in_this_step.clear()
            known, trained = self._trained, finding.trained_by(optimizers)
            if known is not None and not trained <= known:  # weights have thawed, or joined an optimizer
                self._look_again()
            self._trained, self._steps_to_look = trained | (known or set()), max(self._steps_to_look - 1, 0)
            self._look(self._steps_to_look > 0)
            supervisor.end_step()
