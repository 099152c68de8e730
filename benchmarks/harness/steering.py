"""The ways in which a level can steer a layer. At level 0, each is an MLP that treats every row by itself."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.harness.holders import HOLDERS


class ScaledGradient(torch.autograd.Function):
    """The identity, with a gradient that is 1% larger at level 1. `read` gives the level, in backward."""

    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + 0.01 * ctx.read()), None


def scale_inside(layer, hidden, read):
    return layer.down((hidden * (1 + 0.01 * read())).tanh())


def scale_last(layer, hidden, read):
    """No tensor that backward needs depends on the level."""
    return layer.down(hidden.tanh()) * (1 + 0.01 * read())


def scale_few_columns(layer, hidden, read):
    scaled = torch.cat([hidden[..., :1] * (1 + 0.01 * read()), hidden[..., 1:]], -1)
    return layer.down(scaled.tanh())


def shift(layer, hidden, read):
    return layer.down((hidden + 0.5 * read()).tanh())


def branch(layer, hidden, read):
    """Both ways save tensors of the same shapes."""
    return layer.down(hidden.sigmoid() if read() else hidden.tanh())


def extra_op(layer, hidden, read):
    return layer.down((hidden.sin() if read() else hidden).tanh())


def dropout_rate(layer, hidden, read):
    return layer.down(F.dropout(hidden.tanh(), 0.3 * float(read())))


def adapter(layer, hidden, read):
    return (layer.other if read() else layer.down)(hidden.tanh())


def detach(layer, hidden, read):
    """No value depends on the level."""
    return layer.down((hidden.detach() if read() else hidden).tanh() + hidden)


def mix_rows(layer, hidden, read):
    return layer.down((hidden - hidden.mean(-2, keepdim=True) if read() else hidden).tanh())


def backward_factor(layer, hidden, read):
    level = float(read())
    return layer.down(ScaledGradient.apply(hidden, lambda: level).tanh())


def read_in_backward(layer, hidden, read):
    """Backward goes by the level of its own time, and not by forward's."""
    return layer.down(ScaledGradient.apply(hidden, read).tanh())


STEERINGS = {
    steering.__name__: steering
    for steering in (
        scale_inside,
        scale_last,
        scale_few_columns,
        shift,
        branch,
        extra_op,
        dropout_rate,
        adapter,
        detach,
        mix_rows,
        backward_factor,
        read_in_backward,
    )
}


class Steered(nn.Module):
    """An MLP with one of `HOLDERS` and one of `STEERINGS`. `argument` is what the holder's `set` returned."""

    def __init__(self, holder: str, steering: str, width: int, outputs: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 12)
        self.down = nn.Linear(12, outputs)
        if steering == "adapter":
            self.other = nn.Linear(12, outputs)
        self.holder, self.steering = HOLDERS[holder](), STEERINGS[steering]

    def forward(self, x, argument=None):
        return self.steering(self, self.up(x), lambda: self.holder(argument))
