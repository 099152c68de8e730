import io
import json
import subprocess
import sys

import pytest

from ckconf import load_policy
from ckconf.cli import main
from ckconf.policy import conf_dir


def test_check_reports_every_fault_of_every_file_at_once(write, capsys):
    write("good.yaml", "defaults: full")
    write("worse.yml", "version: 7")
    write(
        "bad.yaml",
        """
        rules:
          main:
            match: {role: blocks}
            mdoe: full
          other:
            match: {name: '*.mlp'}
            group: 2
            group: 3
        validate: {budget: 20}
        """,
    )
    assert main(["check", "good.yaml", "bad.yaml", "worse.yml"]) == 2
    out, err = capsys.readouterr()
    places = [line.split(": ")[0] for line in err.splitlines()]
    assert places == ["bad.yaml:3", "bad.yaml:4", "bad.yaml:6", "bad.yaml:8", "bad.yaml:9", "worse.yml:1"]
    assert out == "3 files checked, 6 faults.\n"


def test_check_takes_a_folder_and_passes_the_built_in_policies(capsys):
    assert main(["check", str(conf_dir() / "ckpt")]) == 0
    assert capsys.readouterr().out == "14 files checked, no faults.\n"


def test_check_finds_a_backtracking_regex_without_a_model(write, capsys):
    write("slow.yaml", "rules:\n  main:\n    match: {name: '(.|\\w)*(.|\\w)*\\d\\d'}")
    assert main(["check", "slow.yaml"]) == 2
    assert capsys.readouterr().err.startswith("slow.yaml:3: rules.main.match: the regex")


def test_check_looks_for_names_in_the_config_dir(write):
    write("other/ckpt/base.yaml", "defaults: full")
    write("team.yaml", "defaults: base")
    assert main(["check", "team.yaml"]) == 2
    assert main(["check", "team.yaml", "--config-dir", "other"]) == 0


def test_check_prints_the_json_schema(capsys):
    assert main(["check", "--schema"]) == 0
    assert "rules" in json.loads(capsys.readouterr().out)["properties"]


@pytest.mark.parametrize("argv", ["check", "check no.yaml", "check .", "list x", "import", "import no.toml"])
def test_bad_usage_is_status_2_and_a_message(argv, capsys):
    assert main(argv.split()) == 2
    assert capsys.readouterr().err


def test_list_shows_descriptions_sources_and_shadowing(write, install_pack, capsys):
    install_pack(
        "acme", {"full": "{defaults: full, description: '[bold]Ours[/bold]'}", "fast": "defaults: sqrt"}
    )
    install_pack("zenith", {"fast": "defaults: disk"})
    install_pack("lost", {}, target="not_installed")
    write("conf/ckpt/full.yaml", "{defaults: full, description: Mine.}")
    write("conf/ckpt/typo.yaml", "rule: {}")
    assert main(["list"]) == 0
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[:4] == ["conf/ckpt", "full Mine.", "(shadows acme:full.yaml)", "(shadows builtin:full.yaml)"]
    assert lines[4].startswith("typo cannot be loaded: conf/ckpt/typo.yaml:1: unknown key")
    assert lines[5] == "pack acme (acme_pack 1.2)"
    assert lines[7:10] == [
        "(clashes with zenith:fast.yaml)",
        "full [bold]Ours[/bold]",
        "(shadowed by conf/ckpt/full.yaml)",
    ]
    assert "pack 'lost'" in err


def test_list_survives_an_ascii_terminal(write, monkeypatch):
    write("conf/ckpt/team.yaml", "{defaults: full, description: café}")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["list"]) == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


def test_import_prints_a_policy_and_names_what_it_left(write, capsys):
    write("ds.json", '{"activation_checkpointing": {"partition_activations": "a\\nrules: x"}}')
    assert main(["import", "ds.json"]) == 0
    out, err = capsys.readouterr()
    assert load_policy(write("imported.yaml", out)).rules == load_policy("full").rules
    assert "partition_activations" in out and "partition_activations" in err


def test_the_three_verbs_import_neither_torch_nor_hydra(write):
    write("tune.yaml", "enable_activation_checkpointing: true")
    program = """
import sys
from ckconf.cli import main
assert [main(argv.split()) for argv in ("check full", "list", "import tune.yaml")] == [0, 0, 0]
assert not {"torch", "hydra", "omegaconf", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
