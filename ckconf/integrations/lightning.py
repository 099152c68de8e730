"""A callback for Lightning's `Trainer`."""

from os import PathLike

from lightning.pytorch import Callback

from ckconf.integrations.lightning_hooks import SupervisingHooks
from ckconf.integrations.supervisor import Supervisor
from ckconf.memory import Step
from ckconf.policy import PolicyLike
from ckconf.transform import Handle

__all__ = ["PolicyCallback"]


class PolicyCallback(SupervisingHooks, Callback):
    """Applies a policy as fitting begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    The estimate is of `step`, if given as the worst case; else of the first real batch, and again before any
    larger one. The first steps are measured too. If a limit is not met, `BudgetError` stops the training and
    the policy comes off. The policy's paths start at the `LightningModule`, which is also the model that
    `step.loss` is given.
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
