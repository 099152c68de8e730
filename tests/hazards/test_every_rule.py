"""Every hazard under every rule. `pytest -m '' tests/hazards -k NAME` runs one hazard or one rule."""

import itertools
import json
import os
import re
import zlib
from functools import cache
from importlib.resources import files

import pytest
import torch

import ckconf
from benchmarks.harness import RULES, Places, Rule, judge, observe, observing, seed
from benchmarks.harness.rules import COMPILED_RULES, TILE_MODES, freeze_matrices
from ckconf.runtime.offload import host
from tests.compiling import without_kernels
from tests.hazards import CASES
from tests.hazards.case import ROUNDING
from tests.hazards.expectations import (
    MAY_BE_REFUSED,
    NOT_FOR_GRAPHS,
    ONLY_ON_A_CPU,
    REFUSED,
    REFUSED_WHEN_COMPILED,
    UNTILEABLE,
    WRITTEN_LATE,
)
from tests.offload.stand_ins import StandInLink
from tests.runtime.support import as_on_an_accelerator
from tests.tiles.support import Watch

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

ALWAYS_EXACT = sorted(CASES.keys() - REFUSED.keys() - MAY_BE_REFUSED.keys())


def built(name, is_frozen=False):
    seed()
    case = CASES[name]()
    if is_frozen:
        freeze_matrices(case.model)
    return case


def step_of(case):
    return lambda model: {"step": case.step(model), "the block's strides": model.strides}


@cache
def plain(name, is_frozen=False):
    case = built(name, is_frozen)
    return observe(case.model, step_of(case), case.steps)


@cache
def trains_when_frozen(name):
    try:
        return bool(plain(name, True))
    except (RuntimeError, AttributeError, TypeError):  # it wants a matrix's gradient
        return False


@cache
def tile_rows(name):
    """So few that the case's smallest call has three tiles."""
    case, counts = built(name), []
    case.model.stem.register_forward_hook(lambda _, args, output: counts.append(output.shape[:-1].numel()))
    case.step(case.model)
    return max(1, min(counts) * 2 // 5)


def policy_for(name, case, rule):
    """A rule for one place goes on the case's target. One for all places tiles the target's children."""
    if len(rule.keys) == 1:
        places = Places(block=case.target, part=case.target, head=case.target)
    else:
        block = "block" if case.target == "head" else case.target
        places = Places(block=block, part=rf"({block})\.[^.]+", head="head")
    return rule.policy(places, tile_rows(name))


def verdict_of(name, rule, policy=policy_for):
    is_frozen = rule.offloads_weights and trains_when_frozen(name)
    # First, since they draw random numbers and set globals.
    expected, _ = plain(name, True) if is_frozen else plain(name), tile_rows(name)
    case = built(name, is_frozen)
    ckconf.apply(case.model, policy(name, case, rule))
    found = observing(case.model, step_of(case), case.steps)
    if rule.offloads_trained_weights and case.tile_rounding != ROUNDING:  # it computes in 16 bits
        return judge(expected, found, case.tile_rounding)
    if rule.compiles:
        return judge(expected, found, max(case.tile_rounding, case.compiled_rounding))
    rounding = case.tile_rounding if rule.modes & TILE_MODES else ROUNDING
    return judge(expected, found, 0.0 if rule.is_bitwise else rounding)


def assert_ends(verdict, *kinds):
    if verdict.kind not in kinds:
        raise AssertionError(f"{verdict}\nIt should be {' or '.join(kinds)}.") from verdict.error
    if verdict.kind == "refused":
        assert re.search(r"(block|head)\S* \(rule '\w+'\).*`mode: none`", verdict.detail)


def allowed(name, rule):
    """How the hazard may end under the rule."""
    modes = rule.modes
    if modes & REFUSED.get(name, set()):
        return ("refused",)
    if modes & MAY_BE_REFUSED.get(name, set()):
        return "exact", "refused"
    is_doubtful = modes & TILE_MODES and name not in ALWAYS_EXACT
    if is_doubtful and verdict_of(name, rule.with_full_for_tiles()).kind != "exact":
        return "exact", "refused"
    return ("exact",)


def pairs(names, keys, *, always=(), one_in):
    """Each name with each key. A fixed sample of the pairs is quick, and the others are slow."""
    for name in names:
        for key in keys:
            is_quick = key in always or zlib.crc32(f"{name} {key}".encode()) % one_in == 0
            yield pytest.param(name, key, id=f"{name}-{key}", marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "key"), list(pairs(CASES, RULES, always=("full", "tiled-optional"), one_in=16))
)
def test_training_is_unchanged(name, key):
    rule = RULES[key]
    try:
        verdict = verdict_of(name, rule)
    except ckconf.PolicyError as error:  # attention is known by its class
        assert name in UNTILEABLE and rule.insists_on_tiles and "cannot tile" in str(error), error
        return
    if name in UNTILEABLE and rule.insists_on_tiles and verdict.kind == "refused":
        assert "cannot be tiled" in verdict.detail
    else:
        assert_ends(verdict, *allowed(name, rule))


