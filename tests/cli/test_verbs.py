"""estimate, verify, compare and plan."""

import io
import sys
from pathlib import Path

import pytest

from ckconf import load_policy
from ckconf.cli import main
from tests.cli.conftest import FACTORIES, TINY, write


@pytest.mark.slow
def test_estimate_gates_on_the_budget_and_finds_the_largest_batch(ckconf):
    common = ("estimate", *TINY, "ckpt=full", "budget=8MiB", "reserve=1MiB", "format=json")
    found = ckconf(*common).json
    assert found["ok"] and found["largest_batch"] > found["baseline_largest_batch"]
    assert sum(found["estimate"]["by_kind"].values()) == found["estimated_peak_bytes"]

    over = ckconf(*common, f"data.batch_size={found['largest_batch'] + 1}", status=1)
    assert not over.json["ok"] and over.json["estimated_peak_bytes"] > 7 * 2**20
    assert over.json["error"] in over.err


@pytest.mark.slow
def test_estimates_for_a_gpu_and_for_ranks_need_neither(ckconf):
    def estimate(*options):
        return ckconf("estimate", *TINY, "ckpt=offload", "format=json", *options).json["estimate"]

    assert any("moves nothing" in advice for advice in estimate()["advice"])
    replicated, sharded = (estimate("target=cuda", "world_size=4", f"parallel={p}") for p in ("ddp", "fsdp"))
    assert replicated["host_bytes"] >= 3 * 8 * 64 * 32 * 4  # the inputs of all but the last block
    assert sharded["by_kind"]["optimizer state"] < replicated["by_kind"]["optimizer state"] / 2


@pytest.mark.slow
def test_a_cards_time_is_in_the_tables_the_json_and_the_report(ckconf):
    write("away.yaml", "rules: {blocks: {match: {role: block}, mode: none, offload: disk}}")
    options = (*TINY, "data.batch_size=4096", "target=h100")
    found = ckconf("estimate", *options, "ckpt=away.yaml", "format=json").json
    assert found["estimate"]["step_seconds"] > found["estimate"]["copy_wait_seconds"] > 0
    assert found["baseline"]["step_seconds"] > found["baseline"]["copy_wait_seconds"] == 0
    assert "waiting for copies" in ckconf("estimate", *options, "ckpt=away.yaml").out
    assert "Waiting" in ckconf("compare", "away.yaml", *options, "report=page.html").out
    assert "Waiting for copies" in Path("page.html").read_text(encoding="utf-8")


def test_a_description_is_shown_as_it_was_written(ckconf):
    write("odd.yaml", "defaults: [full]\ndescription: '[red]x[/bold] :smile:'\n")
    assert "[red]x[/bold] :smile:" in ckconf("explain", *TINY, "ckpt=odd.yaml").out


class AsciiTerminal(io.TextIOWrapper):
    def __init__(self, errors):
        super().__init__(io.BytesIO(), encoding="ascii", errors=errors, write_through=True)

    def isatty(self):
        return True


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["train", "explain", "estimate", "verify", "compare", "plan"])
def test_an_ascii_terminal_is_enough(ckconf, monkeypatch, verb):
    write("café.yaml", "defaults: [full]\ndescription: café")
    write("thé.txt", "x" * 100)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")  # so that cells overflow
    monkeypatch.setattr(sys, "stdout", AsciiTerminal("strict"))
    monkeypatch.setattr(sys, "stderr", AsciiTerminal("backslashreplace"))
    choice = "budget=80%" if verb == "plan" else "ckpt=café.yaml"
    named = ["none"] if verb == "compare" else []
    assert main([verb, *named, *TINY, "train.steps=1", "data.path=thé.txt", choice]) == 0
    shown = sys.stdout.buffer.getvalue() + sys.stderr.buffer.getvalue()
    assert rb"th\xe9.txt" in shown and rb"\u25" not in shown  # no box or bar is spelled out


def test_a_setting_that_the_verb_ignores_is_reported(ckconf):
    ignored = ("offload=disk", "measure=true", "reserve=1GiB")
    assert ckconf("explain", *TINY, *ignored).err.count("= has no effect") == len(ignored)
    assert ckconf("explain", *TINY, "reserve=1MiB", "ckpt.validate.budget=1GiB").err == ""


def test_compare_gives_advice_once_for_the_lowest_peak(ckconf):
    shown = ckconf("compare", "every_other", "full", *TINY, "model.args.layers=2").out
    assert shown.count("chunked loss") == 1 and "full (likewise every_other):" in shown


def test_a_batch_of_images_is_estimated_without_being_made(ckconf):
    options = ("model=resnet", "model.args.depths=[2]", "ckpt=none", "format=json")
    estimate = ckconf("estimate", *options, "data.batch_size=1024", "data.image_size=8192").json["estimate"]
    assert estimate["by_kind"]["batch"] == 1024 * (3 * 8192**2 * 4 + 8)


@pytest.mark.slow
def test_verify_takes_a_smaller_batch_where_the_plain_step_would_not_fit(ckconf):
    result = ckconf("verify", *TINY, "ckpt=full", "ckpt.validate.budget=4MiB", "format=json").json
    assert result["ok"] and "bitwise" in result["message"]
    assert 1 <= result["batch_size"] < result["subject"]["batch_size"]


def test_verify_fails_on_a_model_that_cannot_be_replayed(ckconf):
    result = ckconf("verify", "model=custom", f"model.factory={FACTORIES}:drifting", "format=json", status=1)
    assert not result.json["ok"] and result.json["message"] in result.err


@pytest.mark.slow
def test_compare_measures_what_it_estimates_and_names_a_policy_that_does_not_suit(ckconf):
    write("llama.yaml", "rules: {layers: {match: {type: LlamaDecoderLayer}}}")
    options = (*TINY, "model.args.layers=2", "measure=true", "format=json")
    plain, full, misfit = ckconf("compare", "none", "full", "llama.yaml", *options, status=2).json["policies"]
    assert full["measured_peak_bytes"] < plain["measured_peak_bytes"]
    for policy in plain, full:
        assert policy["measured_peak_bytes"] == pytest.approx(policy["estimated_peak_bytes"], rel=0.05)
    assert misfit["name"] == "llama" and "LlamaDecoderLayer" in misfit["error"]


@pytest.mark.slow
def test_a_printed_plan_is_a_policy_that_trains_within_its_budget(ckconf, train):
    write("planned.yaml", ckconf("plan", *TINY, "budget=60%").out)
    summary = train(*TINY, "ckpt=planned.yaml")
    assert summary["measured_peak_bytes"] <= summary["budget_bytes"] <= 0.6 * summary["baseline_peak_bytes"]

    assert train(*TINY, "budget=60%")["losses"] == summary["losses"] == train(*TINY, "ckpt=none")["losses"]


@pytest.mark.slow
def test_training_to_a_budget_saves_the_plan_and_draws_the_curve(train):
    pytest.importorskip("matplotlib")
    summary = train(*TINY, "budget=4MiB", "report=plan.html")
    assert summary["measured_peak_bytes"] <= load_policy("run/policy.yaml").validate.budget == 4 * 2**20
    assert "the plan</text>" in Path("plan.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_budget_that_nothing_meets_prints_no_policy(ckconf):
    result = ckconf("plan", *TINY, "budget=100KiB", status=1)
    assert result.out == "" and "100.0 KiB" in result.err
