"""Steps with several models or optimizers, and with gradients off, against torch's own profiler."""

import copy

import pytest
import torch
from torch import nn

import ckconf
from tests.integrations.peaks import peak_of


def network(width=64):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64)) for _ in "abc")
    )


def test_other_models_and_their_optimizers_count():
    def loss(model, other, x):
        return other(model(x)).square().mean()

    def optimizers(parameters):
        return [torch.optim.SGD(parameters[:12], momentum=0.9), torch.optim.AdamW(parameters[12:])]

    def train():
        model, other, x = network(), network(512), torch.randn(256, 64)
        made = optimizers([*model.parameters(), *other.parameters()])
        for _ in range(2):
            loss(model, other, x).backward()
            for each in made:
                each.step()
            for each in made:
                each.zero_grad()

    model, other = network(), network(512)
    before = copy.deepcopy(other.state_dict())
    step = ckconf.Step(torch.randn(256, 64), lambda m, x: loss(m, other, x), optimizers, others=[other])
    truth = pytest.approx(peak_of(train)[1], rel=0.02)
    assert ckconf.estimate(model, step).peak_bytes == truth
    assert ckconf.measure(model, step).peak_bytes == truth
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in other.parameters())


def test_a_step_with_gradients_off_is_one_forward():
    _, truth = peak_of(torch.no_grad()(lambda: network(512)(torch.randn(256, 64))))
    step = ckconf.Step(torch.randn(256, 64), lambda model, x: model(x), gradients=False)
    for figure in ckconf.estimate, ckconf.measure:
        assert figure(network(512), step).peak_bytes == pytest.approx(truth, rel=0.02)
    with pytest.raises(ckconf.CkconfError, match="Leave optimizer out"):
        ckconf.Step(None, print, torch.optim.AdamW, gradients=False)
