"""A callback for transformers' `Trainer`."""

from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainingArguments
from transformers.training_args import ParallelMode

from ckconf.errors import CkconfError
from ckconf.integrations.supervisor import Supervisor, optimizer_like
from ckconf.memory import Step
from ckconf.memory.state import Holdings
from ckconf.policy import PolicyLike
from ckconf.transform import Handle

__all__ = ["PolicyCallback"]

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class PolicyCallback(TrainerCallback):
    """Applies a policy as training begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    Validation is on `step`, if given as the worst case; else on the first real batch, and again before any
    larger one. If it fails, `BudgetError` stops the training and the policy comes off.
    """

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        step: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self._supervisor = Supervisor(policy, step, offload_dir)
        self._hook: torch.utils.hooks.RemovableHandle | None = None

    @property
    def handle(self) -> Handle | None:
        """None until training has begun."""
        return self._supervisor.handle

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        # Not before: `train()` may build the model anew, and turns the model's own checkpointing on.
        model = context["model"]
        self._unhook()
        is_ddp = args.parallel_mode == ParallelMode.DISTRIBUTED and not args.fsdp
        self._supervisor.start(model, ddp_ranks=args.world_size if is_ddp else 1, obstacle=_obstacle(args))
        if self._supervisor.wants_batches:
            # A callback is never shown the batch, but the model is.
            observe = partial(self._observe, model, context["optimizer"], args.gradient_accumulation_steps)
            self._hook = model.register_forward_pre_hook(
                _CallWatcher(observe), prepend=True, with_kwargs=True
            )

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        if not self._supervisor.wants_batches:
            self._unhook()

    def on_train_end(self, args: TrainingArguments, state: Any, control: Any, **context: Any) -> None:
        self._unhook()
        if not args.torch_compile:
            self._supervisor.report_idle_regions(context["model"])

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _observe(self, model: nn.Module, optimizer: Any, accumulate: int, call: _Call) -> None:
        if not self._supervisor.is_due(call):
            return
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
            optimizer = optimizer.optimizer
        loss = _ModelLoss()
        # There is no autocast to give: accelerate has put it in the model's forward.
        step = Step(call, loss, optimizer_like(optimizer, model), accumulate=accumulate)
        try:
            self._supervisor.validate_batch(model, step)
        except CkconfError:
            self._unhook()
            raise
        if loss.is_stand_in and self._supervisor.policy.validate.budget is not None:
            self._supervisor.warn(
                "the loss is computed outside the model, so the estimate leaves out its memory. "
                "To count it, give the callback step=ckconf.Step(batch, loss)."
            )


class _ModelLoss:
    """The loss that the model returns, or a stand-in where the trainer computes its own."""

    is_stand_in = False

    def __call__(self, model: nn.Module, call: _Call) -> torch.Tensor:
        output = model(*call[0], **call[1])
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return output["loss"].mean()
        tensors = Holdings(output).tensors
        first = next((tensor for tensor in tensors if tensor.requires_grad), tensors[0])
        self.is_stand_in = first.numel() > 1
        return first.mean()


class _CallWatcher:
    """A forward pre-hook that reports training calls. In a copied or pickled model it does nothing."""

    def __init__(self, observe: Callable[[_Call], None] | None = None) -> None:
        self._observe = observe

    @torch.compiler.disable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._observe is not None and model.training and torch.is_grad_enabled():
            self._observe((args, kwargs))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _obstacle(args: TrainingArguments) -> str | None:
    if args.deepspeed:
        return "no estimate follows DeepSpeed"
    if args.n_gpu > 1:
        return "no estimate follows DataParallel; launch with torchrun"
    return None
