"""A callback for Lightning's `Trainer`."""

import inspect
from collections.abc import Mapping
from functools import partial
from os import PathLike
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from ckconf.integrations.supervisor import SkippedBatch, Supervisor, optimizer_like
from ckconf.memory import Step
from ckconf.policy import PolicyLike
from ckconf.transform import Handle

__all__ = ["PolicyCallback"]

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class PolicyCallback(Callback):
    """Applies a policy as fitting begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    Validation is on `step`, if given as the worst case; else on the first real batch, and again before any
    larger one. If it fails, `BudgetError` stops the training and the policy comes off. The policy's paths
    start at the `LightningModule`, which is also the model that `step.loss` is given.
    """

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        step: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self._supervisor = Supervisor(policy, step, offload_dir)
        self._has_step = step is not None

    @property
    def handle(self) -> Handle | None:
        """None until training has begun."""
        return self._supervisor.handle

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not before: the model may be built, sharded and moved to its device as late as `configure_model`.
        ranks = trainer.world_size if isinstance(trainer.strategy, DDPStrategy) else 1
        self._supervisor.start(pl_module, ddp_ranks=ranks, obstacle=self._obstacle(trainer, pl_module))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._supervisor.is_due(batch):
            optimizer = trainer.optimizers[0]  # with no groups, Lightning's stand-in for none
            step = Step(
                batch,
                partial(_training_loss, batch_idx=batch_idx),
                optimizer_like(optimizer, pl_module) if optimizer.param_groups else None,
                autocast=_AUTOCAST.get(str(trainer.precision)),
                accumulate=trainer.accumulate_grad_batches,
            )
            self._supervisor.validate_batch(pl_module, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._supervisor.report_idle_regions(pl_module)

    def _obstacle(self, trainer: Trainer, pl_module: LightningModule) -> str | None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            return "no estimate follows DeepSpeed"
        takes_iterator = "dataloader_iter" in inspect.signature(pl_module.training_step).parameters
        if not self._has_step and (takes_iterator or not pl_module.automatic_optimization):
            return "training_step drives the loop itself; give the callback step=ckconf.Step(batch, loss)"
        return None


def _training_loss(module: LightningModule, batch: Any, *, batch_idx: int) -> torch.Tensor:
    """`training_step`, with nothing logged."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with patch.object(module, "log", _ignore), patch.object(module, "log_dict", _ignore):
        output: Any = module.training_step(batch, batch_idx) if takes_index else module.training_step(batch)
    if output is None:
        raise SkippedBatch
    return output["loss"] if isinstance(output, Mapping) else output


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
