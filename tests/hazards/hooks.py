"""Hooks on modules and on tensors."""

from contextlib import nullcontext

import torch
from torch import nn

from tests.hazards.case import Case, D, Does, Net, around, case, data, mlp, numbered, plain_step, weight


@case
def shared_module():
    block = mlp()
    arrivals = []
    block[0].weight.register_hook(lambda grad: arrivals.append(grad.clone()))

    def step(model):
        return {**plain_step(model), "arrivals": arrivals}

    note = "one module runs three times; its weight's gradient hook must fire once, with the sum"
    return Case(Net(block, lambda block, h: block(block(block(h)))), "block", step, note)


@case
def temporary_hook():
    def call(block, h):
        with block[0].register_forward_hook(lambda module, args, output: output * 3):
            return block(h)

    return Case(Net(mlp(), call), "block", plain_step, "a hook that changes an output is gone by backward")


@case
def collected_by_a_hook():
    block = mlp()
    collected = []
    block[1].register_forward_hook(lambda module, args, output: collected.append(output))

    def step(model):
        collected.clear()
        loss = model(data()) + sum(item.square().mean() for item in collected)
        loss.backward()
        return {"loss": loss}

    return Case(Net(block), "block", step, "a loss term leaves the region through a hook's closure")


@case
def parameter_hook_registered_once():
    def register(self, x):
        if not self.registered:
            self.registered = True
            self.weight.register_hook(lambda grad: grad * 0.5)
        return x * self.weight

    return around(register, "a second registration would halve twice", weight=weight(), registered=False)


@case
def parameter_hook_registered_every_call():
    def register(self, x):
        self.weight.register_hook(lambda grad: grad * 0.5)
        return x * self.weight

    return around(register, "the hooks pile up, one for each call", weight=weight())


@case
def input_hook_registered_in_forward():
    def reverse(self, x):
        x.register_hook(torch.neg)
        return self.body(x)

    return Case(Net(Does(reverse, body=mlp())), "block", plain_step, "a gradient reversal by a hook")


@case
def every_call_of_a_hook_is_penalised():
    def step(model):
        seen = []
        with model.block[1].register_forward_hook(lambda module, args, output: seen.append(output)):
            loss = model(data(2, 9, D))
        loss = loss + sum(each.abs().mean() for each in seen)
        loss.backward()
        return loss

    return Case(Net(mlp()), "block", step, "a trial run or a tile would add terms to the loss")


@case
def hook_on_a_child_added_late():
    def step(model, number):
        if number == 5:
            model.block[0].register_forward_hook(lambda module, args, output: output.roll(1, -1) * 1.01)
        return plain_step(model)

    return Case(Net(mlp()), "block", numbered(step), "what the first calls showed no longer holds", steps=6)


@case
def multi_grad_hook_inside():
    def watch(self, x):
        if x.requires_grad:
            torch.autograd.graph.register_multi_grad_hook([x], lambda found: self.norm.copy_(found[0].norm()))
        return x.sin()

    return around(watch, "the hook must be given the whole gradient", norm=torch.zeros(()))


@case
def accumulation_hook_registered_by_forward():
    def halve(weight):
        weight.grad.mul_(0.5)

    def once(self, x):
        if not self.is_hooked:
            self.layer.weight.register_post_accumulate_grad_hook(halve)
            self.is_hooked = True
        return self.layer(x)

    return around(once, "each tile would register it", layer=nn.Linear(D, D), is_hooked=False)


def scaled(gradients):
    return tuple(None if each is None else each * 0.1 for each in gradients)


@case
def hook_on_the_last_op():
    block = mlp()
    block.register_backward_hook(lambda module, of_inputs, of_outputs: scaled(of_inputs))
    return Case(Net(block), "block", plain_step, "torch puts this hook on the output's grad_fn")


@case
def gradient_hooks_that_draw():
    model = Net(mlp(nn.LayerNorm(D)))
    for each in model.parameters():
        each.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
    return Case(model, "block", plain_step, "each weight's draws follow from the order of the hooks")


def scaling_linears(module, of_inputs, of_outputs):
    return scaled(of_inputs) if isinstance(module, nn.Linear) and module.out_features == D else None


def with_a_global_hook(phase):
    def step(model):
        register = nn.modules.module.register_module_full_backward_hook
        with register(scaling_linears) if phase == "forward" else nullcontext():
            loss = model(data())
        with register(scaling_linears) if phase == "backward" else nullcontext():
            loss.backward()
        return {"loss": loss}

    return Case(Net(mlp()), "block", step, "torch uses the hooks that there are in forward")


@case
def global_backward_hook_around_forward():
    return with_a_global_hook("forward")


@case
def global_backward_hook_around_backward():
    return with_a_global_hook("backward")
