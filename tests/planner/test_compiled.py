"""Estimates and plans for compiled regions, against the allocator."""

import pytest
import torch

import ckconf
from tests.compiling import without_kernels
from tests.runtime.test_compile_key import Block, batch, rule, square, stack

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::ckconf.CkconfWarning")]


def step_of(rows=1024, **options):
    return ckconf.Step(batch(rows).requires_grad_(), lambda model, x: square(model(x)), **options)


def test_a_plan_with_real_kernels_is_within_its_budget_and_near_its_estimate(capsys):
    model, step = stack(depth=12), step_of()
    policy = ckconf.plan(model, step, "70%", compile=True)
    assert all(each.compile and each.mode != "none" for each in policy.rules)
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy, step=step)
    measured = ckconf.measure(model, step).peak_bytes
    assert "ckconf: compiled" in capsys.readouterr().err
    assert measured <= policy.validate.budget
    assert estimate.peak_bytes == pytest.approx(measured, rel=0.05)


def test_where_the_compiler_chooses_the_estimate_says_that_it_is_an_upper_bound_and_is_one():
    model, step = stack(lambda: Block(0.1)), step_of()
    policy = ckconf.plan(model, step, "1GiB", compile=True)
    assert [(each.mode, each.compile) for each in policy.rules] == [("none", True)]
    estimate = ckconf.estimate(model, step, policy)
    assert any("upper bound" in note for note in estimate.assumptions)
    ckconf.apply(model, policy, step=step)
    assert ckconf.measure(model, step).peak_bytes <= estimate.peak_bytes


def test_an_estimate_counts_that_a_graph_returns_its_gradients_together():
    def wide():
        return torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(16)])

    model, step = stack(wide, 2), step_of(2, accumulate=2)
    eager = ckconf.estimate(model, step, {"rules": {"blocks": rule(compile=False)}})
    policy = {"rules": {"blocks": rule()}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    with without_kernels():
        measured = ckconf.measure(model, step).peak_bytes
    assert 1.1 * eager.peak_bytes < measured <= estimate.peak_bytes < 1.05 * measured


class Looped(torch.nn.Module):
    def __init__(self, uses, branches=False):
        super().__init__()
        self.linear, self.uses, self.branches = torch.nn.Linear(512, 512), uses, branches

    def forward(self, x):
        if self.branches and x.isnan().any():
            raise ValueError
        for _ in range(self.uses):
            x = self.linear(x).relu()
        return x


def narrow_step(**options):
    return ckconf.Step(torch.randn(16, 512), lambda model, x: square(model(x).float()), **options)


@pytest.mark.parametrize(("uses", "autocast"), [(3, None), (8, torch.bfloat16)])
def test_real_kernels_hold_no_gradient_for_each_use_of_a_weight(uses, autocast):
    plain, model = (stack(lambda: Looped(uses), 1) for _ in range(2))
    step, policy = narrow_step(autocast=autocast), {"rules": {"blocks": rule()}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    assert ckconf.measure(model, step).peak_bytes <= 1.02 * estimate.peak_bytes
    x = torch.randn(16, 512)
    for each in (plain, model):
        with torch.autocast("cpu", enabled=autocast is not None):
            output = each(x)
        output.sum().backward()
    found, expected = model[0].linear.weight.grad, plain[0].linear.weight.grad
    assert (found - expected).norm() < (0.02 if autocast else 1e-5) * expected.norm()


@pytest.mark.parametrize("mode", ["none", "full", "selective"])
def test_a_region_that_falls_back_under_autocast_is_within_its_estimate_and_exact(mode):
    plain, model = (stack(lambda: Looped(2, branches=True), 10) for _ in range(2))
    step, policy = narrow_step(autocast=torch.bfloat16, accumulate=2), {"rules": {"blocks": rule(mode=mode)}}
    # An estimate has no values to branch on.
    estimate = ckconf.estimate(stack(lambda: Looped(2), 10), step, policy)
    ckconf.apply(model, policy)
    x = torch.randn(16, 512)
    with pytest.warns(ckconf.CkconfWarning, match="runs uncompiled"):
        assert ckconf.measure(model, step).peak_bytes <= estimate.peak_bytes
        for each in (plain, model):
            with torch.autocast("cpu"):
                output = each(x) + each(-x)
            output.sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


def test_a_plan_for_a_card_compiles_nothing_here(capsys):
    with torch.device("meta"):
        model = stack(depth=8)
    policy = ckconf.plan(model, step_of(2**17), "40%", target="h100", compile=True)
    assert any(each.compile for each in policy.rules) and "compiling" not in capsys.readouterr().err


def test_compile_is_true_or_false():
    with pytest.raises(ckconf.CkconfError, match="compile: 'yes' is not True or False"):
        ckconf.plan(stack(), step_of(), "50%", compile="yes")
