"""The optimizers that `train.optimizer` names."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf.jobs.settings import import_extra
from ckconf.transform.roles import modules_of_heads

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]

_OF_TORCH: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw_fused": partial(torch.optim.AdamW, fused=True),
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


def optimizer_for(name: str, model: nn.Module, lr: float) -> MakeOptimizer:
    """A function of the trainable parameters of `model`, or of a model like it."""
    if name == "adamw_8bit":
        bnb = import_extra("bitsandbytes", extra="bitsandbytes", needed_by="train.optimizer=adamw_8bit")
        return partial(bnb.optim.AdamW8bit, lr=lr)
    if name == "muon":
        return partial(MuonWithAdamW, is_hidden=_hidden_matrices(model), lr=lr)
    return partial(_OF_TORCH[name], lr=lr)


def _hidden_matrices(model: nn.Module) -> list[bool]:
    """For each trainable parameter, whether it is a matrix that is neither an embedding nor the head."""
    outer = modules_of_heads(model) | {each for each in model.modules() if isinstance(each, nn.Embedding)}
    excluded = {weight for module in outer for weight in module.parameters()}
    return [each.dim() == 2 and each not in excluded for each in model.parameters() if each.requires_grad]


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the hidden matrices, which are all that it is meant for, and AdamW for the rest."""

    def __init__(self, parameters: Iterable[Tensor], is_hidden: list[bool], lr: float) -> None:
        weights: dict[bool, list[Tensor]] = {True: [], False: []}
        for parameter, hidden in zip(parameters, is_hidden, strict=True):
            weights[hidden].append(parameter)
        # Scaled so, Muon takes the learning rate that suits AdamW.
        kinds: dict[bool, Any] = {
            True: partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
            False: torch.optim.AdamW,
        }
        self._parts = [kinds[hidden](each, lr=lr) for hidden, each in weights.items() if each]
        super().__init__([group for part in self._parts for group in part.param_groups], {})
        for part in self._parts:
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.step()
