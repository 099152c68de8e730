"""A callback for Lightning's `Trainer`."""

from lightning.pytorch import Callback

from ckconf.integrations.lightning_hooks import SupervisingHooks

__all__ = ["PolicyCallback"]


class PolicyCallback(SupervisingHooks, Callback):
    """Applies a policy as fitting begins, and validates it: `Trainer(callbacks=[PolicyCallback("full")])`.

    The estimate is of `step`, if given as the worst case; else of the first real batch, and of any later one,
    in training or validation, that may be over a limit. The run is measured too. If a limit is not met,
    `BudgetError` stops the training and the policy comes off. The policy's paths start at the
    `LightningModule`, which is also the model that `step.loss` is given.
    """
