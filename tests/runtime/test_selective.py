"""Which ops run again, counted against the plain model's backward."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from ckconf.errors import CkconfWarning
from tests.runtime.support import Chain, backward_ops, held_by_forward, policy, train

ROWS, WIDTH, DEPTH = 256, 16, 2
INPUT = ROWS * WIDTH * 4


class Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.dropout = dropout

    def forward(self, x):
        q, k, v = self.qkv(x).view(4, -1, 6, x.shape[-1] // 2).transpose(1, 2).chunk(3, dim=1)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, dropout)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def selective(block=Layer, **rule):
    model = Chain(DEPTH, WIDTH, block)
    ckconf.apply(model, policy(mode="selective", **rule))
    return model


def run_again(block=Layer, **rule):
    """Calls per block of each op that computes something."""
    x = torch.randn(ROWS, WIDTH)
    extra = backward_ops(selective(block, **rule)(x)) - backward_ops(Chain(DEPTH, WIDTH, block)(x))
    return {op: count / DEPTH for op, count in extra.items() if op not in ("as_strided", "detach")}


def test_by_default_only_norms_and_activations_run_again():
    assert run_again() == {"native_layer_norm": 2, "gelu": 1}


def test_by_default_a_block_holds_ten_of_its_sixteen_inputs_worth():
    # The input, query, key, value, attention's result, the residual sum and the MLP's four.
    held = held_by_forward(selective(), torch.randn(ROWS, WIDTH)) / DEPTH
    log_sum_exp = ROWS * 2 * 4
    assert held == pytest.approx(10 * INPUT + log_sum_exp, abs=64)


@pytest.mark.parametrize(
    ("keep", "matmuls", "attentions"),
    [
        (["attention"], 3, 0),  # the last matmul feeds no saved tensor
        (["matmul"], 0, 1),
        (["aten::addmm"], 0, 1),
        (["aten::linear", "aten::scaled_dot_product_attention"], 0, 0),
        (["attention", {"ops": "matmul", "every": 2}], 1, 0),
        (["attention", {"ops": "matmul", "in": r"mlp\.0"}], 2, 0),
        (["attention", {"ops": "matmul", "in": "attention"}], 1, 0),
    ],
)
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_kept_ops_do_not_run_again(keep, matmuls, attentions, dropout):
    again = run_again(lambda width: Layer(width, dropout), keep=keep)
    # With dropout, a CPU has no fused kernel.
    attention = "_safe_softmax" if dropout else "_scaled_dot_product_flash_attention_for_cpu"
    assert (again.get("addmm", 0), again.get(attention, 0)) == (matmuls, attentions)
    assert again.get("bmm", 0) == (2 * attentions if dropout else 0)


def test_forward_is_not_called_again():
    model, calls = selective(), []
    model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    train(model, torch.randn(ROWS, WIDTH))
    assert calls == [1]


@torch.library.custom_op("ckconf_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Cubes(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return super().forward(cube(x.tanh()))


def test_an_op_of_any_namespace_can_be_kept():
    assert run_again(Cubes)["cube"] == 1
    assert "cube" not in run_again(Cubes, keep=["ckconf_tests::cube"])


def test_an_entry_that_keeps_nothing_is_reported_once():
    model = selective(keep=["matmul", "conv"])
    with pytest.warns(CkconfWarning, match="conv.* keeps nothing") as caught:
        train(model, torch.randn(ROWS, WIDTH), 2)
    assert len(caught) == 1


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(width, width, 3, padding=1),
            nn.BatchNorm1d(width),
            nn.ReLU(inplace=True),
            nn.Conv1d(width, width, 3, padding=1),
            nn.BatchNorm1d(width),
        )

    def forward(self, x):
        out = self.body(x)
        out += x
        return out.relu_()


def test_a_residual_network_can_hold_its_convolutions_results_alone():
    model = Chain(6, WIDTH, Bottleneck)
    ckconf.apply(model, policy(mode="selective", drop_output=True))
    x = torch.randn(ROWS, WIDTH, WIDTH)
    train(model, x, 2)
    assert held_by_forward(model, x) == pytest.approx((1 + 6 * 2) * x.nbytes, rel=0.01)
    assert "convolution" not in backward_ops(model(x))


def test_an_entry_that_only_a_later_region_uses_is_not_reported():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity(), nn.Linear(WIDTH, WIDTH))
    ckconf.apply(model, policy("[12]", mode="selective", keep=["matmul"]))
    with warnings.catch_warnings(action="error"):
        model(torch.randn(ROWS, WIDTH)).sum().backward()


def test_an_idle_entry_is_reported_even_if_nothing_is_recomputed():
    model = selective(lambda width: nn.Linear(width, width), keep=["matmul", "conv"])
    with pytest.warns(CkconfWarning, match="conv.* keeps nothing"):
        train(model, torch.randn(ROWS, WIDTH))


def test_a_kept_dropout_mask_is_held_at_a_byte_an_element():
    def block(width):
        return nn.Sequential(nn.Linear(width, width), nn.Dropout())

    x, keep = torch.randn(ROWS, WIDTH), ["matmul", "aten::bernoulli_"]
    assert held_by_forward(selective(block, keep=keep), x) == pytest.approx(DEPTH * 1.25 * INPUT, abs=64)
    assert "bernoulli_" not in run_again(block, keep=keep)


class RootMeanSquare(nn.Linear):
    def __init__(self, width):
        super().__init__(4 * width, width)

    def forward(self, x):
        x = x.repeat(1, 4)
        return super().forward(x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt())


def test_a_norms_statistics_are_held_and_not_recomputed():
    assert run_again(RootMeanSquare) == {"repeat": 1, "mul": 1}


class CastForEachCall(torch.nn.Linear):
    """As under diffusers' layerwise casting."""

    def forward(self, x):
        output = torch.nn.Linear.forward(self.to(torch.float32), x)
        self.to(torch.float8_e4m3fn)
        return output


def test_a_weight_that_is_cast_for_each_call_is_cast_again_for_backward():
    torch.manual_seed(0)
    plain = Chain(4, 256, lambda width: CastForEachCall(width, width).requires_grad_(False))
    plain.blocks.to(torch.float8_e4m3fn)
    model, x = copy.deepcopy(plain), torch.randn(4, 256)
    for weight in model.blocks.parameters():
        weight.copy_(weight.clone())  # as loading does
    ckconf.apply(model, policy(mode="selective"))
    train(model, x, 4)
    train(plain, x, 4)
    assert torch.equal(model.stem.weight.grad, plain.stem.weight.grad)
    assert held_by_forward(model, x) < 0.5 * held_by_forward(plain, x)


def test_weights_that_were_cast_in_inference_mode_are_not_taken_for_changed():
    torch.manual_seed(0)
    plain = Chain(2, 16, lambda width: CastForEachCall(width, width).requires_grad_(False))
    plain.blocks.to(torch.float8_e4m3fn)
    model, x = copy.deepcopy(plain), torch.randn(4, 16)
    ckconf.apply(model, policy(mode="selective"))
    for each in (plain, model):
        for weight in each.blocks.parameters():
            weight.copy_(weight.clone())  # as loading does
        for _ in range(3):
            train(each, x, 1)
            with torch.inference_mode():
                each(x)
    assert torch.equal(model.stem.weight.grad, plain.stem.weight.grad)
