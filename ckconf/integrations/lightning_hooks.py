"""The hooks of the Lightning callback. They import neither of the two packages that Lightning comes as."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel

from ckconf.integrations.isolation import reads_iterator
from ckconf.integrations.steps import SkippedBatch
from ckconf.integrations.supervisor import Supervisor
from ckconf.memory import Step


class SupervisingHooks:
    """Tells a supervisor of a `Trainer`'s batches and steps."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not before: the model may be built, sharded and moved to its device as late as `configure_model`.
        is_ddp = isinstance(trainer.strategy.model, DistributedDataParallel)
        self._supervisor.start(
            pl_module,
            trainer.optimizers,
            loss_code=[pl_module.training_step],
            ddp_ranks=trainer.world_size if is_ddp else 1,
            obstacle=self._obstacle(trainer, pl_module),
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        loss = partial(_training_loss, pl_module, batch_idx)
        self._supervisor.before_forward(Step(batch, loss, accumulate=trainer.accumulate_grad_batches))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self._supervisor.end_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._supervisor.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._supervisor.stop()

    def _obstacle(self, trainer: Any, pl_module: Any) -> str | None:
        if any(kind.__name__ == "DeepSpeedStrategy" for kind in type(trainer.strategy).__mro__):
            return "no estimate follows DeepSpeed"
        step = pl_module.training_step
        takes_iterator = "dataloader_iter" in inspect.signature(step).parameters or reads_iterator(step)
        if self._supervisor.worst_case is None and (takes_iterator or not pl_module.automatic_optimization):
            return "training_step drives the loop itself; give the callback step=ckconf.Step(batch, loss)"
        return None


def _training_loss(module: Any, batch_idx: int, _: Any, batch: Any) -> torch.Tensor:
    """`training_step` in the trainer's precision, with nothing logged."""
    step = module.training_step
    with (
        patch.object(module, "log", _ignore),
        patch.object(module, "log_dict", _ignore),
        module.trainer.precision_plugin.train_step_context(),
    ):
        output = step(batch, batch_idx) if len(inspect.signature(step).parameters) > 1 else step(batch)
    if output is None:
        raise SkippedBatch
    return output["loss"] if isinstance(output, Mapping) else output


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
