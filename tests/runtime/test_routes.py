"""A selective region's steady steps follow a learnt route. Whatever leaves it must still be exact."""

import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

import ckconf
from benchmarks.harness import differences, observe, seed
from tests.runtime.support import Chain, backward_ops, held_by_forward, policy
from tests.runtime.test_selective import Layer

WIDTH = 16
LATE = 5  # neither this step nor the next is a checked one


class Changing(nn.Module):
    """Runs `between` on its hidden activations, with `late` true from the step `LATE` on."""

    def __init__(self, between):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("scale", torch.ones(WIDTH))
        self.between, self.calls, self.under_dispatch_mode = between, 0, []

    def forward(self, x):
        self.calls += 1
        hidden = self.between(self, self.up(self.norm(x)), self.calls >= LATE)
        self.under_dispatch_mode.append(_get_current_dispatch_mode() is not None)
        return x + self.down(hidden)


def pair(between, **rule):
    seed()
    plain = Chain(2, WIDTH, lambda _: Changing(between))
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(mode="selective", **rule))
    return plain, model


def run(model, steps=10, rows=lambda: 24, autocast=False):
    def step(model):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(torch.randn(rows(), WIDTH))
        loss.backward()
        return loss

    seed()
    return observe(model, step, steps)


def written_late(_, h, late):
    inner = h * 2
    result = inner.sin()
    if late:
        h.add_(1)
    return result * h


def buffer_written_late(block, h, late):
    result = (h + block.scale).sin()
    if late:
        block.scale.mul_(1.5)
    return result


def list_changed_afterwards(_, h, late):
    shifts = [1 + late]
    result = torch.roll(h, shifts, [1]).sin()
    shifts[0] = 7
    return result


def array_changed_afterwards(_, h, late):
    shift, hidden = np.ones(WIDTH, np.float32), h.sin()
    for convert in (torch.from_numpy, torch.tensor):
        hidden = (hidden + convert(shift)).sin()
        shift += late
    return hidden


def out_argument(_, h, late):
    constant = torch.full((WIDTH,), 2.0).exp()
    result = (h + constant).sin()
    torch.neg(constant, out=constant if late else None)
    return result * constant


def reshaped_in_place(_, h, late):
    inner = h + 1
    return (inner.t_().t() if late else inner).sin()


def dropout_in_place(_, h, late):
    inner = h * 2
    inner += 1
    side = (inner + 2).sin()
    return (torch.dropout_(inner, 0.5 * late, True) + side).sin()


def weight_swapped_and_put_back(block, h, late):
    weight = block.batch_norm.weight
    real, weight.data = weight.data, weight.data + 1
    result = h * weight
    weight.data = real
    return result.sin()


CHANGES = {
    "a scalar": lambda _, h, late: (h * (3 if late else 2)).sin(),
    "a scalar's type": lambda _, h, late: (h + (1.5 if late else 1)).sin(),
    "a scalar in every step": lambda block, h, _: (h + block.calls).pow(block.calls % 4).sin(),
    "a scalar for a tensor": lambda block, h, late: (h + (block.scale if late else 1)).sin(),
    "a keyword": lambda _, h, late: F.gelu(h, approximate="tanh" if late else "none"),
    "a dimension": lambda _, h, late: h.cumsum(int(late)).softmax(int(late)),
    "a function": lambda _, h, late: F.silu(h) if late else F.gelu(h),
    "a function in turns": lambda block, h, _: (F.silu, F.gelu)[block.calls % 2](h),
    "one more op": lambda _, h, late: F.gelu(h).sin() if late else F.gelu(h),
    "one op fewer": lambda _, h, late: F.gelu(h) if late else F.gelu(h).sin(),
    "an operand": lambda _, h, late: ((h, h * 2)[late] + 1).sin(),
    "a dtype": lambda _, h, late: h.to(torch.float64 if late else torch.float32).sin().float(),
    "a copy for a view": lambda _, h, late: (h.t() if late else h[:]).contiguous().sin().view(-1, WIDTH),
    "a view for a copy": lambda _, h, late: (h[:] if late else h.t()).contiguous().sin().view(-1, WIDTH),
    "dropout that starts": lambda _, h, late: F.dropout(h.sin(), 0.5 * late),
    "dropout that stops": lambda _, h, late: F.dropout(h.sin(), 0.5, training=not late),
    "noise that starts": lambda _, h, late: F.rrelu(h + 1, training=late).sin(),
    "in place from then on": lambda _, h, late: F.leaky_relu(h + 1, inplace=late).sin(),
    "in place until then": lambda _, h, late: F.leaky_relu(h + 1, inplace=not late).sin(),
    "a batch norm frozen": lambda block, h, late: block.batch_norm.train(not late)(h).relu(),
    "a batch norm thawed": lambda block, h, late: block.batch_norm.train(late)(h).relu(),
    "a detached operand": lambda _, h, late: (h + 1) * (h.detach() if late else h).exp(),
    "a write to what a recipe reads": written_late,
    "a write to a buffer": buffer_written_late,
    "a list changed afterwards": list_changed_afterwards,
    "an array changed afterwards": array_changed_afterwards,
    "an out argument": out_argument,
    "a transposition in place": reshaped_in_place,
    "dropout in place that starts": dropout_in_place,
    "a weight swapped and put back": weight_swapped_and_put_back,
}


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_changes_between_checks_is_exact(change, autocast):
    plain, model = pair(CHANGES[change])
    assert differences(run(plain, autocast=autocast), run(model, autocast=autocast)) == []


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    changes=st.lists(st.sampled_from(sorted(CHANGES)), min_size=2, max_size=3, unique=True),
    keep=st.sampled_from([["matmul"], [], [{"ops": "matmul", "every": 2}], [{"ops": "matmul", "in": "up"}]]),
    autocast=st.booleans(),
)
def test_changes_in_any_order_are_exact_under_any_keep(changes, keep, autocast):
    def between(block, h, _):
        for delay, change in enumerate(changes):
            h = CHANGES[change](block, h + 0, block.calls >= LATE + 2 * delay)
        return h

    plain, model = pair(between, keep=keep)
    assert differences(run(plain, 12, autocast=autocast), run(model, 12, autocast=autocast)) == []


