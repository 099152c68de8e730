"""A policy's `validate` keys, and the largest batch."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckconf
from ckconf.memory import check_measurement, largest_batch, longest_sequence, validate
from ckconf.memory.search import search
from tests.memory.truth import allocator_peak, case


def full(**limits):
    return ckconf.load_policy({"defaults": ["full"], "validate": limits})


def test_the_budget_holds_the_peak_and_the_reserve_to_the_byte():
    model, step = case(layers=2)
    peak = ckconf.estimate(model, step, "full").peak_bytes
    assert validate(model, step, full(budget=f"{peak + 1024}B", reserve="1KiB")).estimate.peak_bytes == peak
    with pytest.raises(ckconf.BudgetError, match=r"validate\.budget.* 1 B over.*held by .*layers"):
        validate(model, step, full(budget=f"{peak + 1023}B", reserve="1KiB"))


def test_min_saving_is_a_share_of_the_peak_without_a_policy():
    model, step = case(layers=3)
    saving = 100 * (1 - allocator_peak(model, step, "full") / allocator_peak(model, step))
    ckconf.apply(model, "full")  # the baseline is the plain model all the same
    validate(model, step, full(min_saving=f"{saving - 1:.0f}%"))
    with pytest.raises(ckconf.BudgetError, match=r"validate\.min_saving"):
        validate(model, step, full(min_saving=f"{saving + 1:.0f}%"))


def test_saving_nothing_is_a_warning():
    with pytest.warns(ckconf.CkconfWarning, match="saves no memory.*in the optimizer"):
        validate(*case("chain", width=128, rows=2, optimizer=torch.optim.AdamW), "full")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sign", [1, -1])
def test_tolerance_holds_on_both_sides(sign):
    check_measurement(full(tolerance="10%"), 1000, 1000 + sign * 90)
    check_measurement(full(), 1000, 1000 + sign * 40)
    with pytest.raises(ckconf.BudgetError, match=r"validate\.tolerance"):
        check_measurement(full(tolerance="1%"), 1000, 1000 + sign * 20)
    with pytest.warns(ckconf.CkconfWarning, match="6.0%"):
        check_measurement(full(), 1000, 1000 + sign * 60)


def test_the_largest_batch_really_fits_and_one_more_does_not():
    model, step = case(layers=2, optimizer=torch.optim.AdamW)
    size = largest_batch(model, step, "full", budget="3MiB", reserve="1MiB").size
    fits, exceeds = (
        allocator_peak(model, replace(step, batch=step.batch[:1].repeat(count, 1)), "full")
        for count in (size, size + 1)
    )
    assert fits <= 2 * 2**20 < exceeds


def test_when_no_batch_fits_the_error_says_what_holds_the_memory():
    with pytest.raises(ckconf.BudgetError, match=r"Not even a batch of 1.*parameters"):
        largest_batch(*case(layers=1), budget="1KiB")


@given(
    lines=st.lists(st.tuples(st.integers(0, 10**9), st.integers(1, 10**6)), min_size=1, max_size=3),
    floor=st.integers(0, 10**9),
    room=st.integers(0, 10**9),
    start=st.integers(1, 64),
    guessed=st.integers(1, 10**9),
    tolerance=st.sampled_from([0, 0.01]),
)
def test_the_search_is_exact_and_short_for_any_peak_that_grows(lines, floor, room, start, guessed, tolerance):
    tried = []

    def peak_at(size):
        tried.append(size)
        return max(floor, *(fixed + each * size for fixed, each in lines))

    expected = 0 if floor > room else max(min((room - fixed) // each for fixed, each in lines), 0)
    found = search(peak_at, room, [start, guessed], most=2**30, tolerance=tolerance)
    assert (1 - tolerance) * expected <= found <= expected
    assert len(tried) <= 24


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_for_a_card_interpolated_requests_find_what_traces_would(allocator):
    traced = []

    def make_step(rows):
        traced.append(rows)
        return ckconf.Step(torch.empty(rows, 512, device="meta"), lambda model, x: model(x).square().mean())

    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(512, 1536), nn.GELU(), nn.Linear(1536, 512)) for _ in "abc")
        )
    where = {"target": "t4", "capacity": "1GiB", "allocator": allocator}
    found = longest_sequence(model, make_step, budget="t4", **where)
    assert found.estimate.fits and len(traced) <= 4
    larger = (ckconf.estimate(model, make_step(int(found.length * share)), **where) for share in (1.02, 1.05))
    assert not any(each.fits for each in larger)
