"""Joins a supervisor to each training that a process runs."""

import multiprocessing.util
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ckconf.errors import BudgetError, CkconfError, CkconfWarning, PolicyError
from ckconf.integrations.adapter import Adapter
from ckconf.integrations.lightning_hooks import SupervisingHooks
from ckconf.integrations.scripts import finding
from ckconf.integrations.scripts.exchange import Exchange
from ckconf.memory import Limits, Step
from ckconf.memory.stacks import obstacle_in
from ckconf.memory.step import in_trial
from ckconf.policy import Policy, load_layers
from ckconf.policy.schema import WEIGHT_KEYS
from ckconf.supervision.planning import Planning
from ckconf.supervision.prelude import Prelude
from ckconf.supervision.record import Record
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training, assign_leniently
from ckconf.transform import find_blocks
from ckconf.transform.loading.held import held_bytes


class Watch:
    def __init__(self, exchange: Exchange, prelude: Prelude) -> None:
        self._prelude: Prelude | None = prelude  # until a record has measured an accelerator
        self._told_of: set[str] = set()
        self.request, self._exchange = exchange.request(), exchange
        # Weak, or a model that the script has deleted would stay in memory.
        self._latest: Callable[[], Supervisor | None] = lambda: None
        self._record: Record | None = None
        self._is_loop = False

    @property
    def is_in_a_trainer(self) -> bool:
        latest = self._latest()
        return latest is not None and latest.is_active and not self._is_loop

    def finish(self) -> None:
        """A loop of the script's own has no end that could be hooked."""
        with suppress(CkconfError, CkconfWarning):  # its report has the failure
            if latest := self._latest():
                latest.finish() if self._is_loop else latest.stop()
            if self._record is not None:
                self._record.close()

    def check_unsupervised(self) -> None:
        """Holds an accelerator's peak to the limits if the script has left its training to workers."""
        if self._prelude is None or self._has_measured_an_accelerator:
            return
        request, policy = self.request, self.request.policy
        if request.budget and (limits := Planning(request.budget, request.reserve or 0).limits):
            policy = replace(policy, validate=limits)
        self._prelude.read()
        if peak := self._prelude.peak_bytes:
            with suppress(BudgetError), self.reporting_failure():
                Limits(policy).check_measured(peak, 0, "It came outside the training.")

    @property
    def _has_measured_an_accelerator(self) -> bool:
        return bool(self._record and self._record.meter and self._record.meter.by_device.keys() - {"cpu"})

    def new_supervisor(self, *, is_loop: bool, several: Sequence[nn.Module] = ()) -> Supervisor:
        """With `several` models a plan waits for the first step to show them, which recomputes all."""
        self.finish()
        request, policy, planning = self.request, self.request.policy, None
        if request.budget:
            planning = Planning(request.budget, request.reserve or 0, request.planner_options, bool(several))
            keys = [key for key in WEIGHT_KEYS if request.planner_options.get(key) != "none"]
            names = [f"builtin:{name}" for name in ("full", *keys * bool(held_bytes(several)))]
            policy = load_layers((name, name) for name in names) if several else Policy()
        supervisor = Supervisor(policy, offload_dir=request.offload_dir, planning=planning)
        self._latest, self._is_loop = weakref.ref(supervisor), is_loop
        return supervisor

    def new_record(self, policy: Policy | None) -> Record:
        publish = partial(self._exchange.write, self._exchange.new_name())
        if self._has_measured_an_accelerator:
            self._prelude = None
        self._record = Record(policy or Policy(), publish, strict=self.request.strict)
        self._record.prelude = self._prelude
        # A forked worker runs no `atexit`. One that only inherits a record, as a loader's does, drops this.
        if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) != "spawn":
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        return self._record

    def tells_of_a_later_one(self, model: nn.Module) -> bool:
        """For a model that trains, and that the policy does not suit. False if no training came before it."""
        record, name = self._record, type(model).__name__
        if record is not None and name not in self._told_of and record.meter and record.meter.peak_bytes:
            self._told_of.add(name)
            record.inform(f"{name} trains without the policy, and is measured but not estimated.")
        return record is not None

    def suits(self, model: nn.Module) -> bool:
        """Whether the policy, or a plan, would have anything to do on the model."""
        if self.request.budget or not self.request.policy.rules:
            return bool(find_blocks(model))
        with suppress(PolicyError):
            return bool(assign_leniently(type(model).__name__, model, self.request.policy).specs)
        return False

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """For what goes wrong before there is a supervisor."""
        try:
            yield
        except CkconfError as error:
            self.new_record(None).fail(error)
            raise

    def join_transformers(self, handler: Any) -> None:
        from ckconf.integrations.transformers import PolicyCallback

        own, others = self._callback(handler.callbacks, PolicyCallback)
        handler.callbacks = [own, *others]

    def join_evaluation(self, trainer: Any) -> None:
        """For `evaluate` and `predict` outside `train`."""
        handler = trainer.callback_handler
        if self._needs_callback(handler.callbacks, trainer.model):
            self.join_transformers(handler)
            handler.callbacks[0].watch_evaluation(trainer)

    def join_lightning_evaluation(self, trainer: Any, base: type) -> None:
        if self._needs_callback(trainer.callbacks, trainer.lightning_module):
            self._join_lightning(trainer, base).on_test_start(trainer, trainer.lightning_module)

    def _needs_callback(self, callbacks: Sequence[Any], model: nn.Module) -> bool:
        """An evaluation takes no training's supervisor away, and is not refused for the policy's sake."""
        latest = self._latest()
        if in_trial() or self._has_latest(callbacks) or (latest and latest.is_active):
            return False
        return not self.request.model and self.suits(model)

    def _has_latest(self, callbacks: Sequence[Any]) -> bool:
        return any(isinstance(each, _Joined) and each.supervisor is self._latest() for each in callbacks)

    def join_lightning(self, trainer: Any, base: type) -> None:
        """The script's callbacks have had `on_train_start` by now. A tuner swaps them all for its own."""
        if not (self.is_in_a_trainer and self._has_latest(trainer.callbacks)):
            self._join_lightning(trainer, base).on_train_start(trainer, trainer.lightning_module)

    def _join_lightning(self, trainer: Any, base: type) -> Any:
        own, others = self._callback(trainer.callbacks, SupervisingHooks, base)
        trainer.callbacks = [*others, own]  # Lightning finds some of its own by their place
        return own

    def _callback(self, callbacks: Sequence[Any], *bases: type) -> tuple[Any, list[Any]]:
        """The command line's policy takes the place of one that the script gives."""
        for callback in callbacks:
            if isinstance(callback, Adapter) and not isinstance(callback, _Joined):
                callback.supervisor.stop()
                callback.supervisor.record.inform(
                    "the command line's policy takes the place of the script's PolicyCallback."
                )
        own = type("PolicyCallback", (_Joined, *bases), {})(self)
        return own, [each for each in callbacks if not isinstance(each, Adapter)]


