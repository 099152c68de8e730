import pytest

import ckconf as library
from tests.cli.conftest import TINY, ckconf, train, write  # noqa: F401 - fixtures

# ruff: noqa: F811
pytestmark = pytest.mark.slow


def test_plan_prints_a_policy_that_estimate_then_passes(ckconf):
    write("plan.yaml", ckconf("plan", *TINY, "budget=70%").out)
    found = ckconf("estimate", *TINY, "ckpt=plan.yaml", "format=json").json
    budget = library.load_policy("plan.yaml").validate.budget
    assert budget == pytest.approx(0.7 * found["baseline_peak_bytes"], rel=0.001)
    assert 0.6 < found["estimated_peak_bytes"] / found["baseline_peak_bytes"] < 0.7


def test_a_budget_out_of_reach_fails_and_a_wrong_solver_is_bad_input(ckconf):
    result = ckconf("plan", *TINY, "budget=1%", status=1)
    assert "least peak" in " ".join(result.err.split())
    assert not result.out
    assert "chen" in ckconf("plan", *TINY, "budget=70%", "solver=chem", status=2).err


def test_train_with_a_budget_saves_its_plan_and_learns_the_same(train, tmp_path):
    plain = train(*TINY, "ckpt=none")
    planned = train(*TINY, "budget=60%", f"report={tmp_path / 'report.html'}")
    policy = library.load_policy(tmp_path / "run" / "policy.yaml")
    assert policy.rules
    assert planned["losses"] == plain["losses"]
    assert planned["measured_peak_bytes"] <= policy.validate.budget
    assert "predicted extra time" in (tmp_path / "report.html").read_text(encoding="utf-8")
