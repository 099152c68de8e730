import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from ckconf.cli import main

REPOSITORY = Path(__file__).parents[2]
TINY = ("model.args.layers=4", "model.args.width=32", "data.seq_len=64", "train.device=cpu")
FACTORIES = "tests.cli.factories"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ckconf(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    level = root.level

    def run(*argv, status=0):
        result = Result(main([str(argument) for argument in argv]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    yield run
    root.setLevel(level)


@pytest.fixture
def train(ckconf, tmp_path):
    """Trains, and returns summary.json."""

    def run(*argv, status=0):
        ckconf("train", "train.steps=3", "train.device=cpu", *argv, "hydra.run.dir=run", status=status)
        return json.loads((tmp_path / "run" / "summary.json").read_text())

    return run


def python(*argv, cwd):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, *map(str, argv)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    return Result(done.returncode, done.stdout, done.stderr)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
