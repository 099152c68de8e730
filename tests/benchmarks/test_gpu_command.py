"""`python -m benchmarks.gpu`: its clock, its verdicts, and the page that it writes."""

import shutil
import sys

import pytest
import torch

from benchmarks import gpu, publish

SAMPLE = """
import pytest
def test_passes(): pass
def test_passes_too(): pass
def test_fails(): assert 0
def test_skips(): pytest.skip()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs it beside a copy of the page, on a card that only has a name."""
    (tmp_path / "docs").mkdir()
    shutil.copy(publish.ROOT / "docs" / "testing.md", tmp_path / "docs")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(gpu.cuda_stub, "is_active", lambda: False)

    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["gpu", *argv])
        return gpu.main(), (tmp_path / "docs" / "testing.md").read_text()

    return run


def test_a_failure_stops_no_other_part_and_reaches_the_page(command, monkeypatch):
    allowed = []

    def part(ok):
        return lambda seconds, output: allowed.append(seconds) or gpu.Outcome(ok, f"ok is {ok}", 0)

    monkeypatch.setattr(gpu, "PARTS", {"first": (part(False), 0.25), "second": (part(True), 0.75)})
    status, page = command("--minutes", "100")
    assert status == 1 and "| first | ok is False |" in page and "| second | ok is True |" in page
    assert allowed == pytest.approx([1500, 6000], rel=0.01)


def test_the_stubs_figures_stay_out_of_the_docs(command, monkeypatch, capsys):
    monkeypatch.setattr(gpu.cuda_stub, "is_active", lambda: True)
    with pytest.raises(SystemExit):
        command()
    assert "give --output" in capsys.readouterr().err


def test_a_part_is_stopped_when_its_time_is_up():
    assert gpu.run_module(0.1, "timeit", "import time; time.sleep(60)")[:2] == (False, "ran out of time")


@pytest.mark.slow
def test_the_tests_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    assert gpu.run_tests(120)[:2] == (False, "exit status 1: 2 passed, 1 failed, 1 skipped")
