"""Uses of autograd other than one backward after one forward."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.hazards.case import ROWS, Case, D, Does, Net, around, case, data, large_step, mlp, plain_step


@case
def two_backwards():
    def step(model):
        x = data()
        loss = model(x)
        loss.backward(retain_graph=True)
        first = x.grad.clone()
        loss.sqrt().backward()
        return {"loss": loss, "first": first, "x.grad": x.grad}

    note = "a retained graph is walked twice, so the region is recomputed twice"
    return Case(Net(mlp(nn.Dropout(0.5))), "block", step, note)


@case
def gradient_penalty():
    def step(model):
        x = data()
        score = model(x)
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        loss = score + (slope.norm(dim=1) - 1).square().mean()
        loss.backward()
        return {"loss": loss, "x.grad": x.grad}

    return Case(Net(mlp()), "block", step, "the region is differentiated twice")


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = mlp()

    def forward(self, x):
        with torch.enable_grad():
            (force,) = torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)
        return x - force


@case
def grad_inside_forward():
    note = "forward calls torch.autograd.grad, which needs saved tensors before the region ends"
    return Case(Net(ForceField()), "block", plain_step, note)


class InnerDescent(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = mlp()

    def forward(self, x):
        return x - torch.func.grad(lambda point: self.energy(point).square().sum())(x)


@case
def func_grad_inside_forward():
    note = "forward calls torch.func.grad, which does not run under saved-tensor hooks"
    return Case(Net(InnerDescent()), "block", plain_step, note)


@case
def backward_inside_forward():
    def local_loss(self, x):
        with torch.enable_grad():
            self.probe(x.detach()).square().mean().backward()
        return x

    return around(local_loss, "forward accumulates gradients of its own", probe=nn.Linear(D, 1))


@case
def checkpoint_inside():
    def both(self, x):
        x = checkpoint(self.first, x, use_reentrant=False)
        return checkpoint(self.second, x, use_reentrant=True) if x.requires_grad else self.second(x)

    return around(both, "the model recomputes by itself", first=mlp(nn.Dropout()), second=mlp(nn.Dropout()))


@case
def checkpoint_outside():
    model = Net(
        mlp(nn.Dropout()), lambda block, h: checkpoint(lambda h: block(h.sin()).cos(), h, use_reentrant=False)
    )
    return Case(model, "block", large_step, "the region is inside torch's checkpoint")


@case
def microbatches_out_of_order():
    def step(model):
        losses = [model(data(ROWS, D, seed=seed)) for seed in range(3)]
        losses[0].backward()
        losses.append(model(data(ROWS, D, seed=3)))
        for place in (2, 1, 3):
            losses[place].backward()
        return {"losses": losses}

    return Case(Net(mlp(nn.BatchNorm1d(D), nn.Dropout())), "block", step, "as in a pipeline")


@case
def batched_gradients():
    def step(model):
        x = data()
        loss = model(x)
        (rows,) = torch.autograd.grad(loss, x, torch.tensor([1.0, 2.0]), is_grads_batched=True)
        return {"rows": rows}

    return Case(Net(mlp(nn.Dropout())), "block", step, "backward runs under vmap, which forbids random ops")


@case
def forward_mode_derivative():
    def step(model):
        with torch.autograd.forward_ad.dual_level():
            x = torch.autograd.forward_ad.make_dual(data(), data(seed=1).detach())
            loss, slope = torch.autograd.forward_ad.unpack_dual(model(x))
        (loss + slope).backward()
        return {"slope": slope}

    return Case(Net(mlp()), "block", step, "the tangents are differentiated too")


@case
def straight_through_rounding_of_a_layers_output():
    def rounded(self, x):
        y = self.layer(x)
        return y + ((y * 7).tanh() / 7 - y).detach()

    block = Does(rounded, layer=nn.Linear(D, D))
    return Case(Net(block), "block", plain_step, "a branch saves tensors that no backward reads")