@pytest.mark.parametrize("change", ["a scalar", "a scalar in every step", "a dimension"])
def test_other_lengths_and_numbers_need_no_dispatch_mode_after_the_first_step(change):
    lengths = iter(2 * [24, 8, 40, 17, 64, 3, 24, 9, 31, 12])
    plain, model = pair(CHANGES[change])
    assert differences(run(plain, rows=lengths.__next__), run(model, rows=lengths.__next__)) == []
    assert model.blocks[0].under_dispatch_mode == [True] + 9 * [False]


def test_a_new_route_is_followed_once_two_calls_in_a_row_have_taken_it():
    _, model = pair(CHANGES["a function"])
    run(model)
    assert model.blocks[0].under_dispatch_mode[LATE:] == [True, True, False, False, False]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "keep", [["matmul", "attention"], [], [{"ops": "matmul", "every": 2}], [{"ops": "matmul", "in": "mlp"}]]
)
def test_a_steady_step_holds_and_recomputes_what_the_first_did(keep, dropout):
    def fresh():
        model = Chain(2, WIDTH, lambda width: Layer(width, dropout))
        ckconf.apply(model, policy(mode="selective", keep=keep))
        return model

    def computed(model):
        return {op: n for op, n in backward_ops(model(x)).items() if op not in ("as_strided", "detach")}

    x, steady = torch.randn(256, WIDTH), fresh()
    for _ in range(LATE):
        steady(x).backward()
    assert held_by_forward(steady, x) == held_by_forward(fresh(), x)
    steady.zero_grad()
    assert computed(steady) == computed(fresh())


def test_a_buffer_is_still_guarded_when_its_copy_becomes_a_view():
    def between(block, h, late):
        scale = block.scale.expand(1 if late else 2, WIDTH)
        return (h * scale.contiguous().view(-1, WIDTH)[0]).sin() * h

    def step(model):
        model.zero_grad()
        loss = model(torch.randn(24, WIDTH))
        for block in model.blocks:
            block.scale.data.mul_(0.9)
        loss.backward()
        return loss

    found = []
    for each in pair(between, keep=["matmul", "aten::clone"]):
        seed()
        found.append(observe(each, step, 7))
    assert differences(*found) == []


def scripted(source):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.CompilationUnit(source + "\n").function


def test_a_torchscript_function_among_the_ops_is_exact():
    function = scripted("def function(h, late: bool):\n    return h.sin() if late else h.cos()")
    plain, model = pair(lambda _, h, late: function(h + 1, late).exp())
    assert differences(run(plain), run(model)) == []


def test_a_write_that_torchscript_begins_between_checks_is_refused():
    function = scripted("def function(h, late: bool):\n    if late:\n        h.add_(1)\n    return late")

    def between(_, h, late):
        result = (h + 1).sin() * (h + 2).sin()
        function(h, late)
        return result

    _, model = pair(between)
    run(model, LATE - 1)
    with pytest.raises(ckconf.RecomputeError, match=r"blocks\.0.*TorchScript.*mode: full"):
        run(model, 1)
