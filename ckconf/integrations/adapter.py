"""What the callbacks of all trainers share."""

from collections.abc import Callable
from os import PathLike

from torch import nn

from ckconf.memory import Step
from ckconf.memory.step import in_trial
from ckconf.policy import PolicyLike
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training
from ckconf.transform import Handle


class Adapter:
    """`ckconf run` overrides the private members, to bring in the script's other models."""

    handle: Handle | None = None  # until training or evaluation has begun

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        step: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self.supervisor = Supervisor(policy, worst_case=step, offload_dir=offload_dir)

    @property
    def _is_superseded(self) -> bool:
        return False

    def _begins_evaluation(self, model: nn.Module, start: Callable[[], None]) -> bool:
        """Supervises one that is no part of a training. If this is true, the supervisor's `pause` ends it."""
        supervisor = self.supervisor
        if supervisor.is_active or in_trial() or self._is_superseded:
            return False
        known = supervisor.training.models if self.handle else []
        if not (set(model.modules()).intersection(known) and supervisor.resume()):
            start()
        return supervisor.is_active

    def _start(self, training: Training, obstacle: str | None) -> None:
        self.handle = self.supervisor.start(training, obstacle=obstacle)

    def _before_batch(self, step: Step, *, has_fallback: bool = False) -> None:
        self.supervisor.before_batch(step, has_fallback=has_fallback)
