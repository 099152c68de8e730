"""ckconf installed away from its checkout."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.cli.conftest import REPOSITORY, TINY, write

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_ckconf_trains_with_the_users_own_policy(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    clone = tmp_path / "clone"
    for folder in ("ckconf", "conf"):
        shutil.copytree(REPOSITORY / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in REPOSITORY.iterdir():
        if file.is_file() and not file.name.startswith("."):
            shutil.copy(file, clone)

    venv.create(tmp_path / "env")
    interpreter = tmp_path / "env" / "bin" / "python"
    pip = (sys.executable, "-m", "pip")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        run("git", "init", cwd=clone)
        run("git", "add", ".", cwd=clone)
        run(
            "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m.", cwd=clone
        )
        requirement = f"git+{clone.as_uri()}"
    run(*pip, "--python", interpreter, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(clone)
    # torch and the other dependencies are borrowed. The environment's own folder still comes first.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    write(packages / "borrowed.pth", "\n".join(site.getsitepackages()))

    project = tmp_path / "project"
    write(project / "conf/ckpt/policy.yaml", "defaults: [policy]\nrules:\n  blocks:\n    select: {last: 1}\n")
    assert Path(run(interpreter, "-c", "import ckconf; print(ckconf.__file__)", cwd=project)).is_relative_to(
        packages
    )
    assert (packages / "ckconf/report/page.css").is_file()
    assert "selective" in run(interpreter.with_name("ckconf"), "list", cwd=project)

    run(interpreter, "-m", "ckconf.train", "+ckpt=policy", *TINY, "train.steps=3", cwd=project)
    (summary,) = (json.loads(path.read_text()) for path in project.glob("outputs/*/*/summary.json"))
    assert summary["rules"][0]["modules"] == ["blocks.3"] and len(summary["losses"]) == 3
