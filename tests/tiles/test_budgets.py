"""The longest sequence, the advice, and plans with tiles."""

import re

import pytest
import torch
import yaml
from torch import nn

import ckconf
from ckconf.memory import longest_sequence
from ckconf.planner import Planner
from tests import zoo
from tests.tiles.losses import plain as cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

MIB = 2**20


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16))

    def forward(self, x):
        return x + self.mlp(self.norm(x).cumsum(1))


class Language(nn.Module):
    def __init__(self, vocab=1000, hidden=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab, 16), nn.Linear(16, vocab)
        self.layers = nn.Sequential(Block(hidden), Block(hidden))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def step_of(length):
    return ckconf.Step(torch.zeros(1, length, dtype=torch.long), lambda model, x: cross_entropy(model(x), x))


@pytest.mark.slow
def test_the_longest_sequence_really_fits_and_a_longer_one_does_not():
    model, asked = Language(), []
    found = longest_sequence(model, lambda n: asked.append(n) or step_of(n), "chunked_loss", budget="4MiB")
    lengths = found.length, int(1.011 * found.length)
    fits, exceeds = (ckconf.measure(model, step_of(n), "chunked_loss").peak_bytes for n in lengths)
    assert fits <= 4 * MIB < exceeds
    assert len(asked) <= 4
    assert str(found).startswith(f"{found.length:,} tokens fit, at")


@pytest.mark.slow
def test_the_longest_sequence_on_a_card_names_the_host_memory():
    model = Language()
    found = longest_sequence(model, step_of, "long_context", budget="t4", capacity="256MiB")
    assert found.estimate.fits and found.estimate.target == "t4"
    inputs = 2 * found.length * 16 * 4  # of two blocks, which the warm-up copies too
    assert found.estimate.host_bytes == pytest.approx(2 * inputs, rel=0.01)
    assert "in host memory" in str(found)


def test_a_known_estimate_spares_a_trace():
    model, asked = Language(), []
    known = ckconf.estimate(model, step_of(100), "full")
    longest_sequence(
        model, lambda n: asked.append(n) or step_of(n), "full", budget="8MiB", start=100, known=known
    )
    assert 100 not in asked and len(asked) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_capped"), [("gpt2", True), ("bert", True), ("llama", False)])
def test_the_search_ends_at_a_table_of_positions(name, is_capped):
    case = zoo.build(name, layers=1)

    def make_step(length):
        return ckconf.Step(dict.fromkeys(("input_ids", "labels"), torch.ones(1, length).long()), case.loss)

    found = longest_sequence(case.model, make_step, "long_context", budget="1GiB")
    assert found.is_capped == is_capped == (found.length == case.model.config.max_position_embeddings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": "1KiB"}, "Not even one token fits.*parameters"),
        ({"make_step": step_of(4)}, "make_step must be a function"),
        ({"make_step": lambda length: None}, "step must be a ckconf.Step"),
        ({"start": 0}, "start must be"),
        ({"most": 2.5}, "most must be"),
        ({"budget": "h1000"}, "Did you mean h100"),
        (
            {"make_step": lambda n: step_of(n) if n <= 1024 else ckconf.Step(n, divmod)},
            "At .* tokens: .*`most`",
        ),
    ],
)
def test_a_search_that_cannot_be_made_says_why(arguments, message):
    with pytest.raises(ckconf.CkconfError, match=message):
        longest_sequence(Language(), **{"make_step": step_of, "budget": "1GiB"} | arguments)


@pytest.mark.parametrize(("vocab", "hidden", "mode"), [(1000, 64, "chunked_loss"), (20, 512, "tiled")])
def test_the_rule_that_the_advice_names_lowers_the_peak(vocab, hidden, mode):
    model, step = Language(vocab, hidden), step_of(2048)
    before = ckconf.estimate(model, step, "full")
    (advice,) = before.advice
    rules = yaml.safe_load(re.search("`(.*?)`", advice)[1])
    assert [rule["mode"] for rule in rules.values()] == [mode]
    rules = {"blocks": {"nested": "`nested: true` on rule 'blocks'" in advice}} | rules
    after = ckconf.estimate(model, step, {"defaults": ["full"], "rules": rules})
    assert after.peak_bytes < 0.5 * before.peak_bytes
    assert not any(mode in line for line in after.advice)


def test_no_rule_is_named_where_one_tile_would_be_the_whole():
    assert not ckconf.estimate(Language(), step_of(128), "full").advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "hidden", "budget", "modes"),
    [
        (1000, 64, 100 * MIB, set()),
        (1000, 64, 8 * MIB, {"chunked_loss"}),
        (1000, 512, 14 * MIB, {"chunked_loss"}),
        (1000, 512, 6 * MIB, {"chunked_loss", "tiled"}),
    ],
)
def test_a_plan_has_tiles_only_as_far_as_it_needs_them(vocab, hidden, budget, modes):
    model, step = Language(vocab, hidden), step_of(2048)
    policy = ckconf.plan(model, step, budget, tiling=True)
    recomputing = {rule.mode for rule in policy.rules} & {"full", "selective"}
    assert {rule.mode for rule in policy.rules} - recomputing == modes
    assert bool(recomputing) == (hidden == 512)
    assert ckconf.measure(model, step, yaml.safe_load(policy.to_yaml())).peak_bytes <= budget


def test_a_plan_that_may_not_tile_says_that_it_would_help():
    with pytest.raises(ckconf.BudgetError, match=r"mode: chunked_loss.*not allowed tiling or offload"):
        ckconf.plan(Language(), step_of(2048), 8 * MIB, tiling=False, offload="none")


def test_left_to_itself_a_plan_tiles_only_if_it_must_and_says_so():
    model, step = Language(), step_of(2048)
    least = Planner(model, step).smallest().estimate.peak_bytes
    exact, tiled = (ckconf.plan(model, step, budget) for budget in (int(1.02 * least), 8 * MIB))
    assert "chunked_loss" not in {rule.mode for rule in exact.rules} and "tiling" not in exact.description
    assert "Nothing fits without tiling" in tiled.description and "offload" not in tiled.description
    assert ckconf.measure(model, step, tiled).peak_bytes <= 8 * MIB


@pytest.mark.slow
def test_a_plan_with_tiles_has_no_rule_that_it_can_do_without():
    model, step, budget = Language(20, 512), step_of(2048), 6 * MIB
    rules = yaml.safe_load(ckconf.plan(model, step, budget, tiling=True).to_yaml())["rules"]
    assert ckconf.measure(model, step, {"rules": rules}).peak_bytes <= budget
    assert any(rule["mode"] == "tiled" for rule in rules.values())
    for name in list(rules)[1:]:
        fewer = {other: rule for other, rule in rules.items() if other != name}
        assert ckconf.measure(model, step, {"rules": fewer}).peak_bytes > budget
