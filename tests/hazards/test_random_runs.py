"""Seeded samples of the sweeps in benchmarks/, each of which says how to run many more."""

from collections import Counter

import pytest

from benchmarks import random_losses, random_modules
from benchmarks.changing_runs import STEPS, Run
from benchmarks.harness import RULES


def sample(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def assert_ends(subject, *kinds):
    verdict = subject.verdict()
    if verdict.kind not in kinds:
        raise AssertionError(f"{verdict}\n{subject}") from verdict.error


@pytest.mark.parametrize("seed", range(20))
def test_a_run_that_changes_as_it_goes_is_exact_or_refused(seed):
    assert_ends(Run.drawn(seed), "exact", "refused", "invalid")


@pytest.mark.slow
def test_most_such_runs_are_exact():
    verdicts = {seed: Run.drawn(seed).verdict() for seed in range(20, 120)}
    assert {seed: str(verdict) for seed, verdict in verdicts.items() if verdict.is_fault} == {}
    assert [verdict.kind for verdict in verdicts.values()].count("exact") > 75


def test_the_runs_draw_every_rule():
    assert {Run.drawn(seed).rule for seed in range(1000)} == RULES.keys()


@pytest.mark.parametrize(
    ("rule", "layers"),
    [("full", []), ("tiled", ["mlp"]), ("chunked_loss", ["head"]), ("long_context", ["mlp", "head"])],
)
def test_a_run_that_never_changes_goes_by_tiles_in_every_step(rule, layers):
    assert Run(rule=rule).verdict(tiled_steps := Counter()).kind == "exact"
    assert tiled_steps == Counter(dict.fromkeys(layers, STEPS))


def test_a_hook_that_one_reentrant_block_puts_on_the_output_of_another():
    changes = [("hook_on_input", 1, range(2)), ("two_backwards", 0, range(1, 2))]
    assert_ends(Run(rule="reentrant", changes=changes, is_chained=True), "exact")


@pytest.mark.parametrize("seed", sample(60, 300))
def test_any_program_over_chunked_logits_is_exact(seed):
    assert_ends(random_losses.Program.drawn(seed), "exact", "invalid")


@pytest.mark.parametrize("seed", sample(20, 80))
def test_any_module_that_may_be_tiled_is_exact(seed):
    assert_ends(random_modules.Program.drawn(seed), "exact")
