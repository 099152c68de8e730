"""Plans as a colleague reads them, and on long chains."""

import re
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckconf
from ckconf.planner import Planner, budget
from ckconf.planner.keep_search import simplest
from ckconf.planner.strategy import Entry, Strategy
from ckconf.planner.writing import _selects, any_of
from ckconf.policy import Policy, Select
from ckconf.policy.units import exact_size, parse_size
from ckconf.transform.matching import selected_places
from tests.blocks import Block
from tests.memory.truth import mean_square
from tests.planner.models import ROWS, WIDTH

MODES = ("none", "full", "selective")
paths = st.lists(st.sampled_from(["q", "k", "0", "10", "a+b"]), min_size=1, max_size=3).map(".".join)


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))), ckconf.Step(
        (torch.ones(ROWS, WIDTH),), mean_square
    )


@given(st.lists(paths, min_size=1), st.lists(paths))
def test_a_regex_for_some_paths_matches_those_alone(chosen, others):
    pattern = any_of(chosen)
    assert {path for path in chosen + others if re.fullmatch(pattern, path)} == set(chosen)


def test_paths_that_go_on_alike_share_a_pattern():
    names = [f"attention.{projection}.{part}" for projection in "qkv" for part in ("base", "adapter")]
    assert any_of(names) == r"attention\.(q|k|v)\.(base|adapter)"


@given(st.integers(0, 2**50))
def test_a_size_is_written_exactly_in_a_unit_that_suits_it(size):
    text = exact_size(size)
    assert parse_size(text) == size
    assert size < 1000 or not re.fullmatch(r"\d+B", text)


@given(st.lists(st.tuples(st.sampled_from(MODES), st.integers(1, 60)), min_size=1), st.booleans())
def test_the_selects_give_each_block_its_own_strategy(stretches, are_alike):
    wanted = [Strategy(mode) for mode, length in stretches for _ in range(length)]
    found = [Strategy()] * len(wanted)
    for strategy, select in _selects(dict(enumerate(wanted)), len(wanted), are_alike):
        for place in selected_places(select or Select(fraction=1), len(wanted)):
            found[place] = strategy
    assert found == wanted


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
@pytest.mark.parametrize("depth", [6, 36])
def test_a_plan_saves_about_the_same_share_at_another_depth(depth):
    policy = Policy(rules=ckconf.plan(*blocks(12), "70%").rules)
    assert policy.rules[0].select.fraction < 0.9
    planned, plain = (ckconf.estimate(*blocks(depth), each).peak_bytes for each in (policy, Policy()))
    assert planned / plain == pytest.approx(0.7, abs=0.07)


def test_keep_names_a_family_alone_where_that_holds_and_recomputes_the_same():
    outline = Planner(*blocks(4)).chain.stages[1].outline
    # Nothing reads the result of `down`, nor of the residual sum.
    listed = frozenset({Entry("aten::addmm", "up"), Entry("aten::add")})
    assert simplest(listed, [outline], offers=False) == {Entry("matmul")}
    assert simplest(listed, [outline], offers=True) > {Entry("aten::add")}


def test_each_phase_of_planning_is_reported(capsys, monkeypatch):
    phases = []
    monkeypatch.setattr(budget, "_QUIET_SECONDS", 0)
    ckconf.plan(*blocks(4), "50%", progress=phases.append)
    assert {phase.split()[0] for phase in phases} == {"tracing", "pricing", "searching", "checking"}
    assert not capsys.readouterr().err
    ckconf.plan(*blocks(4), "50%")
    assert capsys.readouterr().err.splitlines() == [f"ckconf.plan: {phase}" for phase in phases]


@pytest.mark.slow
def test_the_solver_holds_partial_plans_only_while_an_option_can_extend_them():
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
