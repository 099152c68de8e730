"""Tensors that are not plain, dense and contiguous."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.hazards.case import ROWS, Case, D, Does, Net, around, case, large_step, mlp, plain_step, weight


class Unusual(nn.Module):
    def forward(self, x):
        spectrum = torch.fft.fft(x.sin())
        x = (spectrum * spectrum.conj()).real / D
        x = torch.sparse.mm(torch.eye(len(x)).to_sparse(), x).cos()
        bits = x.detach().view(torch.int32) & 1
        padded = x.new_zeros(len(x), D + 2)
        padded[:, 1:-1] = x * bits
        return padded[:, 2:].exp()


@case
def unusual_tensors():
    return Case(Net(mlp(Unusual())), "block", plain_step, "complex, sparse, reinterpreted and sliced")


class Tagged(torch.Tensor):
    pass


@case
def tensor_subclass_input():
    block = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp(nn.LayerNorm(D)))
    model = Net(block, lambda block, h: block(h.as_subclass(Tagged)).as_subclass(torch.Tensor))
    return Case(model, "block", large_step, "a subclass, as images and medical volumes come in")


@case
def jagged_input():
    def call(block, h):
        return block(torch.nested.nested_tensor_from_jagged(h, torch.tensor([0, 100, ROWS]))).values()

    return Case(Net(mlp(nn.GELU()), call), "block", large_step, "a nested tensor goes in and comes out")


@case
def jagged_tensor_from_an_argument():
    def ragged(self, values, offsets):
        return self.body(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    def call(block, h):
        offsets = torch.tensor([0, 100, ROWS])
        return block(block(h, offsets), offsets)

    return Case(Net(Does(ragged, body=mlp()), call), "block", large_step, "torch knows offsets by identity")


@case
def jagged_input_beside_its_offsets():
    def add(self, rows, offsets):
        return self.body(rows * torch.nested.nested_tensor_from_jagged(rows.values().sin(), offsets))

    def call(block, h):
        offsets = torch.tensor([0, 100, ROWS])
        return block(torch.nested.nested_tensor_from_jagged(h, offsets), offsets).values()

    return Case(Net(Does(add, body=mlp()), call), "block", large_step, "the two must still match in a replay")


@case
def jagged_tensor_made_inside():
    def ragged(self, values):
        offsets = torch.tensor([0, 100, ROWS - 100]).cumsum(0)
        return self.body(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    return around(ragged, "each run has offsets of its own", body=mlp())


@case
def transposed_input_before_a_dropout():
    def normalise(self, x):
        return self.weight * x * x.square().mean(-1, keepdim=True).rsqrt()

    model = Net(Does(normalise, weight=weight()), lambda block, h: F.dropout(block(h.transpose(0, 1)), 0.3))
    note = "the output is transposed too, and the mask follows its strides"
    return Case(model, "block", lambda model: plain_step(model, 2, 9, D), note)


@case
def transposed_output():
    block = Does(lambda self, x: (self.weight @ x.T).T.tanh(), weight=weight(D, D))
    return Case(Net(block), "block", plain_step, "the output's columns are contiguous, and not its rows")


@case
def expanded_half():
    def gated(self, x):
        gate, _ = (x * 2).chunk(2, -1)
        return (gate[..., None, :].expand(*x.shape[:-1], 2, -1) * x.unflatten(-1, (2, -1))).flatten(-2)

    return around(gated, "the saved view has as many bytes as its storage, and fills half of it")
