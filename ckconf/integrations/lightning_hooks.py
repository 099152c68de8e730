"""The hooks of the Lightning callback. They import neither of the two packages that Lightning comes as."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from torch.nn.parallel import DistributedDataParallel

from ckconf.integrations.adapter import Adapter
from ckconf.memory import Placement, Step
from ckconf.memory.step import TrainerOutput
from ckconf.supervision.batches import SkippedBatch
from ckconf.supervision.training import Training


class SupervisingHooks(Adapter):
    """Tells a supervisor of a `Trainer`'s batches and steps."""

    _waiting: ExitStack | None = None  # takes `_before_next`'s function off the strategy

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not before: the model may be built, sharded and moved to its device as late as `configure_model`.
        if self.supervisor.is_active:
            return
        is_ddp = isinstance(trainer.strategy.model, DistributedDataParallel)
        training = Training(
            pl_module,
            trainer.optimizers,
            placement=Placement.replicated(trainer.world_size if is_ddp else 1),
        )
        self._start(training, self._obstacle(pl_module))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        def report(*_: Any) -> None:
            loss = partial(_training_loss, pl_module, batch_idx)
            self._before_batch(
                Step(batch, loss, accumulate=trainer.accumulate_grad_batches, late_zero_grad=True)
            )

        self._before_next(trainer.strategy, "on_train_batch_start", report)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.supervisor.end_step()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluates(pl_module, "validation_step", "val_step_context", dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluates(pl_module, "test_step", "test_step_context", dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluates(pl_module, "predict_step", "predict_step_context", dataloader_idx)

    def _evaluates(self, pl_module: Any, hook: str, context: str, loader: int) -> None:
        def report(batch: Any, *indices: int) -> None:
            loss = partial(_output, pl_module, hook, context, indices)
            vars(loss)["code_path"] = hook, loader
            self._before_batch(Step(batch, loss, gradients=False))

        if not _drives_the_loop(getattr(pl_module, hook)):
            self._before_next(pl_module.trainer.strategy, hook, report)

    def _before_next(self, strategy: Any, hook: str, report: Callable[..., None]) -> None:
        """The strategy's hook comes after the callbacks' and the module's, which may set up the step."""
        usual = getattr(strategy, hook)
        waiting = self._waiting = ExitStack()

        def once(*args: Any) -> Any:
            waiting.close()
            report(*args)
            return usual(*args)

        waiting.enter_context(patch.object(strategy, hook, once))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._begins_evaluation(pl_module, lambda: self._start(Training(pl_module), None))

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self.supervisor.pause()

    on_validation_start = on_predict_start = on_test_start
    on_validation_end = on_predict_end = on_test_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.supervisor.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._waiting:
            self._waiting.close()
        self.supervisor.interrupt()

    def _obstacle(self, pl_module: Any) -> str | None:
        is_manual = _drives_the_loop(pl_module.training_step) or not pl_module.automatic_optimization
        if self.supervisor.worst_case is None and is_manual:
            return "training_step drives the loop itself; give the callback step=ckconf.Step(batch, loss)"
        return None


def _drives_the_loop(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


def _training_loss(module: Any, batch_idx: int, model: Any, batch: Any) -> Any:
    # By Lightning's own rule.
    accepted = inspect.getfullargspec(getattr(module.training_step, "__wrapped__", module.training_step))
    indices = (batch_idx,) if accepted.varargs or len(accepted.args) > 2 else ()
    output = _output(module, "training_step", "train_step_context", indices, model, batch)
    if output is None:
        raise SkippedBatch
    return (
        TrainerOutput(output["loss"], output, outlasts_backward=True)
        if isinstance(output, Mapping)
        else output
    )


def _output(module: Any, hook: str, context: str, indices: tuple[int, ...], _: Any, batch: Any) -> Any:
    """What a step's hook returns, in the trainer's precision, with nothing logged."""
    step = getattr(module, hook)
    with (
        patch.object(module, "log", _ignore),
        patch.object(module, "log_dict", _ignore),
        getattr(module.trainer.precision_plugin, context)(),
    ):
        return step(batch, *indices)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
