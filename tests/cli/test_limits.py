"""Cards, strict=true, and output within 80 columns."""

import io
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from ckconf import load_policy
from ckconf.cards import CARDS
from ckconf.report.tables import fitted
from tests.cli.conftest import write

SMALL = ("model.args.layers=2", "model.args.width=32", "data.seq_len=64", "train.device=cpu")
TOO_MUCH_FOR_A_T4 = "data.batch_size=40000"

# Programs read these, from version 1 of the summary on.
FIRST_KEYS = [
    "version",
    "status",
    "error",
    "losses",
    "baseline_peak_bytes",
    "estimated_peak_bytes",
    "saving",
    "budget_bytes",
    "reserve_bytes",
    "fits",
    "measured_peak_bytes",
    "ranks",
    "step_seconds",
    "verification",
    "weights",
    "warnings",
    "subject",
    "estimate",
    "policy",
    "policy_source",
    "origins",
    "rules",
    "notes",
]


def test_a_target_says_whether_the_step_fits(ckconf):
    options = ("estimate", *SMALL, TOO_MUCH_FOR_A_T4, "ckpt=none", "format=json")
    asked = ckconf(*options, "target=T4").json
    assert (asked["ok"], asked["fits"], asked["card"]) == (True, False, "t4")
    assert asked["estimated_reserved_bytes"] > asked["estimated_peak_bytes"] > CARDS["t4"].capacity
    assert asked["estimate"]["by_device"] == {"cuda:0": asked["estimated_peak_bytes"]}

    roomy = ckconf(
        *options, "target=t4", "capacity=1TiB", "allocator=expandable_segments:True,backend:native"
    )
    assert roomy.json["fits"] and roomy.json["capacity_bytes"] == 2**40
    assert roomy.json["estimated_reserved_bytes"] < asked["estimated_reserved_bytes"]


@pytest.mark.slow
def test_training_on_a_cpu_is_held_to_the_policys_card(train):
    stopped = train(*SMALL, "ckpt=none", "ckpt.validate.fits=t4", "ckpt.validate.reserve=13.55GiB", status=1)
    assert "does not fit the t4" in stopped["error"] and stopped["fits"] is False and not stopped["warnings"]
    assert stopped["version"] == 1 and set(FIRST_KEYS) <= stopped.keys()


@pytest.mark.slow
def test_a_plan_for_a_card_carries_it_and_fits_it(ckconf):
    options = (*SMALL, "data.batch_size=30000")
    assert ckconf("estimate", *options, "ckpt=none", "target=t4", "format=json").json["fits"] is False
    write("plan.yaml", ckconf("plan", *options, "budget=t4").out)
    assert load_policy("plan.yaml").validate.fits == "t4"
    found = ckconf("estimate", *options, "ckpt=plan.yaml", "format=json").json
    assert found["fits"] and found["largest_batch"] >= 30000 > found["baseline_largest_batch"]


@pytest.mark.slow
def test_a_comparison_for_a_card_fits_80_columns_and_its_report_has_the_same_figures(ckconf, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("COLUMNS", "80")
    options = ("none", "offload", *SMALL, "data.batch_size=30000", "target=t4", "ckpt.validate.budget=99GiB")
    shown = ckconf("compare", *options, "report=page.html").out
    assert max(map(len, shown.splitlines())) <= 80 and "…" not in shown
    page = Path("page.html").read_text(encoding="utf-8")
    assert "Reserved" in shown and "Reserved" in page and "Off device" in shown and "host" in page
    assert "Fits t4" in shown and "In t4" in page and " over</td>" in page


@pytest.mark.slow
@pytest.mark.parametrize("library", [None, "transformers"])
def test_the_longest_sequence_fits_and_a_longer_one_does_not(ckconf, library):
    model = SMALL
    if library:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 999}
        pytest.importorskip(library).LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained("llama")
        model = ("model=hf", "model.name=llama", "model.pretrained=false")
    options = ("estimate", *model, "ckpt=long_context", "target=t4", "format=json")
    found = ckconf(*options, "budget=1GiB").json
    longest = found["longest_sequence"]
    assert longest > found["baseline_longest_sequence"]
    at, past = (ckconf(*options, f"data.seq_len={n}").json for n in (longest, int(1.02 * longest)))
    assert at["estimated_peak_bytes"] <= 2**30 < past["estimated_peak_bytes"]
    assert found["longest_sequence_host_bytes"] == at["estimate"]["host_bytes"] > 0


