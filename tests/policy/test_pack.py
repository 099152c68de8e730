import json
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from ckconf import load_policy

SHARING = Path(__file__).parents[2] / "docs/sharing.md"


@pytest.mark.slow
def test_a_pack_is_installed_listed_extended_and_trained_with(write, tmp_path):
    def run(*argv, python="env/bin/python"):
        done = subprocess.run([python, "-m", *argv], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def pip(*argv):
        run("pip", "--python", "env/bin/python", *argv, python=sys.executable)

    def train(policy, run_dir):
        run(
            "ckconf.train",
            f"+ckpt={policy}",
            "train.steps=3",
            "data.batch_size=2",
            f"hydra.run.dir={run_dir}",
        )
        return json.loads(Path(run_dir, "summary.json").read_text())

    write("pack/pyproject.toml", re.search(r"```toml\n(.*?)```", SHARING.read_text("utf-8"), re.DOTALL)[1])
    write("pack/acme_policies/__init__.py", "raise SystemExit('the pack was imported')")
    write("pack/acme_policies/fast.yaml", "{defaults: selective, description: From Acme.}")
    venv.create("env", symlinks=True)
    pip("install", "--quiet", "./pack")
    # Borrow ckconf and torch, rather than install gigabytes again.
    packages = sysconfig.get_path("purelib", "venv", vars={"base": tmp_path / "env"})
    write(
        f"{packages}/borrowed.pth",
        "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages()),
    )

    assert re.search(r"pack acme \(acme-policies 1\.0\)\n +fast +From Acme\.", run("ckconf", "list"))

    write("conf/ckpt/fast.yaml", "{defaults: fast, rules: {blocks: {select: {first: 3}}}}")
    assert "shadows acme:fast.yaml" in run("ckconf", "list")
    explained = run("ckconf", "explain", "+ckpt=fast")
    assert re.search(r"mode.*builtin:selective\.yaml", explained)
    assert re.search(r"select.*conf/ckpt/fast\.yaml", explained)

    first = train("fast", "first")
    assert first["estimated_peak_bytes"] < first["baseline_peak_bytes"]
    (blocks,) = load_policy("first/policy.yaml").rules
    assert (blocks.mode, blocks.select.first) == ("selective", 3)

    pip("uninstall", "--yes", "acme-policies")
    Path("conf/ckpt/fast.yaml").unlink()
    again = train("first/policy.yaml", "again")
    for key in ("losses", "estimated_peak_bytes"):
        assert again[key] == first[key]
