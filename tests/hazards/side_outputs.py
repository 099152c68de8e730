"""What leaves a module other than as its result."""

from contextlib import suppress
from functools import lru_cache

import torch
from torch import nn

from tests.hazards.case import Case, D, Does, Net, case, data, mlp, numbered


def loss_added_in_place(first):
    def add(self, x):
        if self.is_on:
            self.losses[1] += x.square().mean()
        return x

    def step(model, number):
        layer.is_on, layer.losses = number >= first, torch.zeros(2)
        loss = model(data()) + layer.losses.sum()
        loss.backward()
        return loss

    layer = Does(add)
    return Case(Net(mlp(layer)), "block", numbered(step), "the loop's own tensor gets a history", steps=5)


@case
def loss_added_in_place_from_the_start():
    return loss_added_in_place(1)


@case
def loss_added_in_place_late():
    return loss_added_in_place(4)


@case
def hook_takes_an_activation_and_stops_forward():
    def step(model, number):
        def take(module, args, output):
            taken.append(output)
            if number > 3:
                raise StopIteration

        taken = []
        if number <= 3:
            taken.append(model(data()))
        else:
            with suppress(StopIteration), model.block[0].register_forward_hook(take):
                model(data())
        taken[0].square().mean().backward()
        return taken

    return Case(Net(mlp()), "block", numbered(step), "a feature loss begins late", steps=5)


@case
def mean_gathered_by_a_hook():
    sums, counts = {"block": 0.0}, {"block": 0}

    def gather(module, args, output):
        sums["block"] += output.detach().abs().sum()
        counts["block"] += output.numel()

    def step(model, number):
        model(data()).backward()
        return sums["block"] / counts["block"]

    model = Net(mlp())
    model.block[0].register_forward_hook(gather)
    return Case(model, "block", numbered(step), "the sum and the count must both be of one run")


@case
def cached_table_meets_a_new_length():
    table = lru_cache(lambda length: torch.full((D,), 1 / length))
    table(6)
    model = Net(nn.Sequential(Does(lambda self, x: x * table(len(x))), mlp()))

    def step(model, number):
        model(data(6 + (number > 3), D)).backward()

    return Case(model, "block", numbered(step), "the cache keeps a tensor that a late call made", steps=5)


def output_also_kept(returned):
    def keep(self, x):
        skips.append(hidden := self.body(x))
        return returned(hidden)

    def step(model, number):
        loss = model(data()) + skips.pop().sin().mean()
        loss.backward()
        return loss

    skips = []
    return Case(Net(Does(keep, body=mlp())), "block", numbered(step), "as for a U-Net's skip connection")


@case
def output_also_kept_in_a_list():
    return output_also_kept(lambda hidden: hidden)


@case
def base_of_the_output_kept_in_a_list():
    return output_also_kept(lambda hidden: hidden.view_as(hidden))


@case
def gradient_statistics_gathered_from_a_late_step():
    def watch(self, x):
        scores = self.scores
        if self.is_on and x.requires_grad:
            x.register_hook(lambda gradient: (scores.add_(gradient.abs().sum(0)), None)[1])
        return x

    def step(model, number):
        layer.is_on = number > 3
        model(data()).backward()

    layer = Does(watch, scores=torch.zeros(D))
    return Case(Net(mlp(layer)), "block", numbered(step), "with gradients off there is no hook", steps=5)


@case
def hessians_gathered_by_a_hook():
    hessians, counts = {place: torch.zeros(D, D) for place in range(300)}, {"rows": 0}

    def gather(module, args, output):
        hessians[len(hessians) - 1].addmm_(output.detach().T, output.detach())
        counts["rows"] += len(output)

    def step(model, number):
        model(data()).backward()
        return hessians[299].clone(), counts["rows"]

    model = Net(mlp())
    model.block[0].register_forward_hook(gather)
    return Case(model, "block", numbered(step), "a large model has hundreds of layers")
