"""Functions with a backward of their own."""

import numpy as np
import torch
from torch import nn

from tests.hazards.case import Case, D, Does, Net, around, case, mlp, plain_step, weight


class NoisyScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = torch.rand_like(x)
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor


class UsesNoisyScale(nn.Module):
    def forward(self, x):
        return NoisyScale.apply(x)


@case
def function_ctx_attribute():
    note = "a custom Function keeps a random tensor on ctx, bypassing save_for_backward"
    return Case(Net(mlp(UsesNoisyScale())), "block", plain_step, note)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]


class UsesProduct(nn.Module):
    def forward(self, x):
        return Product.apply(x, x.sigmoid())


@case
def saved_tensors_read_twice():
    note = "a custom Function's backward reads ctx.saved_tensors more than once"
    return Case(Net(mlp(UsesProduct())), "block", plain_step, note)


class UnseenKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        out.numpy()[:] = np.tanh(x.detach().numpy())
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)


class UsesUnseenKernel(nn.Module):
    def forward(self, x):
        return UnseenKernel.apply(x * 2).square()


@case
def kernel_outside_the_dispatcher():
    return Case(Net(mlp(UsesUnseenKernel())), "block", plain_step, "written as a Triton kernel would")


class SpendsItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(2 * grad)


@case
def saved_tensor_spent_in_backward():
    return around(lambda self, x: SpendsItsInput.apply(x * 2), "a fused kernel reuses what it saved")


class LearntStepSize(torch.autograd.Function):
    """Fake quantisation as in LSQ, which scales the step size's gradient by the number of elements."""

    @staticmethod
    def forward(ctx, x, size):
        ctx.error = (x / size).round() - x / size
        return (x / size).round() * size

    @staticmethod
    def backward(ctx, grad):
        return grad, (ctx.error * grad).sum() / grad.numel() ** 0.5


@case
def weight_gradient_depends_on_the_number_of_rows():
    size = nn.Parameter(torch.tensor(0.1))
    block = Does(lambda self, x: self.body(LearntStepSize.apply(x, self.size)), body=mlp(), size=size)
    note = "tiles would get the result and the input's gradient right, and the step size's wrong"
    return Case(Net(block), "block", lambda model: plain_step(model, 2, 9, D), note)


class UnitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@case
def backward_normalises_over_all_rows():
    return around(lambda self, x: UnitGradient.apply(x), "only backward looks across the rows")


class AddsToItsWeight(torch.autograd.Function):
    """As a pipeline schedule does that puts off the weights' gradients."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        own = (grad * x).sum(0) * getattr(weight, "factor", 1)
        weight.grad = own if weight.grad is None else weight.grad + own
        return grad * weight, None


@case
def backward_uses_the_saved_weight_itself():
    scale = weight()
    scale.factor = 3
    note = "a custom Function's backward writes to its weight's `grad`, and reads an attribute of it"
    return around(lambda self, x: AddsToItsWeight.apply(x, self.scale), note, scale=scale)


class ScaledByItsSize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.tensor(gradient.numel()).rsqrt()


@case
def backward_that_makes_a_tensor_of_its_size():
    return around(lambda self, x: ScaledByItsSize.apply(x), "no op has that size among its numbers")


class CountingBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.backwards += 1
        return gradient * ctx.layer.backwards, None


@case
def backward_that_counts_its_calls():
    return around(lambda self, x: CountingBackwards.apply(x, self), "a tile's would count too", backwards=0)
