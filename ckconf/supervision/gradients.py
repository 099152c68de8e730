"""The gradients that are already on the device as a batch begins."""

from dataclasses import replace

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ckconf._torch.tensors import version_of
from ckconf.memory import Step
from ckconf.memory.meter import held_storages
from ckconf.supervision.batches import CallLoss
from ckconf.supervision.training import Training


class Gradients:
    """A loop does not say whether it accumulates, or when it clears gradients. They show it themselves."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._at_step_end = WeakIdKeyDictionary()  # each gradient's version
        self._are_never_freed = False

    def end_step(self) -> None:
        present = self._present()
        self._are_never_freed = any(each in self._at_step_end for each in present)
        self._at_step_end = WeakIdKeyDictionary({each: version_of(each) for each in present})

    def counted_in(self, step: Step) -> Step:
        """The step in a form that has the gradients which its own parameters now hold."""
        if self._training.is_own or not step.gradients or step.accumulate > 1:
            return step
        if not (present := self._own(step)):
            return step
        is_untouched = all(self._at_step_end.get(each) == version_of(each) for each in present)
        if is_untouched and not self._are_never_freed:
            return replace(step, late_zero_grad=True)
        return replace(step, accumulate=2)

    def bytes_beside(self, step: Step) -> int:
        """Of those that the step does not make again: another model's, or with gradients off, all."""
        own = set(map(id, self._own(step))) if step.gradients else set()
        idle = [each for each in self._present() if id(each) not in own]
        return sum(held_storages(idle, None, [self._training.device]).values())

    def _own(self, step: Step) -> list[Tensor]:
        return _of(*step.loss.modules) if isinstance(step.loss, CallLoss) else self._present()

    def _present(self) -> list[Tensor]:
        return _of(*self._training.models)


def _of(*modules: nn.Module) -> list[Tensor]:
    weights = nn.ModuleList(modules).parameters()
    return [each.grad for each in weights if each.is_leaf and each.grad is not None]
