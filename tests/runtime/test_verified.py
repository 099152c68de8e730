"""`verify` on programs that are hard to run twice."""

import random

import numpy as np
import pytest
import torch

import ckconf
from benchmarks.architectures import build
from tests.hazards.case import Does, Net, data, mlp
from tests.runtime.support import policy

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")


def test_verify_takes_jagged_tensors():
    class Ragged(Net):
        def forward(self, rows):
            self.latest = self.block(self.stem(rows))
            return self.latest.values().square().mean()

    batch = torch.nested.nested_tensor_from_jagged(data().detach(), torch.tensor([0, 2, 6]))
    verification = ckconf.verify(Ragged(mlp()), ckconf.Step(batch, Ragged.__call__), policy("block"))
    assert verification.ok, str(verification)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize("name", [r".*layers\.\d", r".*\d\.(attention|feed_forward)"])
def test_reformer_which_reseeds_itself_and_has_a_backward_of_its_own(name, mode):
    model, batch, loss = build("ReformerModelWithLMHead")
    verification = ckconf.verify(model, ckconf.Step(batch, loss), policy(name, mode=mode))
    assert verification.ok, str(verification)


def test_verify_does_not_hide_a_fresh_seed_inside_a_region():
    reseeds = Does(lambda self, x: (torch.seed(), x * torch.rand(()))[1])
    arguments = Net(mlp(reseeds)), ckconf.Step(data(), Net.__call__)
    assert ckconf.verify(*arguments, policy("block", mode="selective")).ok
    assert "had other values" in ckconf.verify(*arguments, policy("block")).failure


def test_verify_follows_every_kind_of_generator():
    def draw(self, x):
        tensors, numbers, arrays = self.sources
        return x * torch.rand((), generator=tensors) * numbers.random() * arrays.random()

    noise = Does(draw, sources=(torch.Generator(), random.Random(1), np.random.default_rng(2)))
    verification = ckconf.verify(Net(mlp(noise)), ckconf.Step(data(), Net.__call__), policy("block"))
    assert verification.ok, str(verification)
