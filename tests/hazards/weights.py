"""Parameters that are swapped, frozen, written or computed."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.hazards.case import ROWS, Case, D, Does, Net, around, case, data, mlp, numbered, plain_step, weight


@case
def functional_call():
    def step(model):
        shifted = {name: value * 1.5 for name, value in model.named_parameters()}
        loss = torch.func.functional_call(model, shifted, (data(),))
        loss.backward()
        return {"loss": loss}

    note = "forward ran with substituted parameters that are gone again by backward"
    return Case(Net(mlp()), "block", step, note)


@case
def parametrize_cached():
    def call(block, h):
        with parametrize.cached():
            return block(block(h))

    block = mlp(parametrizations.weight_norm(nn.Linear(D, D)))
    note = "the second call takes its weight from a global cache that is gone by backward"
    return Case(Net(block, call), "block", plain_step, note)


class Decaying(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, D))

    def forward(self, x):
        self.weight.data.mul_(0.9)
        return x @ self.weight.T @ self.weight / ROWS


@case
def parameter_written_in_forward():
    def call(block, h):
        return block(h).tanh()

    return Case(Net(mlp(Decaying()), call), "block", plain_step, "forward rescales a weight through .data")


@case
def frozen_for_one_forward():
    def call(block, h):
        block.requires_grad_(False)
        fooled = block(h)
        block.requires_grad_(True)
        return fooled + block(h.detach())

    return Case(Net(mlp(), call), "block", plain_step, "a critic is trainable again by backward")


@case
def frozen_before_backward():
    def step(model):
        loss = model.requires_grad_(True)(data())
        model.block[0].requires_grad_(False)
        loss.backward()
        return {"loss": loss}

    return Case(Net(mlp()), "block", step, "a layer is frozen between forward and backward")


@case
def weights_binarised_through_data():
    def binarise(self, x):
        if not hasattr(self.weight, "real_valued"):
            self.weight.real_valued = self.weight.data.clone()
        self.weight.real_valued = self.weight.real_valued + 0.3
        self.weight.data = self.weight.real_valued.sign()
        return x * self.weight

    return around(binarise, "state hangs on the parameter, whose data is swapped", weight=weight(ROWS, D))


@case
def weight_swapped_and_put_back():
    def noisy(self, x):
        clean = self.weight.data
        self.weight.data = clean + torch.randn_like(clean)
        x = x + self.weight
        self.weight.data = clean
        return x

    return around(noisy, "the parameter has other data for one op", weight=weight(ROWS, D))


@case
def weight_from_a_hypernetwork():
    def call(block, h):
        block[1].scale = h.mean(0)
        return block(h)

    return around(lambda self, x: x * self.scale, "an attribute is part of the outer graph", call)


@case
def pruned_and_renormalised():
    def look_up(self, x):
        return self.pruned(x) * self.table(torch.arange(len(x)) % 300)

    pruned = prune.l1_unstructured(nn.Linear(D, D), "weight", 0.5)
    return around(
        look_up, "stock layers that set weights", pruned=pruned, table=nn.Embedding(300, D, max_norm=1)
    )


@case
def parametrize_cached_around_one_call():
    def step(model):
        with parametrize.cached():
            loss = model(data(2, 9, D))
        loss.backward()
        return loss

    block = mlp(parametrizations.weight_norm(nn.Linear(D, D)))
    return Case(Net(block), "block", step, "a trial run would fill the cache with a weight of its own")


class Distiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(D, D).requires_grad_(False)
        self.teacher.register_buffer("centre", torch.zeros(ROWS, D))

    def note(self, layer, args, output):
        self.is_noted = True


def changed_but_not_read(attach):
    def step(model, number):
        loss = model(data())
        if number != 3:
            with torch.no_grad():
                for each in distiller.state_dict().values():
                    each.add_(0.1)
        loss.backward()
        return loss

    model, distiller = Net(mlp()), Distiller()
    attach(model.block, distiller)
    return Case(model, "block", numbered(step), "an average is updated before backward", steps=6)


@case
def teacher_behind_a_hook_updated_before_backward():
    return changed_but_not_read(lambda block, distiller: block[0].register_forward_hook(distiller.note))


@case
def idle_adapter_updated_before_backward():
    return changed_but_not_read(lambda block, distiller: block[0].add_module("average", distiller))


@case
def average_held_as_a_parameter_first_written_late():
    def follow(self, x):
        self.calls += 1
        if self.calls == 5:
            self.average.data.lerp_(x.detach(), 0.1)
        return x

    average = nn.Parameter(torch.zeros(ROWS, D), requires_grad=False)
    found = around(follow, "no later tensor of that call shows the write", average=average, calls=0)
    return replace(found, steps=6)


@case
def frozen_for_the_end_of_forward():
    def twice(self, x):
        x = self.layer(x).tanh()
        self.layer.requires_grad_(False)
        x = self.layer(x).sin()
        self.layer.requires_grad_(True)
        return x

    block = Does(twice, layer=nn.Linear(D, D))
    return Case(Net(block), "block", plain_step, "a replay that stops early never thaws it")


@case
def frozen_by_forward_in_some_steps():
    def scheduled(self, x):
        return self.last(self.first.requires_grad_(self.is_trained)(x).tanh())

    def step(model, number):
        model.block.is_trained = number % 2 == 0
        (loss := model(data())).backward()
        return loss

    block = Does(scheduled, first=nn.Linear(D, D), last=nn.Linear(D, D))
    return Case(Net(block), "block", numbered(step), "the flag changes inside the call", steps=6)


@case
def parameter_made_in_a_later_step():
    def gated(self, x):
        if self.is_gated and self.gate is None:
            self.gate = nn.Parameter(torch.rand(D))
        return x if self.gate is None else x * self.gate

    def step(model, number):
        layer.is_gated = number >= 3
        return plain_step(model)

    layer = Does(gated, gate=None, is_gated=False)
    return Case(Net(mlp(layer)), "block", numbered(step), "a replay makes a second one", steps=5)


def quantised_for_its_last_op(assign, note):
    def quantised(self, x):
        exact = self.weight.data.clone()
        assign(self.weight, (exact * 2).round() / 2)
        x = x @ self.weight.t()
        assign(self.weight, exact)
        return x

    block = nn.Sequential(nn.Linear(D, D), nn.Tanh(), Does(quantised, weight=weight(D, D)))
    return Case(Net(block), "block", plain_step, note)


@case
def weight_put_back_after_the_last_save():
    def assign(parameter, values):
        parameter.data = values

    return quantised_for_its_last_op(assign, "a replay that stopped early would leave it quantised")


@case
def weight_copied_back_after_the_last_save():
    return quantised_for_its_last_op(lambda parameter, values: parameter.data.copy_(values), "likewise")


@case
def gradients_cleared_in_forward():
    def clearing(self, x):
        self.zero_grad()
        return self.body(x)

    def step(model):
        model.zero_grad()
        first, second = model(data()), model(data(seed=1))
        first.backward()
        second.backward()
        return {"loss": second}

    return Case(
        Net(Does(clearing, body=mlp())), "block", step, "the second replay finds the first's gradients"
    )


@case
def frozen_weight_first_written_late_through_numpy():
    def counting(self, x):
        if self.is_on:
            self.counts.numpy()[0] += 1
        return self.body(x)

    def step(model, number):
        model.block.is_on = number >= 5
        return {**plain_step(model), "counts": model.block.counts.clone()}

    block = Does(counting, body=mlp(), counts=nn.Parameter(torch.zeros(D), requires_grad=False), is_on=False)
    return Case(Net(block), "block", numbered(step), "no version counter moves", steps=7)
