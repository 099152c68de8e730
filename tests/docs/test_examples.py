"""Runs each page's examples in order, in an empty folder.

- A block whose first line is `# file: PATH` is written there.
- A yaml block must load as a policy, unless its file is a `config.yaml`.
- A page's python blocks share one namespace.
- A bash line runs if it starts with `ckconf`, `python -m ckconf`, `python FILE.py` or `torchrun`. It must
  succeed, unless its comment says `exits with N`. Training that gives no `train.steps` takes three.
"""

import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from ckconf import load_policy
from tests.docs.pages import PAGES, blocks

_RUNNABLE = re.compile(r"ckconf |python -m ckconf|python \S+\.py|torchrun ")
_TRAINS = re.compile(r"(ckconf train|-m ckconf\.train)(?!.*train\.steps=)")
_NEEDS_TORCHVISION = re.compile(r"(?:import |from |model=)(timm|torchvision)\b")


def commands(block):
    lines = block.code.replace("\\\n", " ").splitlines() if block.language == "bash" else []
    return list(filter(_RUNNABLE.match, lines))


def case(page):
    has_code = any(block.language == "python" or commands(block) for block in blocks(page))
    return pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if has_code else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page)])
def test_the_examples_run(page, ckconf, monkeypatch):
    for library in _NEEDS_TORCHVISION.findall("".join(block.code for block in blocks(page))):
        pytest.importorskip(library)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pickle look for it

    for block in blocks(page):
        if block.file:
            block.file.parent.mkdir(parents=True, exist_ok=True)
            block.file.write_text(block.code, encoding="utf-8")
        if block.language == "yaml" and not (block.file and block.file.name == "config.yaml"):
            file = block.file or Path(f"line-{block.line}.yaml")
            file.write_text(block.code, encoding="utf-8")
            load_policy(file)
        elif block.language == "python" and not block.file:
            exec(compile("\n" * block.line + block.code, page, "exec"), vars(module))
        for line in commands(block):
            run(line, ckconf)


def run(line, ckconf):
    status = int(found[1]) if (found := re.search(r"#.*exits with (\d)", line)) else 0
    line = _TRAINS.sub(r"\1 train.steps=3", line)
    words = shlex.split(re.sub(r"^python -m ckconf\.?", "ckconf ", line), comments=True)
    if words[:2] == ["ckconf", "run"]:  # it takes over `__main__`
        line = f"python -m {line.removeprefix('python -m ')}"
    if words[0] != "ckconf" or {"|", "&&", "run"} & set(words):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, f"{line}\n{done.stderr}"
    elif words[-2] == ">":
        Path(words[-1]).write_text(ckconf(*words[1:-2], status=status).out, encoding="utf-8")
    else:  # in this process, which has imported torch already
        ckconf(*words[1:], status=status)
