"""The command as a Hydra application, and policies as data within it."""

import json
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from ckconf import load_policy
from ckconf.cli.overrides import prepare_overrides
from tests.cli.conftest import TINY, python, write

HALF = "defaults: [full]\nrules:\n  blocks:\n    select: {first: 2}\n"


def composed(ckconf, *argv):
    return yaml.safe_load(ckconf("train", *argv, "--cfg", "job").out)


@pytest.mark.parametrize("choice", ["+ckpt=team", "ckpt=../here/conf/ckpt/team.yaml", "ckpt=équipe (2).yml"])
def test_a_policy_is_chosen_by_name_or_path(ckconf, monkeypatch, choice):
    write("here/conf/ckpt/team.yaml", HALF)
    write("here/équipe (2).yml", HALF)
    monkeypatch.chdir("here")
    assert composed(ckconf, choice)["ckpt"] == load_policy("team").to_dict()


def test_config_dir_comes_before_the_built_in_policies_and_can_extend_them(ckconf):
    write("shared/ckpt/full.yaml", HALF)
    write(
        "shared/experiment/mine.yaml",
        "# @package _global_\ndefaults:\n- override /ckpt: full\ntrain: {steps: 7}",
    )
    config = composed(ckconf, "+experiment=mine", "--config-dir", "shared")
    assert config["ckpt"]["rules"]["blocks"]["select"] == {"first": 2}
    assert config["train"]["steps"] == 7


def test_overrides_merge_as_a_file_would_and_explain_says_who_set_what(ckconf):
    write("conf/ckpt/team.yaml", "defaults: [full]\nrules:\n  blocks: {mode: selective, keep: [matmul]}\n")
    result = ckconf(
        "explain",
        *TINY,
        "+ckpt=team",
        "ckpt.rules.blocks.mode=full",
        "ckpt.rules.blocks.select.last=1",
        r"ckpt.rules.mlp.match.name=blocks\.(0|1)\.mlp",
        "+ckpt.validate.budget=1GiB",
        "format=json",
    ).json
    assert "keep" not in result["policy"]["rules"]["blocks"]
    assert [rule["modules"] for rule in result["rules"]] == [["blocks.3"], ["blocks.0.mlp", "blocks.1.mlp"]]
    assert result["origins"]["rules.blocks.match"] == "builtin:full.yaml"
    assert (
        result["origins"]["rules.blocks.mode"] == result["origins"]["validate.budget"] == "the command line"
    )
    assert [path.name for path in Path().iterdir()] == ["conf"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# @package _global_\ntrain: {steps: 1}\n", "@package"),
        ("_target_: builtins.dict\n", "_target_"),
        ("description: ${oc.env:CKCONF_TEST_VALUE}\n", "oc.env"),
        ("defaults:\n  - /model: resnet\n", "defaults"),
    ],
)
@pytest.mark.parametrize("folder", ["conf", "shared"])
def test_a_policy_file_cannot_act_through_hydra(ckconf, monkeypatch, text, cause, folder):
    monkeypatch.setenv("CKCONF_TEST_VALUE", "swordfish")
    write(f"{folder}/ckpt/theirs.yaml", text)
    result = ckconf("train", "+ckpt=theirs", "--config-dir", folder, "--cfg", "job", "--resolve", status=2)
    assert "theirs.yaml" in result.err and cause in result.err
    assert result.out == "" and "swordfish" not in result.err


def test_help_lists_the_policies_and_the_settings(ckconf):
    write("conf/ckpt/team.yaml", HALF)
    lines = ckconf("train", "--help").out.splitlines()
    assert {"team", "sqrt"} <= set(
        next(line for line in lines if line.startswith("ckpt: ")).replace(",", "").split()
    )
    assert "  batch_size: 8" in lines


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_failed_job(ckconf):
    sweep = ("+ckpt=none,full", "--multirun", "hydra.sweep.dir=sweep")
    options = ("ckpt.validate.min_saving=10%", "train.steps=1", "format=json", "train.save=tuned.pt")
    result = ckconf("train", *TINY, *sweep, *options, status=1)
    printed = [json.loads(line) for line in result.out.splitlines()]
    assert [summary["status"] for summary in printed] == ["failed", "completed"]
    assert printed == [json.loads(Path("sweep", job, "summary.json").read_text()) for job in "01"]
    assert [path.name for path in Path().glob("*.pt")] == ["tuned-1.pt"]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("trian", "Did you mean train?"),
        ("train full", "ckpt=full"),
        ("train ckpt=ful", "Did you mean 'full'?"),
        ("train model=gtp", "is not one of custom, gpt"),
        ("train batch_size=4", "Did you mean data.batch_size?"),
        ("train model.name=gpt2", "goes with model=hf"),
        ("train train.lr=(", "quote it twice"),
        ("train --config-dir nowhere", "not found"),
        ("train train.steps=0", "train.steps: 0 must be"),
        ("train train.steps=many", "train.steps"),
        ("train train.precision=bf61", "train.precision"),
        ("train data.path=nowhere.txt", "does not exist"),
        ("train ckpt.rules.blocks.mod=full", "Did you mean 'mode'?"),
        ("train parallel=ddp", "torchrun"),
        ("train target=cuda train.device=cpu", "is for estimates"),
        ("train ckpt=full budget=1GiB", "ckpt.validate.budget=1GiB"),
        ("verify model.args.layers=2 ckpt=disk train.offload_dir=/dev/null", "/dev/null"),
        ("plan", "needs a budget"),
        ("estimate budget=20", "budget: 20 has no unit"),
        ("estimate report=.", "report: cannot write"),
        ("explain model.args.depth=3", "model.args.depth: this model takes only layers"),
        ("explain model.args.layers=1000000", "limit of 4,096"),
        ("explain +data.batchsize=1", "Did you mean data.batch_size?"),
        ("explain model=hf model.name=./nowhere", "nowhere does not exist"),
        ("explain model.freeze=blcoks", "Did you mean blocks?"),
        ("explain model.freeze=.*", "no parameter to train"),
        ("explain model=custom", "model.factory="),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(ckconf, argv, cause):
    message = ckconf(*argv.split(), status=2).err
    assert cause in message and "HYDRA_FULL_ERROR" not in message  # which follows only the unforeseen


@settings(max_examples=60)
@given(st.text(alphabet="ab1.*+|()\\^$é ~=#", min_size=1).filter(lambda text: text == text.strip()))
def test_a_regex_reaches_the_settings_as_it_was_typed(pattern):
    (override,) = prepare_overrides("train", [f"model.freeze={pattern}"], multirun=False)
    assert str(OverridesParser.create().parse_override(override).value()) == pattern


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "spared"), [("['list']", {"torch", "hydra"}), ("['train', '-h']", {"torch"})]
)
def test_quick_verbs_import_no_heavy_package(tmp_path, argv, spared):
    program = f"import sys; from ckconf.cli import main; assert main({argv}) == 0; print(*sys.modules)"
    result = python("-c", program, cwd=tmp_path)
    assert result.status == 0, result.err
    assert not spared & set(result.out.splitlines()[-1].split())
