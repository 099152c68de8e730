import collections
import copy
import functools
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ckconf
from tests import zoo
from tests.hazards.logits import Penalised
from tests.runtime.support import Hidden
from tests.tiles import losses
from tests.tiles.support import WIDTH, Tiny, Watch, assert_same, outcome, tiled, tokens, with_policy

HIDDEN = 37
remember = functools.partial(collections.ChainMap().__setitem__)  # a library's method is not followed


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.up, self.gate, self.down = (
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(HIDDEN, WIDTH),
        )
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Parameter(torch.randn(20, WIDTH))
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        return self.formula(self, x)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class Reversed(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Opaque(Reversed):
    """Reads memory past the dispatcher, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        assert x.data_ptr(), "a kernel was launched on a null pointer"
        return x.clone()


@functools.cache
def cast_weight(layer):
    return layer.weight * 1


def mlp(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x))


def counting(m, x):
    m.calls += 1
    return mlp(m, x)


def remembering(m, x):
    m.last = m.up(x)
    return m.down(m.last)


def initialising(m, x):
    m.calls = 1
    return mlp(m, x)


def scaling_the_start(m, x):
    x = x.clone()
    x[:, :10] *= 2
    return x


COUNTER, KEPT = itertools.count(1), []
OUTSIDER = nn.Parameter(torch.ones(WIDTH))
HIDDEN_WEIGHTS = Hidden()
HIDDEN_WEIGHTS["scale"] = nn.Parameter(torch.ones(WIDTH))

INDEPENDENT = {
    "gated": mlp,
    "with a residual": lambda m, x: x + mlp(m, m.norm(x)),
    "rms": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.table[0],
    "flattened": lambda m, x: mlp(m, x.view(-1, WIDTH)).view(x.shape),
    "halves": lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1) * m.table[1],
    "by head": lambda m, x: F.rms_norm(x.unflatten(-1, (2, 4)), [4]).flatten(-2),
    "in place": lambda m, x: m.down(m.up(x).relu_()).add_(1),
    "saving its result": lambda m, x: m.down(m.up(x)).sigmoid(),
    "einsum": lambda m, x: torch.einsum("bth,hd->btd", m.up(x), m.down.weight.t()),
    "a custom backward": lambda m, x: m.down(Reversed.apply(m.up(x))),
    "dropouts": lambda m, x: F.dropout(m.down(F.dropout(m.up(F.dropout(x, 0.2)), 0.3, inplace=True)), 0.4),
    "a global weight": lambda m, x: mlp(m, x) * OUTSIDER,
    "setting a flag": initialising,
}
MIXING = {
    "aten::mean works along": lambda m, x: x - x.mean(1, keepdim=True),
    "aten::sum works along": lambda m, x: x - x.sum(0),
    "aten::cumsum works along": lambda m, x: x.cumsum(-2),
    "aten::max works along": lambda m, x: x / x.abs().max(),
    "aten::roll works along": lambda m, x: x.roll(1, 1),
    "across the tokens": lambda m, x: x.transpose(0, 1).reshape(x.shape),
    "aten::bmm": lambda m, x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "is not known": lambda m, x: torch.fft.fft(x, dim=1).abs(),
    "according to its position": lambda m, x: x + m.table[: x.shape[1]],
    "aten::native_layer_norm works along": lambda m, x: F.layer_norm(x, x.shape[1:]),
}
UNFIT = {
    "ops depend on the number": scaling_the_start,
    "on the number of tokens": lambda m, x: x / x.shape[1],
    "depend on the number of tokens": lambda m, x: x.tanh() if x.shape[1] > 12 else x.sigmoid(),
    "or on changed state": lambda m, x: x.tanh() if x.shape[1] == 5 else x.sigmoid(),
    "takes from an iterator": lambda m, x: x * min(next(COUNTER), 1),
    "the attribute `calls`": counting,
    "changes its state or keeps an activation": remembering,
    "keeps an activation": lambda m, x: (KEPT.append(x.detach() * 2), mlp(m, x))[1],
    "writes to its input": lambda m, x: x.mul_(2),
    "writes to its state": lambda m, x: x + 0 * m.seen.add_(1),
    "returns its input": lambda m, x: x,
    "neither its input nor": lambda m, x: x * HIDDEN_WEIGHTS["scale"],
    "in the backward of Clipped": lambda m, x: Clipped.apply(x),
    "Cannot access data pointer": lambda m, x: Opaque.apply(x),
    "watches a gradient": lambda m, x: (y := mlp(m, x), y.register_hook(lambda g: g / g.norm()))[0],
    "under `lru_cache`": lambda m, x: x * cast_weight(m.norm),
    "something outside it keeps": lambda m, x: (remember("x", x.detach()), x.sin())[1],
    "aten::rand would draw": lambda m, x: x * torch.rand(len(x), 1, 1),
    "aten::randn_like would draw": lambda m, x: x + torch.randn_like(x),
    "Python's or NumPy's": lambda m, x: x * (random.random() < 2),
}


def around(formula):
    torch.manual_seed(0)
    return Tiny(mlp=Formula(formula)).double()


def loss(model):
    return losses.plain(model(tokens()), tokens(seed=2))


@pytest.mark.parametrize("name", INDEPENDENT)
def test_tiles_give_the_whole_modules_gradients_and_random_state(name):
    plain = around(INDEPENDENT[name])
    model, handle = with_policy(plain, tiled())
    for _ in range(3):
        with Watch(HIDDEN, [model.mlp.up.weight]) as watch:
            found = outcome(model, loss)
        assert_same(found, outcome(plain, loss))
    assert not handle.notes
    assert name == "dropouts" or watch.most_rows <= 5
    assert model.mlp.calls == plain.mlp.calls


@pytest.mark.parametrize("cause", MIXING)
def test_a_module_whose_rows_may_affect_each_other_is_refused(cause):
    model, _ = with_policy(around(MIXING[cause]), tiled())
    with pytest.raises(ckconf.RecomputeError, match=rf"mlp \(rule 'mlp'\) cannot be tiled: .*{cause}"):
        loss(model)
    assert (model.mlp.calls, model.mlp.seen) == (0, 0)


@pytest.mark.parametrize("cause", [*UNFIT, "aten::mean works along"])
def test_any_other_obstacle_and_an_optional_rule_leave_a_module_untiled(cause):
    plain = around((UNFIT | MIXING)[cause])
    model, handle = with_policy(plain, tiled(optional=cause not in UNFIT))
    assert_same(outcome(model, loss), outcome(plain, loss), 0)
    assert model.mlp.calls == plain.mlp.calls
    assert "runs untiled" in handle.notes[0] and cause in handle.notes[0]


def test_a_branch_that_only_a_later_longer_batch_takes_is_seen():
    plain = around(lambda m, x: x.tanh() if x.shape[1] > 100 else x.sigmoid())
    model, handle = with_policy(plain, tiled())
    for _ in range(3):
        loss(model).backward()
    assert not handle.notes
    with pytest.warns(ckconf.CkconfWarning, match="depend on the number of tokens"):
        assert torch.equal(model(tokens((1, 101))), plain(tokens((1, 101))))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, scale, *, residual):
        return self.inner(x).tanh() * scale + residual


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 9), st.booleans(), st.booleans())
def test_any_shape_layout_and_number_of_rows(leading, rows, transposed, needs_gradient):
    plain = nn.ModuleDict({"mlp": TwoInputs()}).double()
    model, _ = with_policy(plain, tiled(rows))

    def run(model):
        x = losses.noise(torch.empty(*leading, WIDTH).double()).requires_grad_(needs_gradient)
        given = x.transpose(0, -2) if transposed else x
        output = model.mlp(given, 0.5, residual=given.cos())
        output.transpose(0, -1).mul_(2).square().sum().backward()
        return output, x.grad, model.mlp.inner.weight.grad

    assert_same(run(model), run(plain))


def test_hooks_fire_once_and_second_derivatives_are_right():
    def run(model):
        seen = []
        model.mlp.up.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        model.mlp.table.register_hook(seen.append)  # unused, so never
        (gradient,) = torch.autograd.grad(loss(model), model.embed.weight, create_graph=True)
        gradient.square().sum().backward()
        loss(model).backward()
        return seen

    model, _ = with_policy(plain := around(mlp), tiled())
    with pytest.warns(ckconf.CkconfWarning, match="create_graph"):
        assert_same(run(model), run(plain))


def test_a_weight_that_changes_before_backward_is_refused():
    model, _ = with_policy(around(mlp), tiled())
    value = loss(model)
    model.mlp.up.bias.detach().add_(1)
    with pytest.raises(ckconf.RecomputeError, match="changed in place"):
        value.backward()


def test_backward_repeats_no_matmul_whose_result_it_does_not_read():
    model, _ = with_policy(around(mlp), tiled())
    with Watch(HIDDEN) as watch:
        outcome(model, loss)
    assert watch.flops == (3 + 2 + 6) * tokens().numel() * WIDTH * HIDDEN


def test_attention_and_no_rows_are_refused_at_once():
    model = zoo.build("llama").model
    for match in ({"role": "attention"}, {"name": ".*(self_attn|mlp)"}):
        with pytest.raises(ckconf.PolicyError, match=r"rule 'a' cannot tile .*self_attn: attention mixes"):
            ckconf.apply(model, {"rules": {"a": {"match": match, "mode": "tiled"}}})
    with pytest.raises(ckconf.PolicyError, match=r"rules\.mlp\.rows: found '0'"):
        ckconf.apply(model, tiled(0))
    with pytest.raises(ckconf.PolicyError, match="'rows' does not apply to mode full"):
        ckconf.apply(model, tiled(mode="full"))


def test_a_stand_in_that_hidden_state_has_kept_is_refused_a_gradient():
    look_up = functools.partial(
        collections.ChainMap().setdefault, "weight"
    )  # a library's method is not followed
    formula = Formula(lambda self, x: self.down(F.linear(x, look_up(self.up.weight))))
    model, _ = with_policy(Tiny(mlp=formula), tiled())
    with warnings.catch_warnings(), pytest.raises(ckconf.RecomputeError, match="kept a weight's stand-in"):
        warnings.simplefilter("ignore")
        model(tokens()).sum().backward()


@pytest.mark.parametrize(
    "formula", [lambda m, x: x * m.take(), lambda m, x: x * (m.bits.random_raw() / 2**64)]
)
def test_an_object_that_no_snapshot_reaches_is_called_once(formula):
    def built():
        model = around(formula)
        model.mlp.take, model.mlp.bits = itertools.count(1).__next__, np.random.PCG64(0)
        return model

    handle = ckconf.apply(model := built(), tiled())
    assert_same(outcome(model, loss), outcome(built(), loss), 0)
    assert "no snapshot reaches" in handle.notes[0]


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("op", [torch.cumsum, torch.softmax, lambda x, dim: x.roll(1, dim)])
def test_an_op_along_any_axis_of_a_video_is_found_wherever_that_axis_is_moved(op, axis):
    plain = Formula(lambda m, x: op(x.movedim(axis, -2).contiguous(), -2).movedim(-2, axis).contiguous())
    model, handle = with_policy(plain := nn.Sequential(plain), tiled(name="0", optional=True))
    x = torch.randn(2, 3, 4, 5, WIDTH, requires_grad=True)
    assert_same(*(outcome(each, lambda m: m(x).square().sum()) for each in (model, plain)), 0)
    assert "runs untiled" in handle.notes[0]


class Sparsifying(nn.Linear):
    def forward(self, x):
        return Penalised.apply(super().forward(x))


@pytest.mark.parametrize("rows", [1, 8])
def test_a_backward_that_adds_a_term_counts_a_lone_last_row_once(rows):
    plain, x = nn.Sequential(Sparsifying(4, 4)).double(), torch.randn(73, 4, dtype=torch.float64)
    model = copy.deepcopy(plain)
    handle = ckconf.apply(model, {"rules": {"r": {"match": {"name": "0"}, "mode": "tiled", "rows": rows}}})
    for each in plain, model:
        each(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    assert not handle.notes
