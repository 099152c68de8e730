"""Triton kernels under `tiled`, with real values. Triton's interpreter runs them on a CPU."""

import sys
import warnings

import pytest

triton = pytest.importorskip("triton")

import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from torch import nn  # noqa: E402

from tests.tiles.support import WIDTH, Watch, assert_same, outcome, tiled, with_policy  # noqa: E402

HIDDEN = 32


@triton.jit
def multiply(left, right, product, rows, SHIFT: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    factors = tl.load(right + (row + SHIFT) % rows * WIDTH + columns)
    tl.store(product + row * WIDTH + columns, tl.load(left + row * WIDTH + columns) * factors)


def times(left, right, shift):
    rows = left.shape[:-1].numel()
    product = torch.empty(rows, HIDDEN, device=left.device)
    multiply[lambda _: (left.numel() // HIDDEN,)](left.contiguous(), right, product, rows, shift, HIDDEN)
    return product.view(left.shape)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift):
        ctx.save_for_backward(x)
        return times(x, x, shift)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * times(gradient, *ctx.saved_tensors, 0), None


class Mlp(nn.ModuleList):
    def __init__(self, shift):
        super().__init__([nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)])
        self.shift = shift

    def forward(self, x):
        return self[1](Square.apply(self[0](x), self.shift))


def check(device):
    torch.manual_seed(0)
    x = torch.randn(2, 21, WIDTH, device=device)

    def loss(model):
        return model.mlp(x).square().mean()

    for shift, rows in {0: 10, 1: 42}.items():
        plain = nn.ModuleDict({"mlp": Mlp(shift)}).to(device)
        model, handle = with_policy(plain, tiled(10, optional=True))
        with warnings.catch_warnings(action="ignore"):
            assert_same(outcome(model, loss), outcome(plain, loss), 1e-5)
        with Watch(HIDDEN) as watch:
            loss(model).backward()
        assert watch.most_rows == rows, handle.notes
        assert ("the Triton kernel multiply gives a token another" in " ".join(handle.notes)) == bool(shift)


if __name__ == "__main__":
    check(sys.argv[1])
