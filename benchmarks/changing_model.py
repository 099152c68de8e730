"""The model of `benchmarks.changing_runs`: blocks that mix rows, an MLP in each that does not, and a head.

Each module does what its `changes` name, and the training loop sets those anew for every step.
"""

import logging
import random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import Places
from benchmarks.harness.steering import Steered

WIDTH, CLASSES = 8, 11
PLACES = Places(block=r"blocks\.\d", part=r"blocks\.\d\.mlp", head="head")

BLOCK_CHANGES = [
    "loss_returned",
    "loss_in_attribute",
    "same_output_twice",
    "output_and_view",
    "input_returned",
    "overwrites_input",
    "writes_buffer",
    "replaces_attribute",
    "reads_attribute",
    "python_random",
    "dropout",
    "hook_on_input",
    "hook_on_output",
    "hook_on_weight",
    "transposes_for_mlp",
    "adds_mlp_in_place",
]
MLP_CHANGES = [
    "mlp_loss_in_attribute",
    "mlp_overwrites_input",
    "mlp_writes_buffer",
    "mlp_counts_calls",
    "mlp_python_random",
    "mlp_dropout",
    "mlp_noise",
    "mlp_hook_on_input",
    "mlp_scales_by_length",
]


def halved(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient * 0.5


class Mlp(Steered):
    """Logs the rows of each input that has values, which tells whether tiles ran without being state."""

    def __init__(self, holder: str, steering: str) -> None:
        super().__init__(holder, steering, WIDTH, WIDTH)
        self.register_buffer("gain", torch.ones(WIDTH))
        self.changes: frozenset[str] = frozenset()
        self.calls = 0
        self.loss: Tensor | None = None

    def forward(self, x: Tensor, argument: object = None) -> Tensor:
        if type(x) is Tensor and not x.is_meta:
            logging.getLogger(__name__).debug("%d rows", x.shape[:-1].numel())
        does = self.changes.__contains__
        if does("mlp_hook_on_input") and x.requires_grad:
            x.register_hook(halved)
        if does("mlp_overwrites_input"):
            x.mul_(0.5)
        if does("mlp_writes_buffer"):
            self.gain.mul_(0.99)
        if does("mlp_counts_calls"):
            self.calls += 1
        y = super().forward(x * (self.gain + 0.01 * self.calls), argument)
        if does("mlp_loss_in_attribute"):
            self.loss = y.abs().mean()
        if does("mlp_python_random"):
            y = y * random.random()
        if does("mlp_noise"):
            y = y + 0.1 * torch.randn_like(y)
        if does("mlp_scales_by_length") and x.shape[1] > 60:
            y = y * 1.01
        return F.dropout(y, 0.2) if does("mlp_dropout") else y


class Block(nn.Module):
    def __init__(self, mlp: Mlp, is_chained: bool) -> None:
        super().__init__()
        self.is_chained = is_chained  # its second output follows from its first, so it cannot be `reentrant`
        self.linear, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.norm, self.mlp = nn.BatchNorm1d(WIDTH), mlp
        self.register_buffer("memory", torch.randn(160, WIDTH))
        self.latest = torch.randn(160, WIDTH)
        self.changes: frozenset[str] = frozenset()
        self.loss: Tensor | None = None

    def forward(self, x: Tensor, side: Tensor, argument: object) -> tuple[Tensor, Tensor, Tensor | None]:
        does = self.changes.__contains__
        if does("hook_on_input") and x.requires_grad:
            x.register_hook(halved)
        if does("hook_on_weight") and self.linear.bias.requires_grad:
            self.linear.bias.register_hook(halved)
        if does("overwrites_input"):
            x.mul_(0.5)
        hidden = self._with_mlp(self.norm(self.linear((x + side).tanh())) + self.memory.mean(0), argument)
        if does("writes_buffer"):
            self.memory.mul_(0.9)
        if does("reads_attribute"):
            hidden = hidden + self.latest.mean(0)
        if does("replaces_attribute"):
            self.latest = hidden.detach().sin()
        if does("python_random"):
            hidden = hidden * random.random()
        y = x + F.dropout(hidden.sin(), 0.2 * does("dropout"))
        if does("hook_on_output") and y.requires_grad:
            y.register_hook(lambda gradient: None if gradient is None else gradient.clamp(-1e-3, 1e-3))
        if does("loss_in_attribute"):
            self.loss = self.router(hidden).square().mean()
        loss = self.router(hidden.cos()).square().mean() if does("loss_returned") else None
        if does("same_output_twice"):
            return y, y, loss
        if does("output_and_view"):
            return y, y[:1], loss
        return y, side if does("input_returned") else (y if self.is_chained else hidden.tanh()) * 0.5, loss

    def _with_mlp(self, hidden: Tensor, argument: object) -> Tensor:
        tokens = hidden.view(2, -1, WIDTH)
        if "transposes_for_mlp" in self.changes:
            tokens = hidden.view(-1, 2, WIDTH).transpose(0, 1)
        update = self.mlp(tokens, argument)
        return (tokens.add_(update) if "adds_mlp_in_place" in self.changes else tokens + update).flatten(0, 1)


class Model(nn.Module):
    """It has no `forward`, since what happens between its parts changes with the loop."""

    def __init__(self, blocks: list[Block], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(WIDTH, WIDTH), nn.ModuleList(blocks), head
