import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckconf
from ckconf.planner import Planner, solver
from ckconf.planner.chen import searched_splits, split
from ckconf.planner.strategy import Strategy
from ckconf.planner.writing import rules_for
from ckconf.policy import Policy, Select
from ckconf.transform import assign, find_blocks
from tests import zoo
from tests.planner.models import AWKWARD, stack


def planner_for(case, step_options=None, **options):
    return Planner(case.model, ckconf.Step(case.batch, case.loss, **step_options or {}), **options)


def next_options(problem, plan):
    covered = {stage for option in plan for stage in option.strategies}
    first = min({stage for option in problem.options for stage in option.strategies} - covered, default=None)
    return [option for option in problem.options if option.first == first]


def every_plan(problem, plan=()):
    if options := next_options(problem, plan):
        for option in options:
            yield from every_plan(problem, (*plan, option))
    else:
        yield plan


def check_against_brute_force(case):
    found = planner_for(case).solver
    problem = found.problem
    figures = [(problem.peak(plan), problem.seconds(plan)) for plan in every_plan(problem)]
    peaks = sorted({peak for peak, _ in figures})
    assert problem.peak(found.smallest()) == peaks[0]
    assert found.fastest(peaks[0] - 1) is None
    for limit in peaks[:: max(len(peaks) // 10, 1)]:
        plan = found.fastest(limit)
        assert problem.peak(plan) <= limit
        assert problem.seconds(plan) == pytest.approx(min(time for peak, time in figures if peak <= limit))
    return len(figures)


@settings(max_examples=4)
@given(st.lists(st.sampled_from([16, 48, 128]), min_size=2, max_size=4), st.sampled_from([0, 0.1]))
def test_the_plan_is_the_optimum_of_brute_force(hiddens, dropout):
    check_against_brute_force(stack(hiddens, dropout))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shared blocks", "siamese"])
def test_it_is_the_optimum_where_modules_are_called_again(name):
    check_against_brute_force(AWKWARD[name]())


@pytest.mark.slow
def test_it_is_the_optimum_where_most_partial_plans_are_dropped():
    assert check_against_brute_force(stack([16, 128, 32, 64, 96])) > 10 * solver._MOST_PARTIAL_PLANS


def check_prediction(case, seed, step_options=None, **options):
    planner = planner_for(case, step_options, **options)
    problem, choices = planner.solver.problem, random.Random(seed)
    step = ckconf.Step(case.batch, case.loss, **step_options or {})
    for _ in range(3):
        plan = []
        while following := next_options(problem, plan):
            plan.append(choices.choice(following))
        policy = Policy(rules=rules_for(plan, planner.chain.stages, list(find_blocks(case.model))))
        found = ckconf.estimate(case.model, step, policy, **options)
        assert abs(problem.peak(plan) - found.peak_bytes) <= 0.03 * (found.peak_bytes - found.resident_bytes)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(list(AWKWARD)),
    st.integers(),
    st.sampled_from([{}, {"accumulate": 3}]),
    st.sampled_from(["cpu", "cuda"]),
)
def test_any_plans_predicted_peak_is_that_of_the_real_runtime(name, seed, step_options, target):
    check_prediction(AWKWARD[name](), seed, step_options, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "whisper", "efficientnet", "diffusion_unet"])
def test_predictions_hold_on_real_architectures(name):
    check_prediction(zoo.build(name), seed=0)


def test_chens_greedy_pass_cuts_once_a_segment_is_over_the_budget():
    found = split([3, 1, 1, 4, 2], [1, 1, 1, 2, 1], [True, True, True, True, False], budget=4)
    assert found == ([range(3), range(3, 5)], 1 + 1, 6)


@pytest.mark.parametrize("depth", [64, 256, 1024])
def test_chens_search_finds_twice_the_square_root_on_a_uniform_chain(depth):
    ones = [1] * depth
    splits = searched_splits(ones, ones, [True] * (depth - 1) + [False])
    assert min(each.between + each.within for each in splits) <= 2 * math.sqrt(depth) + 1


def test_chens_plan_costs_one_forward_at_most_and_never_beats_the_default():
    case = zoo.build("chain", layers=25, rows=512)
    chen, default = planner_for(case, solver="chen"), planner_for(case)
    budget = chen.smallest().peak_with_margin + 100
    ours, theirs = default.plan(budget), chen.plan(budget)
    assert budget < 0.6 * chen.plain_peak_bytes
    assert 0.3 < theirs.estimate.recomputed_fraction <= 25 / (3 * 25 - 1)
    assert ours.extra_time < theirs.extra_time
    assert ckconf.verify(case.model, ckconf.Step(case.batch, case.loss), theirs.policy).ok


def test_a_long_stretch_of_blocks_is_written_without_listing_them():
    case = stack([64] * 14)
    planner = planner_for(case)
    wanted = [Strategy("full")] * 2 + [Strategy("selective")] * 10 + [Strategy()] * 2
    options = planner.solver.problem.options
    plan = [next(m for m in options if m.strategies == {stage: each}) for stage, each in enumerate(wanted)]
    rules = rules_for(plan, planner.chain.stages, list(find_blocks(case.model)))
    assert [rule.select for rule in rules] == [Select(fraction=0.85), Select(fraction=0.14)]
    modes = [placement.rule.mode for placement in assign(case.model, Policy(rules=rules)).placements]
    assert modes == [strategy.mode for strategy in wanted[:12]]