@pytest.mark.slow
def test_with_tiling_a_plan_reaches_a_budget_that_the_logits_are_over(ckconf):
    options = ("plan", *SMALL, "model.args.width=8", "data.seq_len=4096", "budget=40%")
    assert "tiling" in ckconf(*options, "tiling=false", "offload=none", status=1).err
    assert "chunked_loss" in ckconf(*options).out


@pytest.mark.parametrize(
    ("setting", "hint"),
    [("target=a100", "a100-40gb or a100-80gb"), ("budget=rtx4080", "rtx4090"), ("capacity=50%", "20GiB")],
)
def test_an_unknown_card_gets_the_nearest_names(ckconf, setting, hint):
    assert hint in ckconf("estimate", setting, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("{match: {role: block}, mode: selective, keep: [conv]}", "conv"),
        ("{match: {name: tokens}}", "saves no memory"),
    ],
)
def test_strict_fails_a_policy_that_does_less_than_it_says(ckconf, train, rule, cause):
    write("idle.yaml", f"rules: {{main: {rule}}}")
    assert ckconf("estimate", *SMALL, "ckpt=idle.yaml", "format=json").json["ok"]
    stopped = train(*SMALL, "ckpt=idle.yaml", "strict=true", status=1)
    assert cause in stopped["error"] and stopped["losses"] == []
    result = ckconf("estimate", *SMALL, "ckpt=idle.yaml", "strict=true", "format=json", status=1)
    assert cause in result.json["error"] and result.err.splitlines()[-1].startswith("error: strict=true")


def test_strict_passes_a_sound_policy_and_is_taken_by_every_verb(ckconf):
    ckconf("estimate", *SMALL, "ckpt=full", "strict=true")
    ckconf("explain", *SMALL, "measure=true", "strict=true", status=1)
    ckconf("check", "full", "strict=true")
    write("exact.yaml", "recompute_granularity: full")
    ckconf("import", "exact.yaml", "strict=true")
    write("rough.yaml", "recompute_granularity: full\ndistribute_saved_activations: true")
    ckconf("import", "rough.yaml", "strict=true", status=1)


WORDS = st.text("abc.{}-", min_size=1, max_size=120)


@settings(max_examples=30)
@given(st.data(), st.lists(st.booleans(), min_size=1, max_size=12), st.integers(40, 100))
def test_a_table_fits_its_width_with_every_character(data, are_figures, width):
    headers = ["N", *(">F" if is_figure else "T" for is_figure in are_figures)]
    row = ["name", *("123.4MiB" if is_figure else data.draw(WORDS) for is_figure in are_figures)]
    console = Console(file=io.StringIO(), width=width)
    for table in fitted(headers, [[Text(cell) for cell in row]], width):
        console.print(table)
    shown = console.file.getvalue()
    assert max(map(len, shown.splitlines())) <= width and shown.count("123.4MiB") == sum(are_figures)
    assert all(shown.count(letter) == "".join(row).count(letter) for letter in "bc{}-")


@pytest.mark.slow
def test_the_command_takes_its_own_advice_for_a_model_without_weights(ckconf, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 1024}
    transformers.LlamaConfig(num_hidden_layers=6, **sizes).save_pretrained(tmp_path / "m")
    job = "model=hf model.name=m model.pretrained=false model.lora.r=2 data.seq_len=16 data.batch_size=1"
    words = ["estimate", "ckpt=selective", *job.split(), "target=h100", "ckpt.validate.budget=300MiB"]
    refusal = " ".join(ckconf(*words, status=1).err.split())
    (change,) = shlex.split(re.search(r"With `(.*?)` it fits", refusal)[1])
    found = ckconf(*words, change, "format=json").json
    assert found["fits"] and found["estimate"]["host_bytes"] > 384 * 2**20
    assert (found["rules"][0]["mode"], found["rules"][0]["offload_weights"]) == ("selective", "cpu")