def compiled_pairs():
    """All of them take six minutes, so without CKCONF_ALL_COMPILED=1 it is a sample and the hard cases."""
    hard = {
        *REFUSED_WHEN_COMPILED,
        "two_backwards",
        "held_in_large_numpy_array",
        "steered_by_read_in_backward",
    }
    for name, key in itertools.product(sorted(CASES.keys() - NOT_FOR_GRAPHS), COMPILED_RULES):
        is_sampled = zlib.crc32(f"{name} {key}".encode()) % 40 == 0 or (
            name in hard and key == "compiled-full"
        )
        if is_sampled or os.environ.get("CKCONF_ALL_COMPILED"):
            yield pytest.param(name, key, id=f"{name}-{key}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), list(compiled_pairs()))
def test_compiled_training_is_unchanged(name, key):
    """A graph calls forward once, so it may be exact where its mode, which it falls back to, is refused."""
    rule = COMPILED_RULES[key]
    with without_kernels():
        verdict = verdict_of(name, rule)
        may_refuse = verdict.kind == "refused" and (
            name in REFUSED_WHEN_COMPILED or "refused" in allowed(name, rule)
        )
    assert_ends(verdict, "refused" if may_refuse else "exact")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["full", "selective"])
@pytest.mark.parametrize(
    "name", [name for name, make in CASES.items() if make.__module__.endswith((".buffers", ".weights"))]
)
def test_state_is_unchanged_in_a_model_that_the_user_compiles(name, key):
    def verdict_under(policy):
        torch.compiler.reset()
        expected, case = plain(name), built(name)
        if policy:
            ckconf.apply(case.model, policy)
        case.model.compile(backend="aot_eager")
        return judge(expected, observing(case.model, step_of(case), case.steps), ROUNDING)

    verdict = verdict_under(policy_for(name, built(name), RULES[key]))
    if verdict.kind == "wrong" and verdict_under(None).kind == "wrong":
        pytest.skip("this release of torch compiles it wrongly without ckconf too")
    assert_ends(verdict, "exact")


@pytest.mark.parametrize(
    ("name", "key"),
    list(
        pairs(
            [name for name in ALWAYS_EXACT if name not in WRITTEN_LATE | ONLY_ON_A_CPU],
            ("full", "reentrant", "selective-dropped", "tiled-optional"),
            one_in=10,
        )
    ),
)
def test_with_an_accelerators_checks(name, key):
    plain(name), tile_rows(name)
    with as_on_an_accelerator():
        assert_ends(verdict_of(name, RULES[key]), "exact")


@pytest.mark.parametrize(("name", "key"), list(pairs(ALWAYS_EXACT, ["selective-trained"], one_in=10)))
def test_with_gradients_that_really_leave(name, key, monkeypatch):
    link = StandInLink()
    monkeypatch.setattr(host, "link_for", lambda device: link)
    assert_ends(verdict_of(name, RULES[key]), "exact")


def test_an_accelerator_refuses_a_late_write_through_data():
    name = "large_buffer_first_written_late"
    plain(name), tile_rows(name)
    with as_on_an_accelerator():
        verdict = verdict_of(name, RULES["full"])
    assert verdict.kind == "refused" and "keys was changed in place" in verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "outer"),
    [("selective-dropped", "full"), ("full-dropped", "selective-disk"), ("reentrant-disk", "selective")],
)
@pytest.mark.parametrize("name", [name for name in ALWAYS_EXACT if not name.startswith("held_in")])
def test_with_every_layer_a_region_inside_another(name, inner, outer):
    def policy(name, case, rule):
        block = "block" if case.target == "head" else case.target
        rules = rule.policy(Places(block=block, part=r"(stem|head|block\..+)", head=""), rows=0)["rules"]
        return {"rules": {"part": rules["part"], "block": rules["block"]}}  # the later one wins

    assert_ends(verdict_of(name, Rule(block=RULES[outer].block, part=RULES[inner].block), policy), "exact")


@pytest.mark.parametrize("key", [key for key, rule in RULES.items() if rule.modes & TILE_MODES])
def test_tiles_really_run_under_the_tile_rules(key):
    name = "plain_cross_entropy"
    rows, case = tile_rows(name), built(name)
    handle = ckconf.apply(case.model, policy_for(name, case, RULES[key]))
    with Watch(case.model.head.out_features) as watch:
        case.step(case.model)
    assert not [note for note in handle.notes if "whole" in note or "untiled" in note]
    assert watch.row_counts.count(rows) >= 2


def test_the_table_has_every_mode_and_key_of_a_rule():
    schema = json.loads(files("ckconf.policy").joinpath("policy.schema.json").read_text())
    known = next(keys for keys in dicts_in(schema) if {"mode", "offload", "match"} <= keys.keys())
    places = Places(block="a", part="b", head="c")
    rules = [
        each
        for rule in (RULES | COMPILED_RULES).values()
        for each in rule.policy(places, 1)["rules"].values()
    ]
    assert {key for rule in rules for key in rule} == known.keys() - {"select"}
    for key in ("mode", "offload", "offload_weights", "offload_optimizer"):
        values = next(each["enum"] for each in dicts_in(known[key]) if "enum" in each)
        assert {rule.get(key, "none") for rule in rules} == set(values)


def dicts_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from dicts_in(item)


def test_expectations_name_only_hazards_that_exist():
    assert {*REFUSED, *REFUSED_WHEN_COMPILED, *MAY_BE_REFUSED, *UNTILEABLE, *WRITTEN_LATE} <= CASES.keys()
