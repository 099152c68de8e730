"""A callback for transformers' `Trainer`, and so for TRL, axolotl and the others that build on it."""

import copy
import functools
import inspect
from collections.abc import Callable
from os import PathLike
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import TrainerCallback, TrainingArguments
from transformers.training_args import ParallelMode

from ckconf.integrations.isolation import autocast_dtype, reads_iterator
from ckconf.integrations.steps import CallWatcher
from ckconf.integrations.supervisor import NoEstimate, Supervisor
from ckconf.memory import Step
from ckconf.memory.step import device_of
from ckconf.policy import PolicyLike
from ckconf.transform import Handle

__all__ = ["PolicyCallback"]

_LOSS_CODE = ("compute_loss", "compute_loss_func")
_CallWatcher = CallWatcher  # the name in models that version 0.1 pickled during training


class SupervisingCallback(TrainerCallback):
    """Tells a supervisor of a `Trainer`'s batches and steps."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        # Not before: `train()` may build the model anew, and turns the model's own checkpointing on.
        model, supervisor, trainer = context["model"], self._supervisor, _calling_trainer(state)
        held = vars(trainer).values() if trainer else ()
        others = [each for each in held if isinstance(each, nn.Module)]
        is_ddp = args.parallel_mode == ParallelMode.DISTRIBUTED and not any(map(_is_sharded, model.modules()))
        supervisor.stop()  # or the trainer's methods may still be wrapped
        loss_code = [each for name in _LOSS_CODE if (each := getattr(trainer, name, None))]
        supervisor.start(
            model,
            [context["optimizer"]],
            others=others,
            loss_code=loss_code,
            ddp_ranks=args.world_size if is_ddp else 1,
            obstacle=_obstacle(args),
        )
        if not supervisor.is_active:
            return
        # A trace would leave FSDP's hooks on a reference model half way through a step.
        own = set(model.modules())
        shards_another = any(_is_sharded(m) and m not in own for other in others for m in other.modules())
        self._traces_loss = bool(trainer) and not shards_another and not any(map(reads_iterator, loss_code))
        self._in_traced_loss = False
        if trainer:
            self._watch(trainer, model, args.gradient_accumulation_steps)
        supervisor.watch_calls(
            model, args.gradient_accumulation_steps, when=lambda: model.training and not self._in_traced_loss
        )

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        self._supervisor.end_step()

    def on_train_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        self._supervisor.finish(is_compiled=args.torch_compile)

    def _watch(self, trainer: Any, model: nn.Module, accumulate: int) -> None:
        """A callback is never shown the batch, so two of the trainer's methods are wrapped meanwhile."""
        supervisor, training_step, compute_loss = (
            self._supervisor,
            trainer.training_step,
            trainer.compute_loss,
        )

        @functools.wraps(training_step)
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            supervisor.begin_step(args[1:2])
            try:
                return training_step(*args, **kwargs)
            except BaseException:
                supervisor.stop()
                raise

        @functools.wraps(compute_loss)
        def watched_loss(wrapped: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not (self._traces_loss and supervisor.is_active and torch.is_grad_enabled()):
                return compute_loss(wrapped, inputs, *args, **kwargs)
            loss = functools.partial(_loss, trainer, compute_loss, model, args, kwargs)
            autocast = autocast_dtype(device_of(model))  # accelerate's own is in the model's forward
            try:
                step = Step(copy.copy(inputs), loss, autocast=autocast, accumulate=accumulate)
                supervisor.before_forward(step, has_fallback=True)
            except NoEstimate:
                self._traces_loss = False
            self._in_traced_loss = self._traces_loss
            try:
                return compute_loss(wrapped, inputs, *args, **kwargs)
            finally:
                self._in_traced_loss = False

        supervisor.hooks.enter_context(patch.object(trainer, "training_step", watched_step))
        supervisor.hooks.enter_context(patch.object(trainer, "compute_loss", watched_loss))


class PolicyCallback(SupervisingCallback):
    """Applies a policy as training begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    The estimate is of `step`, if given as the worst case; else of the trainer's own loss on the first batch,
    and again before any larger one. The first steps are measured too. If a limit is not met, `BudgetError`
    stops the training and the policy comes off.
    """

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        step: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        super().__init__(Supervisor(policy, step, offload_dir))

    @property
    def handle(self) -> Handle | None:
        """None until training has begun."""
        return self._supervisor.handle


def _loss(
    trainer: Any,
    compute_loss: Callable[..., Any],
    model: nn.Module,
    args: Any,
    kwargs: Any,
    _: Any,
    batch: Any,
) -> torch.Tensor:
    """The trainer's own loss, with nothing logged."""
    with patch.object(trainer, "log", lambda *args, **kwargs: None):
        loss = compute_loss(model, batch, *args, **kwargs)
    return loss[0] if isinstance(loss, tuple) else loss


def _calling_trainer(state: Any) -> Any:
    """The trainer whose `state` this is. transformers does not hand it to callbacks."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if hasattr(type(caller), "compute_loss") and getattr(caller, "state", None) is state:
            return caller
    return None


def _is_sharded(module: nn.Module) -> bool:
    return type(module).__name__.startswith(("FSDP", "FullyShardedDataParallel"))


def _obstacle(args: TrainingArguments) -> str | None:
    if args.deepspeed or getattr(args, "deepspeed_plugin", None):
        return "no estimate follows DeepSpeed"
    if args.n_gpu > 1:
        return "no estimate follows DataParallel; launch with torchrun"
    return None