class _Joined(Adapter):
    """A trainer's callback under `ckconf run`, which also knows of the script's other models."""

    def __init__(self, watch: Watch) -> None:
        self._script, self.supervisor = watch, watch.new_supervisor(is_loop=False)
        self._seeks_frozen = not watch.request.model

    def _start(self, training: Training, obstacle: str | None) -> None:
        training.add_others(finding.live_roots())
        self._seeks_frozen &= not (obstacle or obstacle_in(training.models))
        if name := self._script.request.model:
            with self._script.reporting_failure():
                chosen = finding.named(name, finding.trained_by(training.optimizers), training.models[0])
                if chosen is None:
                    raise CkconfError(f"model={name} is no path, variable or class of a model of the script.")
            training.add_others(training.models)
            training.models = [chosen]
        self.handle = self.supervisor.start(
            training, self._script.new_record(self.supervisor.policy), obstacle=obstacle
        )

    @property
    def _is_superseded(self) -> bool:
        return not self._script._has_latest([self])

    def _before_batch(self, step: Step, *, has_fallback: bool = False) -> None:
        if self._seeks_frozen and step.gradients and self.supervisor.is_active:
            self._seeks_frozen, others = False, self.supervisor.training.traced_others
            frozen = [each for each in others if finding.is_frozen(each) and self._script.suits(each)]
            for model in self.supervisor.reached_by_gradients(step, frozen) if frozen else ():
                self.supervisor.add_model(model)
        super()._before_batch(step, has_fallback=has_fallback)
