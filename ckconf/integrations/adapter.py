"""What the callbacks of all trainers share."""

from os import PathLike

from ckconf.memory import Step
from ckconf.policy import PolicyLike
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training
from ckconf.transform import Handle


class Adapter:
    """`ckconf run` overrides the two private methods, to bring in the script's other models."""

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        step: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
    ) -> None:
        self.supervisor = Supervisor(policy, worst_case=step, offload_dir=offload_dir)

    @property
    def handle(self) -> Handle | None:
        """None until training has begun."""
        return self.supervisor.handle

    def _start(self, training: Training, obstacle: str | None) -> None:
        self.supervisor.start(training, obstacle=obstacle)

    def _before_batch(self, step: Step, *, has_fallback: bool = False) -> None:
        self.supervisor.before_batch(step, has_fallback=has_fallback)
