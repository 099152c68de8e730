"""Copies that the link has time for cost none, and a plan offloads no more than hides."""

import numpy as np
import pytest
import torch
from torch import nn

import ckconf
from ckconf.memory import run_step
from ckconf.planner import solver
from ckconf.planner.problem import Option, Problem, SharedCost

BOTH = {"defaults": ["selective", "offload"]}


class Block(nn.Module):
    """It keeps more tensors than the window has."""

    def __init__(self, width):
        super().__init__()
        self.steps = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(width, width), nn.GELU())))

    def forward(self, x):
        return x + self.steps(x)


def job(device, rows, width, depth=8):
    with torch.device(device):
        model = nn.Sequential(*(Block(width) for _ in range(depth))).bfloat16().requires_grad_(False)
        batch = torch.empty(rows, width, dtype=torch.bfloat16, requires_grad=True)
    return model, ckconf.Step(batch, lambda model, x: model(x).sum())


@pytest.mark.cuda
def test_selective_hardly_waits_where_the_link_has_time(stub):
    from tests.cuda_stub.timeline import Timeline

    model, step = job("cuda", 512, 8192, depth=12)
    ckconf.apply(model, BOTH)
    for _ in range(2):
        run_step(model, step)
    with Timeline("rtx4090") as timeline:
        run_step(model, step)
    assert not timeline.races
    assert timeline.copy_seconds["in"] < timeline.copy_seconds["out"] > 0.2 * timeline.kernel_seconds
    assert timeline.seconds < 1.03 * timeline.kernel_seconds


def test_a_selective_region_that_is_the_whole_model_still_leaves():
    model, step = job("meta", 4096, 1024)
    rule = {"match": {"name": ""}, "mode": "selective"}
    held, away = (
        ckconf.estimate(model, step, {"rules": {"all": rule | {"offload": store}}}, target="h100")
        for store in ("none", "cpu")
    )
    assert away.activation_bytes < held.activation_bytes / 4


@pytest.mark.slow
@pytest.mark.parametrize(("width", "most"), [(16384, 0.15), (4096, 0.7)], ids=["all hides", "half hides"])
def test_a_plan_offloads_what_hides_and_recomputes_the_rest(width, most):
    model, step = job("meta", 16384, width, depth=16)
    plain, full, both = (
        ckconf.estimate(model, step, each, target="rtx4090") for each in (None, "full", BOTH)
    )
    policy = ckconf.plan(model, step, full.peak_bytes, target="rtx4090", capacity=2**40, offload="cpu")
    planned = ckconf.estimate(model, step, policy, target="rtx4090", capacity=2**40)
    assert planned.peak_bytes <= full.peak_bytes
    assert planned.step_seconds <= 1.01 * both.step_seconds
    assert planned.step_seconds - plain.step_seconds < most * (full.step_seconds - plain.step_seconds)


def test_a_crowded_search_keeps_the_plans_with_a_large_window(monkeypatch):
    for name in ("_MOST_PARTIAL_PLANS", "_FEWEST_PARTIAL_PLANS"):
        monkeypatch.setattr(solver, name, 20)
    depth, parts = 12, [SharedCost(10) for _ in range(20)]

    def option(stage, held, window, seconds):
        claims = dict.fromkeys(parts[:window], depth)
        return Option(
            strategies={stage: None}, load={stage: held}, claims=claims, seconds=seconds, held_by_stage=0
        )

    options = [option(stage, 100, 0, 0) for stage in range(depth)]
    options += [option(stage, 0, window, 21 - window) for stage in range(depth) for window in range(1, 21)]
    problem = Problem(np.zeros(depth + 1, np.int64), depth - 1, options)
    # The whole window, and room to hold three stages.
    assert problem.seconds(solver.Solver(problem).fastest(500)) == depth - 3
