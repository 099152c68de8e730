"""What differs on Windows, on macOS, and beside other packages."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ckconf
from ckconf.devices.cuda.allocator_settings import allocator_settings
from ckconf.devices.local import usable_bytes

SOURCES = sorted(Path(ckconf.__file__).parent.rglob("*.py"))
# From the "Availability" lines of Python's manual: what Windows or macOS lacks.
MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
NAMES = {
    "os": """chown fchmod fdatasync fork getegid geteuid getgid getloadavg getpgid getuid killpg mkfifo nice
        posix_fadvise posix_fallocate pread preadv pwrite pwritev register_at_fork sched_getaffinity setsid
        statvfs sysconf uname wait O_DIRECT O_NOFOLLOW O_NONBLOCK O_TMPFILE""",
    "signal": "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm pthread_sigmask",
    "mmap": "MADV_DONTNEED MAP_ANONYMOUS MAP_POPULATE MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
}


def unguarded(source):
    """What it uses that a platform lacks, without asking `hasattr` or importing it where it is needed."""
    tree = ast.parse(source)
    imported = {alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names}
    return sorted(imported & MODULES) + [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in NAMES.get(owner := getattr(node.value, "id", ""), "").split()
        and f'hasattr({owner}, "{node.attr}")' not in source
    ]


def test_nothing_needs_a_name_that_only_posix_has():
    assert unguarded("import os, fcntl\nos.getuid()") == ["fcntl", "os.getuid"]
    assert {path: found for path in SOURCES if (found := unguarded(path.read_text("utf-8")))} == {}


def test_the_hosts_memory_is_known_without_sysconf(monkeypatch):
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert usable_bytes(torch.device("cpu")) > 2**30


def test_advice_on_windows_names_no_setting_that_it_ignores(monkeypatch):
    with torch.device("meta"):
        model, step = nn.Linear(8, 8), ckconf.Step(torch.empty(8, 8), lambda model, x: model(x).sum())
    estimate = ckconf.estimate(model, step, target="h100")
    reservation = type(estimate.reservation)
    monkeypatch.setattr(reservation, "is_full", lambda *_: False)
    assert "expandable_segments" in estimate.shortfall(estimate.peak_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        advice = estimate.shortfall(estimate.peak_bytes)
    assert "fragmentation" in advice and "expandable_segments" not in advice


def test_and_an_estimate_there_ignores_it_too(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert allocator_settings(None).expandable
    monkeypatch.setattr(sys, "platform", "win32")
    assert not allocator_settings(None).expandable


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["estimate"], ["run", "ckpt=full", "--", "train.py"]])
def test_another_release_of_hydras_parser_gives_a_message(tmp_path, arguments):
    (tmp_path / "antlr4.py").write_text("raise Exception('Could not deserialize ATN with version 3')")
    path = os.pathsep.join([str(tmp_path), str(Path(ckconf.__file__).parents[1])])
    command = [sys.executable, "-m", "ckconf", *arguments]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "antlr4-python3-runtime==4.9" in ended.stderr and "Traceback" not in ended.stderr
