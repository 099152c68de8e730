"""The disk store's directory, and its failures."""

import contextlib
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from ckconf.errors import CkconfError, CkconfWarning
from ckconf.runtime.offload import Offloader, directory
from tests.offload.harness import all_equal, chain, files, forward, gradients, ship


def test_the_directory_is_private_and_goes_with_its_last_user(tmp_path, no_cycle_collector):
    parked = ship(Offloader("disk", tmp_path / "new" / "scratch"), torch.ones(1024))
    (private,) = (tmp_path / "new" / "scratch").iterdir()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert torch.equal(parked[0].get(), torch.ones(1024))
    del parked
    assert not private.exists()


def test_a_relative_directory_survives_a_change_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (parked,) = ship(Offloader("disk", Path("scratch")), torch.ones(1024))
    monkeypatch.chdir(tmp_path.parent)
    assert torch.equal(parked.get(), torch.ones(1024))


def test_an_unusable_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CkconfError, match=r"could not make a directory in .*file/scratch: Not a directory"):
        ship(Offloader("disk", tmp_path / "file" / "scratch"), torch.ones(1024))


@pytest.mark.parametrize("removed", ["scratch/ckconf-*", "scratch"])
def test_a_directory_that_is_removed_between_steps_is_made_again(tmp_path, removed):
    model, x, offloader = chain(), torch.randn(64, 32), Offloader("disk", tmp_path / "scratch")
    expected = gradients(model, forward(model, x, offloader))
    shutil.rmtree(*tmp_path.glob(removed))
    assert all_equal(gradients(model, forward(model, x, offloader)), expected)
    (private,) = tmp_path.glob("scratch/*")
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_nothing_is_written_to_a_directory_that_another_user_has_taken(disk, tmp_path):
    ship(disk, torch.ones(1024))
    disk._disk.directory._owner += 1
    with pytest.raises(CkconfError, match="belongs to another user"):
        ship(disk, torch.ones(1024))
    assert files(tmp_path) == []


@contextlib.contextmanager
def files_limited_to(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_an_error_and_the_next_step_is_right(disk, tmp_path, no_cycle_collector):
    model, x = chain(), torch.randn(64, 32)
    with pytest.raises(CkconfError) as caught, files_limited_to(5000):
        forward(model, x, disk)
    assert f"could not write 8,192 bytes in {tmp_path}: File too large" in str(caught.value)
    assert all_equal(gradients(model, forward(model, x, disk)), gradients(model, forward(model, x)))
    del caught
    assert files(tmp_path) == []


@pytest.mark.parametrize(
    ("damage", "cause"), [(Path.unlink, "No such file"), (lambda path: os.truncate(path, 10), "shorter")]
)
def test_a_damaged_file_is_an_error_every_time(disk, tmp_path, damage, cause):
    (parked,) = ship(disk, torch.ones(1024))
    damage(*files(tmp_path))
    for _ in range(2):
        with pytest.raises(CkconfError, match=f"could not read back 4,096 bytes .*{cause}"):
            parked.get()


@pytest.fixture
def ram(tmp_path, monkeypatch):
    """The system's temporary directory, listed as a tmpfs."""
    (tmp_path / "ram").mkdir()
    (tmp_path / "large").mkdir()
    (tmp_path / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\ntmpfs {tmp_path / 'ram'} tmpfs rw 0 0\n")
    monkeypatch.setattr(directory, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(directory, "_LARGE_TEMPORARY_FILES", tmp_path / "large")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "ram"))
    return tmp_path / "ram"


def test_the_default_avoids_a_temporary_directory_in_ram(ram, tmp_path, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    parked = ship(Offloader("disk"), torch.ones(1024))
    assert len(files(tmp_path / "large")) == len(parked)


def test_a_directory_in_ram_that_the_user_chose_is_used_with_a_warning(ram, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(ram))
    with pytest.warns(CkconfWarning, match="held in RAM"):
        parked = ship(Offloader("disk"), torch.ones(1024))
    assert len(files(ram)) == len(parked)


TRAINER = """
import os, sys, torch
from ckconf.runtime.offload import Offloader
from tests.offload.harness import *

model, x, offloader = chain(), torch.randn(64, 32), Offloader("disk", sys.argv[1])
expected = gradients(model, forward(model, x))
loss = forward(model, x, offloader)
if os.fork() == 0:
    del loss
    sys.exit(not all_equal(gradients(model, forward(model, x, offloader)), expected))
assert os.wait()[1] == 0
assert all_equal(gradients(model, loss, retain_graph=True), expected)
print("ready", flush=True)
exec(input())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("1 / 0", 1), *((s, -s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL))],
)
def test_the_directory_survives_a_fork_and_no_end_of_the_process(tmp_path, ending, status):
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, tmp_path],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        assert len(files(tmp_path)) == 16
        if isinstance(ending, str):
            print(ending, file=trainer.stdin, flush=True)
        else:
            os.killpg(trainer.pid, ending)
        assert trainer.wait(60) == status
    deadline = time.monotonic() + 30
    while ending in (signal.SIGTERM, signal.SIGKILL) and any(tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert list(tmp_path.iterdir()) == []
