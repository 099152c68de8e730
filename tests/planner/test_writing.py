"""Plans as a colleague reads them, and on long chains."""

import re
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckconf
from ckconf.planner import Planner
from ckconf.planner.writing import _any_of, _layered
from ckconf.policy import Match, Policy, Rule, Select
from ckconf.policy.units import exact_size, parse_size
from tests.memory.truth import mean_square
from tests.planner.models import ROWS, WIDTH, Block

paths = st.lists(st.sampled_from(["q", "k", "0", "10", "a+b"]), min_size=1, max_size=3).map(".".join)


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))), ckconf.Step(
        (torch.ones(ROWS, WIDTH),), mean_square
    )


@given(st.lists(paths, min_size=1), st.lists(paths))
def test_a_regex_for_some_paths_matches_those_alone(chosen, others):
    pattern = _any_of(chosen)
    assert {path for path in chosen + others if re.fullmatch(pattern, path)} == set(chosen)


def test_paths_that_go_on_alike_share_a_pattern():
    names = [f"attention.{projection}.{part}" for projection in "qkv" for part in ("base", "adapter")]
    assert _any_of(names) == r"attention\.(q|k|v)\.(base|adapter)"


@given(st.integers(0, 2**50))
def test_a_size_is_written_exactly_in_a_unit_that_suits_it(size):
    text = exact_size(size)
    assert parse_size(text) == size
    assert size < 1000 or not re.fullmatch(r"\d+B", text)


def test_when_every_block_is_treated_the_commonest_rule_serves_any_depth():
    def rule(name, *indices):
        return Rule(name=name, match=Match(role="block"), select=Select(indices=indices), mode=name)

    policy = Policy(rules=tuple(_layered([rule("selective", 0, 5), rule("full", 1, 2, 3, 4)], 6)))
    handle = ckconf.apply(blocks(9)[0], policy)
    assert "full; 7 modules" in str(handle) and "selective; 2 modules" in str(handle)


def test_each_stage_of_planning_is_reported():
    stages = []
    planner = Planner(*blocks(4), progress=stages.append)
    planner.plan(planner.plain_peak_bytes // 2)
    assert {stage.split()[0] for stage in stages} == {"tracing", "pricing", "searching", "checking"}


@pytest.mark.slow
def test_the_solver_holds_partial_plans_only_while_a_move_can_extend_them():
    planner = Planner(*blocks(300))
    solver = planner.solver
    tracemalloc.start()
    try:
        assert solver.fastest(0.6 * planner.chain.plain_peak_bytes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    forty_at_every_place = 300 * 40 * planner.chain.floor.nbytes
    assert peak < forty_at_every_place / 2
