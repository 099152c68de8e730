"""Inputs, outputs and activations that are changed in place."""

import torch
from torch import nn

from tests.hazards.case import (
    ROWS,
    Case,
    D,
    Does,
    Net,
    around,
    case,
    data,
    large_step,
    mlp,
    numbered,
    plain_step,
)


@case
def inplace_on_input():
    block = nn.Sequential(nn.ReLU(inplace=True), mlp())
    note = "the region overwrites its input, and the caller goes on to use the overwritten value"
    return Case(Net(block, lambda block, h: block(h) + h), "block", plain_step, note)


@case
def input_mutated_after():
    def call(block, h):
        h += block(h)
        return h

    note = "an in-place residual overwrites the region's input after the region has run"
    return Case(Net(nn.Sequential(nn.Tanh(), mlp()), call), "block", plain_step, note)


@case
def output_mutated_after():
    model = Net(mlp(), lambda block, h: block(h).add_(h).relu_())
    note = "the caller writes in place into the region's output, which is a view"
    return Case(model, "block", lambda model: plain_step(model, 2, 3, D), note)


@case
def large_input_overwritten():
    block = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp())
    model = Net(block, lambda block, h: block(h) + h)
    return Case(model, "block", lambda model: plain_step(model, ROWS, D), "a write that is not idempotent")


@case
def large_input_overwritten_afterwards():
    def call(block, h):
        h += block(h)
        return h.sin()

    block = nn.Sequential(Does(lambda self, x: (x + 1).sin()), mlp())
    return Case(Net(block, call), "block", large_step, "the input is on its way to the disk by then")


@case
def preallocated_cache():
    def attend(self, x, cache, start):
        cache[start : start + len(x)] = x.detach().sin()
        return self.body(x * cache.mean(0) + cache[: len(x)].cos())

    def call(block, h):
        cache = torch.ones(ROWS, D)
        return torch.cat([block(part, cache, i * len(part)) for i, part in enumerate(h.chunk(2))])

    return Case(Net(Does(attend, body=mlp()), call), "block", large_step, "each call fills in one argument")


@case
def statistics_changed_in_place():
    def normalise(self, x):
        wide = x.repeat(1, 8)
        with torch.no_grad():
            peak = wide.amax(1, keepdim=True)
            shifted = wide - peak
            peak.abs_().add_(1)
            spread = torch.var(shifted, 1, keepdim=True, out=torch.empty(0))
        return (
            x * shifted[:, :D] / peak * spread * wide.square().mean(1, keepdim=True).add_(1).rsqrt()
        ).sin()

    return around(normalise, "a held reduction is read, then overwritten")


@case
def residual_in_place_on_an_unsaved_input():
    def call(block, h):
        h += block(h)
        return h

    block = Does(lambda self, x: self.body(x * 0.5), body=mlp())
    note = "autograd never saved the input, so the caller may overwrite it"
    return Case(Net(block, call), "block", lambda model: plain_step(model, 2, 9, D), note)


@case
def input_first_overwritten_late():
    def halve(self, x):
        return self.body(x.mul_(0.5) if self.in_place else x)

    def step(model, number):
        model.block.in_place = number >= 5
        return large_step(model)

    model = Net(Does(halve, body=mlp(), in_place=False), lambda block, h: block(h) + h)
    return Case(model, "block", numbered(step), "no early step shows the write", steps=6)


@case
def input_first_overwritten_late_by_the_caller():
    def call(block, h, in_place):
        return h.add_(block(h)) if in_place else h + block(h)

    def step(model, number):
        loss = model(data(ROWS, D), number >= 5)
        loss.backward()
        return loss

    model = Net(Does(lambda self, x: self.body(x * 0.5), body=mlp()), call)
    return Case(model, "block", numbered(step), "the residual turns in-place after the warm-up", steps=6)


@case
def data_assigned_after_a_save():
    def binarise(self, x):
        shortcut = self.shortcut(x)
        x.data = x.data.sign()
        return shortcut + self.body(x)

    block = Does(binarise, shortcut=nn.Linear(D, D), body=mlp())
    return Case(Net(block), "block", plain_step, "the shortcut's backward reads the input's new data")


@case
def data_of_an_activation_assigned_after_a_save():
    def binarise(self, x):
        wave = x.sin()
        x.data = x.data.sign()
        return wave + x

    return around(binarise, "as above, for a tensor that the region made")


@case
def data_of_a_saved_result_assigned():
    def binarise(self, x):
        squashed = x.tanh()
        squashed.data = squashed.data.sign()
        return squashed * x

    return around(binarise, "the backward of tanh reads the values that it gave, and not the new data")


@case
def time_stepped_in_place_once_the_unroll_grows():
    def step(model, number):
        h, time = model.stem(data()), torch.ones(6, 1)
        for turn in range(1 + (number > 4)):
            if turn:
                time -= 0.1
            h = model.block(h, time)
        h.square().mean().backward()

    block = Does(lambda self, x, time: self.body(x * time.cos()), body=mlp())
    return Case(Net(block), "block", numbered(step), "a second input is first written late", steps=6)
