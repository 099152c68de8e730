"""torch's settings and modes, which differ between forward and backward."""

from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tests.hazards.case import (
    BF16_ROUNDING,
    Case,
    D,
    Does,
    Net,
    around,
    case,
    data,
    large_step,
    mlp,
    plain_step,
)


class SoftenTanh(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.tanh:
            args = (args[0] - 0.5,)
        return func(*args, **(kwargs or {}))


@case
def torch_function_mode():
    def call(block, h):
        with SoftenTanh():
            return block(h)

    note = "a TorchFunctionMode alters an op during forward and is not active in backward"
    return Case(Net(mlp(), call), "block", plain_step, note)


@case
def autocast_bf16():
    def step(model):
        x = data()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(x)
        loss.backward()
        return {"loss": loss, "x.grad": x.grad}

    model = Net(mlp(nn.LayerNorm(D)), lambda block, h: block(block(h)))
    note = "backward runs outside autocast, and a second call reuses the cached bf16 weights"
    return Case(model, "block", step, note, tile_rounding=BF16_ROUNDING)


class Attends(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


@case
def attention_kernel_chosen():
    def call(block, h):
        with sdpa_kernel(SDPBackend.MATH):
            return block(h)

    return Case(Net(mlp(Attends()), call), "block", plain_step, "the kernel is chosen around forward only")


@case
def backward_under_autocast():
    def step(model):
        loss = model(data())
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss.backward()
        return {"loss": loss}

    return Case(
        Net(mlp()),
        "block",
        step,
        "autocast is on in backward and was off in forward",
        tile_rounding=BF16_ROUNDING,
    )


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield  # with no `finally`, as is common
    torch.set_default_dtype(torch.float32)


@case
def default_dtype_changed_inside():
    def precise(self, x):
        with default_dtype(torch.float64):
            return (x * (torch.arange(x.numel()).view_as(x) / 7).sin() * x).float()

    block = nn.Sequential(nn.Linear(D, D), Does(precise))
    return Case(Net(block), "block", large_step, "a replay that stops early never switches it back")


@case
def matmul_precision_chosen():
    matmul = torch.backends.cuda.matmul

    def call(block, h):
        earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        h = block(h)
        matmul.fp32_precision = earlier
        return h

    def rounds(self, x):  # as a GPU would
        return x.bfloat16().float() if matmul.fp32_precision == "tf32" else x

    return around(rounds, "TF32 is on around forward only", call)


@torch.library.custom_op("ckconf_tests::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, torch.linspace(-1, 1, D * D).view(D, D)).float()


project.register_autograd(lambda ctx, gradient: gradient)


def under_autocast(function, note, **attributes):
    def call(block, h):
        with torch.autocast("cpu"):
            return block(h).float()

    return replace(around(function, note, call, **attributes), tile_rounding=BF16_ROUNDING)


@case
def bilinear_under_autocast():
    def product(self, x):
        return F.bilinear(x.float(), x.float(), self.table).sin()

    table = nn.Parameter(data(D, D, D).detach() / D, requires_grad=False)
    return under_autocast(product, "its kernel calls a matmul, which obeys autocast", table=table)


@case
def affine_grid_under_autocast():
    def warp(self, x):
        grid = F.affine_grid(x[:, :6].float().view(-1, 2, 3), [len(x), 1, 2, D // 4], align_corners=False)
        return grid.flatten(1).sin()

    return under_autocast(warp, "its kernel calls a matmul, which obeys autocast")


@case
def custom_op_under_autocast():
    return under_autocast(lambda self, x: project(x.float()).sin(), "its kernel's own ops obey autocast")
