"""What an estimate says of its own limits, and advice that is true when followed."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckconf
from ckconf.memory.meter import held_storages
from ckconf.policy import parse_size
from tests.memory.truth import allocator_peak, case

AdamW = torch.optim.AdamW


def compiled_in_place(model, step):
    next(model.children()).compile(backend="eager")
    return model, step


@pytest.mark.parametrize(
    "compile_it",
    [
        lambda model, step: (torch.compile(model, backend="eager"), step),
        lambda model, step: (model, replace(step, loss=torch.compile(step.loss, backend="eager"))),
        compiled_in_place,
    ],
    ids=["model", "loss", "block"],
)
def test_compiled_code_is_said_to_be_traced_as_eager(compile_it):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    step = ckconf.Step(torch.ones(2, 8), lambda model, x: model(x).sum(), AdamW)
    assert ckconf.estimate(model, step).assumptions == ()
    (assumption,) = ckconf.estimate(*compile_it(model, step)).assumptions
    assert "torch.compile" in assumption


class SelfCheckpointing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = False
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(6)
        )

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.gradient_checkpointing else layer(x)
        return x


def test_percentages_are_shares_of_the_step_with_nothing_recomputed():
    model, step = SelfCheckpointing(), ckconf.Step(torch.ones(512, 16), lambda model, x: model(x).sum())
    plain = allocator_peak(model, step)
    model.gradient_checkpointing = True
    assert ckconf.plan(model, step, "60%").validate.budget == pytest.approx(0.6 * plain, rel=0.01)
    assert ckconf.memory.validate(model, step, "full").baseline.peak_bytes == pytest.approx(plain, rel=0.01)
    assert model.gradient_checkpointing
    assert ckconf.estimate(model, step, "none").peak_bytes < 0.6 * plain


@pytest.mark.parametrize("rows", [2, 64, 256])
def test_a_fused_optimizer_saves_what_the_advice_says(rows):
    model, step = case("chain", width=128, rows=rows, optimizer=AdamW)
    before = ckconf.estimate(model, step, target="cuda")
    after = ckconf.estimate(model, replace(step, optimizer=partial(AdamW, fused=True)), target="cuda")
    promised = re.search(r"fused=True\), by (.*)\.$", " ".join(before.advice))
    saved = before.peak_bytes - after.peak_bytes
    assert saved == pytest.approx(parse_size(promised[1]) if promised else 0, abs=0.01 * before.peak_bytes)
    assert "fused" not in " ".join(after.advice)


def test_a_remedy_that_the_step_has_or_cannot_have_is_not_offered():
    model, step = case("chain", width=128, rows=2, optimizer=torch.optim.Adafactor)
    (advice,) = ckconf.estimate(model, step).advice
    assert "freezing" in advice and "fused" not in advice and "less state" not in advice

    model.bfloat16().requires_grad_(False)
    [*model.parameters()][-1].requires_grad_()
    (advice,) = ckconf.estimate(model, replace(step, batch=[each.bfloat16() for each in step.batch])).advice
    assert "quantizing" in advice and "freezing" not in advice and "precision" not in advice


def test_a_view_whose_history_is_void_can_be_held_by_a_measured_model():
    model, base = nn.Linear(4, 4), torch.ones(4, requires_grad=True).clone()
    model.stale, _ = base.chunk(2)  # as FSDP1's weights are between steps
    base.add_(1)
    assert sum(held_storages(model, None, [torch.device("cpu")]).values()) == (16 + 4 + 4) * 4
