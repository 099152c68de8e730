"""A callback for transformers' `Trainer`, and so for TRL, axolotl and the others that build on it."""

import copy
import functools
import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import has_length
from transformers.training_args import ParallelMode

from ckconf.errors import BudgetError
from ckconf.integrations.adapter import Adapter
from ckconf.integrations.evaluation import Batches, evaluation_step, keeps_tensors, longest_evaluation
from ckconf.integrations.steps import Calls, CallWatcher
from ckconf.memory import Placement, Step
from ckconf.memory.casting import autocast_dtype
from ckconf.memory.step import TrainerOutput
from ckconf.supervision.forecaster import NoEstimate
from ckconf.supervision.training import Training, is_sharded, parts_apart

__all__ = ["PolicyCallback"]

_CallWatcher = CallWatcher  # the name in models that version 0.1 pickled during training


class _BatchTooLarge(BudgetError, RuntimeError):
    """accelerate tries a smaller batch after a `RuntimeError` that says " out of memory."."""


class PolicyCallback(Adapter, TrainerCallback):
    """Applies a policy as training begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    The estimate is of `step`, if given as the worst case; else of the trainer's own loss on the first batch,
    and on any later one, in training or evaluation, that may be over a limit. The run is measured too. If a
    limit is not met, `BudgetError` stops the training and the policy comes off.
    """

    def on_init_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        if self.supervisor.policy is not None and (trainer := _trainer_of(state)):
            self.watch_evaluation(trainer)

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        # Not before: `train()` may build the model anew, and turns the model's own checkpointing on.
        model, trainer = context["model"], _trainer_of(state)
        self._begin(args, trainer, model, context["optimizer"])
        if self.supervisor.is_active:
            self._watch_calls(args, trainer, model)
            self._foresees_evaluation = self.supervisor.is_limited and self.supervisor.worst_case is None
            if trainer:
                self.watch_evaluation(trainer)

    def watch_evaluation(self, trainer: Any) -> None:
        """For good, since no callback is told that `evaluate` or `predict` begins."""
        loop = trainer.evaluation_loop
        while isinstance(loop, functools.partial) and loop.func is _evaluate:
            loop = loop.args[-1]
        trainer.evaluation_loop = functools.partial(_evaluate, self, trainer, loop)

    def _begin(self, args: TrainingArguments, trainer: Any, model: nn.Module, optimizer: Any) -> None:
        held = vars(trainer).values() if trainer else ()
        listed = (each for value in held for each in (value if type(value) is list else [value]))
        others = [each for each in listed if isinstance(each, nn.Module)]
        is_ddp = args.parallel_mode == ParallelMode.DISTRIBUTED and not is_sharded(model)
        self.supervisor.stop()  # or the trainer's methods may still be wrapped
        placement = Placement.replicated(args.world_size if is_ddp else 1)
        training = Training(model, [optimizer], others=others, placement=placement)
        self._start(training, _obstacle(args))
        self._shards_another = any(map(is_sharded, parts_apart(others, [model])))

    def _watch_calls(self, args: TrainingArguments, trainer: Any, model: nn.Module) -> None:
        traces = bool(trainer) and not self._shards_another
        self._traces_loss = {True: traces, False: traces}  # with gradients, and without
        self._in_traced_loss = self._foresees_evaluation = False
        if trainer:
            self._watch(trainer, model, args.gradient_accumulation_steps)
        calls = Calls(
            self.supervisor,
            args.gradient_accumulation_steps,
            when=lambda: not self._in_traced_loss and (model.training or not torch.is_grad_enabled()),
        )
        calls.watch(model)

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        self.supervisor.end_step()

    def on_train_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        self.supervisor.finish(is_compiled=args.torch_compile)

    def _begin_evaluation(self, trainer: Any) -> None:
        """A model that is yet to be sharded gets its policy only after that."""
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            self._begin(trainer.args, trainer, trainer.model, trainer.optimizer)

    def _counting_predictions(self, trainer: Any, batches: Batches) -> Callable[..., Any]:
        """`prediction_step`, with an estimate of all that the trainer would gather of such batches."""
        supervisor, predict = self.supervisor, trainer.prediction_step
        beside, traces = supervisor.outside_bytes(), True

        @functools.wraps(predict)
        def watched(model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
            nonlocal traces
            if traces and keeps_tensors(trainer.args, prediction_loss_only) and supervisor.is_active:
                kept = batches.kept_with(inputs)
                step = evaluation_step(trainer, inputs, kept, prediction_loss_only, kwargs.get("ignore_keys"))
                try:
                    supervisor.before_batch(step, has_fallback=True, beside=beside)
                except NoEstimate as error:
                    traces = False
                    supervisor.record.inform(f"the predictions that are kept go without an estimate: {error}")
            return predict(model, inputs, prediction_loss_only, *args, **kwargs)

        return watched

    def _may_shrink_batch(self, trainer: Any) -> bool:
        """Not on one rank of several, whose peers would go on, nor for a missed `min_saving`."""
        args, record = trainer.args, self.supervisor.record
        is_too_large = record.policy.validate.min_saving is None or record.report()["fits"] is False
        return (
            args.auto_find_batch_size
            and args.world_size == 1
            and trainer._train_batch_size > 1
            and is_too_large
        )

    def _watch(self, trainer: Any, model: nn.Module, accumulate: int) -> None:
        """A callback is shown neither the batch nor an exception, so two methods are wrapped meanwhile."""
        supervisor, training_step, compute_loss = self.supervisor, trainer.training_step, trainer.compute_loss

        device = supervisor.training.device

        @functools.wraps(training_step)
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            try:
                return training_step(*args, **kwargs)
            except BaseException:
                supervisor.interrupt()
                raise

        @functools.wraps(compute_loss)
        def watched_loss(wrapped: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            gradients = torch.is_grad_enabled()
            if not (self._traces_loss[gradients] and supervisor.is_active):
                return compute_loss(wrapped, inputs, *args, **kwargs)
            loss = functools.partial(_loss, trainer, compute_loss, model, args, kwargs)
            autocast = autocast_dtype(device)  # accelerate's own is in the forward
            try:
                step = Step(
                    copy.copy(inputs), loss, autocast=autocast, accumulate=accumulate, gradients=gradients
                )
                self._before_batch(step, has_fallback=True)
            except NoEstimate:
                self._traces_loss[gradients] = False
            except BudgetError as error:
                if not (gradients and self._may_shrink_batch(trainer)):
                    raise
                supervisor.record.withdraw_failure()
                supervisor.record.inform(f"{error} The trainer will try a smaller batch.")
                raise _BatchTooLarge(f"{error} That counts as out of memory.") from None
            if gradients and self._foresees_evaluation:
                self._foresees_evaluation = False
                if evaluation := longest_evaluation(trainer):
                    with suppress(NoEstimate):
                        self._before_batch(evaluation, has_fallback=True)
                    if self._traces_loss[True]:  # evaluation may have needed another plan
                        self._before_batch(step)
            self._in_traced_loss = self._traces_loss[gradients]
            try:
                return compute_loss(wrapped, inputs, *args, **kwargs)
            finally:
                self._in_traced_loss = False

        supervisor.hooks.enter_context(patch.object(trainer, "training_step", watched_step))
        supervisor.hooks.enter_context(patch.object(trainer, "compute_loss", watched_loss))


def _evaluate(
    callback: PolicyCallback, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The trainer's `evaluation_loop`, in training or outside it."""
    supervisor, model = callback.supervisor, trainer.model
    if callback not in trainer.callback_handler.callbacks:
        return loop(*args, **kwargs)
    if is_alone := callback._begins_evaluation(model, lambda: callback._begin_evaluation(trainer)):
        callback._watch_calls(trainer.args, trainer, model)
    given = dict(zip(("dataloader", "description"), args, strict=False)) | kwargs
    with ExitStack() as stack:
        is_known = has_length(given["dataloader"]) and not getattr(
            trainer.args, "predict_with_generate", False
        )
        if supervisor.is_active and supervisor.is_limited and is_known and callback._traces_loss[False]:
            predicts = given.get("description") == "Prediction"
            batches = Batches(trainer.args, given["dataloader"], predicts=predicts)
            watched = callback._counting_predictions(trainer, batches)
            stack.enter_context(patch.object(trainer, "prediction_step", watched))
        try:
            output = loop(*args, **kwargs)
        except BaseException:
            if is_alone:
                with suppress(BudgetError):  # its record has that
                    supervisor.pause()
            raise
    if is_alone:
        supervisor.pause()
    return output


def _loss(
    trainer: Any,
    compute_loss: Callable[..., Any],
    model: nn.Module,
    args: Any,
    kwargs: Any,
    _: Any,
    batch: Any,
) -> Any:
    """The trainer's own loss, with nothing logged, and the model's outputs if it has asked for them."""
    with patch.object(trainer, "log", lambda *args, **kwargs: None):
        loss = compute_loss(model, batch, *args, **kwargs)
    return TrainerOutput(loss[0], loss) if isinstance(loss, tuple) else loss


def _trainer_of(state: Any) -> Any:
    """The trainer whose `state` this is. transformers does not hand it to callbacks."""
    trainers = (each for each in gc.get_objects() if issubclass(type(each), Trainer))
    return next((each for each in trainers if vars(each).get("state") is state), None)


def _obstacle(args: TrainingArguments) -> str | None:
    if args.n_gpu > 1:
        return "no estimate follows DataParallel; launch with torchrun"
    return None
