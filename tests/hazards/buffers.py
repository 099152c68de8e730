"""Buffers that forward writes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations

from tests.hazards.case import ROWS, Case, D, Does, Net, around, case, data, large_step, mlp, plain_step


@case
def batchnorm_stats():
    note = "recomputation updates the running statistics a second time"
    return Case(Net(mlp(nn.BatchNorm1d(D))), "block", plain_step, note)


@case
def spectral_norm():
    layer = parametrizations.spectral_norm(nn.Linear(D, D))
    with torch.no_grad():  # move the weight so that the iteration is far from converged
        layer.parametrizations.weight.original.copy_(data(D, D, seed=3))
    note = "each forward runs a power iteration, so recomputation sees another weight"
    return Case(Net(mlp(layer)), "block", plain_step, note)


class EmaCodebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, D))

    def forward(self, x):
        assignment = F.one_hot(torch.cdist(x.detach(), self.codes).argmin(1), 4).float()
        nearest = assignment @ self.codes
        centres = assignment.T @ x.detach() / assignment.sum(0).clamp(min=1)[:, None]
        self.codes.data.lerp_(centres, 0.3)
        return x + (nearest - x).detach()


@case
def ema_codebook():
    note = "the codebook is read, then updated through .data, which bumps no version counter"
    return Case(Net(mlp(EmaCodebook())), "block", plain_step, note)


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * (self.calls / 10).clamp(max=1)


@case
def step_counter():
    def step(model):
        loss = model(data()) + model(data(seed=1))
        loss.backward()
        return {"loss": loss}

    note = "a counter buffer scales the output; two pending forwards each saw their own value"
    return Case(Net(mlp(WarmUp())), "block", step, note)


class Queue(nn.Module):
    def __init__(self, first_write):
        super().__init__()
        self.register_buffer("keys", torch.randn(ROWS, D))
        self.calls = 0
        self.first_write = first_write

    def forward(self, x):
        out = x * self.keys.mean(0)
        self.calls += 1
        if self.calls >= self.first_write:
            self.keys.data.mul_(0.5).add_(x.detach().mean(0))
        return out


@case
def large_buffer_written_through_data():
    return Case(Net(mlp(Queue(1))), "block", plain_step, "no version counter tells of the write")


@case
def large_buffer_first_written_late():
    return Case(Net(mlp(Queue(4))), "block", plain_step, "the writes begin after the first steps")


@case
def buffer_written_through_numpy():
    def count(self, x):
        self.calls.numpy()[:] += 1
        return x.sin()

    return around(count, "no op shows the write", calls=torch.zeros(D))


@case
def buffer_written_through_an_array():
    def count(self, x):
        np.asarray(self.calls)[:] += 1
        return x * self.calls.clone()

    return around(count, "no op shows the write", calls=torch.zeros(D))


@case
def fake_quantisation():
    block = mlp(quantization.FakeQuantize(), quantization.FusedMovingAvgObsFakeQuantize())
    return Case(Net(block), "block", large_step, "observers move the range that they round to")


@case
def state_updated_with_gradients_on():
    def track(self, x):
        if torch.is_grad_enabled():
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return x

    return around(track, "a reentrant first run would skip the update", mean=torch.zeros(D))


@case
def buffer_resized_between_steps():
    layer = Does(lambda self, x: x * self.table[: len(x)], table=torch.randn(ROWS, D))

    def step(model):
        results = large_step(model)
        layer.table.resize_(len(layer.table) + 1, D).normal_()
        return results

    return Case(Net(mlp(layer)), "block", step, "a watched buffer must be an ordinary tensor again")
