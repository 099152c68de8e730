"""The harness itself: it must see each way in which two runs can differ."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import differences, judge, observe, seed
from benchmarks.harness.holders import HOLDERS
from benchmarks.harness.steering import STEERINGS, Steered

ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    "other",
    [None, ONES * 1.001, ONES * torch.nan, ONES.double(), ONES[None], ONES.T.contiguous().T, [ONES]],
    ids=["none", "values", "nan", "dtype", "shape", "strides", "structure"],
)
def test_tensors_that_differ(other):
    assert len(differences({"x": ONES}, {"x": other}, 1e-5)) == 1


def test_rounding_is_allowed_only_when_asked_for():
    assert differences(ONES, ONES + 1e-6, 1e-5) == []
    assert differences(ONES, ONES + 1e-6) != []


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("/gradients/bias", lambda model: setattr(model.bias, "grad", torch.zeros(2))),
        ("/buffers/running_mean", lambda model: model.running_mean.add_(1)),
        ("/random/torch", lambda model: torch.rand(1)),
        ("/random/python", lambda model: random.random()),
        ("/random/numpy", lambda model: np.random.rand()),
    ],
)
def test_what_a_step_leaves_behind_is_seen(path, step):
    def run(step):
        seed()
        return observe(nn.BatchNorm1d(2), lambda model: (step(model), None)[1], 1)[0]

    (fault,) = differences(run(lambda model: None), run(step))
    assert fault.startswith(path)


@pytest.mark.parametrize(
    ("first", "error", "kind", "step"),
    [
        (1, ckconf.RecomputeError, "refused", 2),
        (0, ckconf.RecomputeError, "wrong", 1),
        (1, RuntimeError, "crashed", 2),
    ],
)
def test_a_refusal_does_not_excuse_an_earlier_step(first, error, kind, step):
    def steps():
        yield first
        raise error("it stops")

    verdict = judge([1, 2], steps())
    assert (verdict.kind, verdict.step) == (kind, step)


@pytest.mark.parametrize(
    ("holder", "steering"),
    [*((holder, "scale_inside") for holder in HOLDERS), *(("attribute", steering) for steering in STEERINGS)],
)
def test_every_holder_and_steering_changes_the_gradients(holder, steering):
    def gradients(level):
        seed()
        layer = Steered(holder, steering, 3, 3)
        layer(torch.randn(4, 3), layer.holder.set(level)).square().sum().backward()
        return layer.up.weight.grad

    assert differences(gradients(0), gradients(0)) == []
    assert differences(gradients(1), gradients(0), 2e-5) != []
