"""On a torch that lacks a private name, only what needs the name stops, and it says why."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ckconf
from ckconf._torch import missing
from ckconf._torch.releases import NEWEST

ESTIMATES = {"estimate for cpu", "estimate for h100"}
# A name of each kind, with the features that it takes along.
SAMPLE = {
    "torch._C._is_tracing": set(),
    "torch._disable_dynamo": set(),
    "torch.ops.aten._fft_c2c": set(),
    "torch._subclasses.fake_tensor.FakeTensor": ESTIMATES,
    "torch._C._SetExcludeDispatchKeyGuard": {"selective"},
    "torch.autograd._prepare_profiler": {"measure"},
}


def stopped_without(*paths):
    """For each name, the features that stopped. Each must have done so with ckconf's error, and named it."""
    if sys.platform != "linux":
        pytest.skip("forks a process that has imported torch")
    command = [sys.executable, "-m", "tests.without_names", *paths]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    stopped = {
        path: {feature: outcome for feature, outcome in outcomes.items() if outcome != "works"}
        for path, outcomes in json.loads(done.stdout).items()
    }
    unexplained = [
        (path, feature, error)
        for path, errors in stopped.items()
        for feature, error in errors.items()
        if feature == "import"
        or not error.startswith(("CkconfError", "RecomputeError"))
        or f"torch {torch.__version__} lacks" not in error
        or path.rpartition(".")[0] not in error
    ]
    assert unexplained == []
    return {path: set(errors) for path, errors in stopped.items()}


@pytest.mark.slow
def test_a_missing_name_stops_only_its_own_feature():
    assert stopped_without(*SAMPLE) == SAMPLE


@pytest.mark.slow
def test_no_missing_name_breaks_the_import_or_gives_another_error():
    assert stopped_without().keys() > SAMPLE.keys()


def test_the_newest_release_that_the_error_names_is_the_one_that_ci_tests():
    pins = (Path(__file__).parents[1] / "requirements.txt").read_text()
    assert "\ntorch=={}.{}.".format(*NEWEST) in pins


def test_the_error_has_the_version_the_name_and_the_feature():
    with pytest.raises(ckconf.CkconfError) as caught:
        missing.private("torch._gone._name", "flying")()
    assert str(caught.value).startswith(
        f"torch {torch.__version__} lacks a private name that ckconf needs for flying: torch._gone._name."
    )


def test_where_the_names_exist_nothing_stands_between():
    def function():
        return torch._C._current_graph_task_id()

    assert missing.needed_for("flying")(function) is function
    assert missing.private("torch._C._current_graph_task_id", "flying") is torch._C._current_graph_task_id


def test_a_name_that_is_looked_up_late_is_explained_too(monkeypatch):
    from ckconf._torch.sharding import fake_world

    with pytest.raises(AttributeError, match="of_the_users"), fake_world(2, torch.device("cpu")):
        nn.Module().of_the_users()
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_World")
    with (
        pytest.raises(ckconf.CkconfError, match=r"estimates for several ranks: .*_World"),
        fake_world(2, torch.device("cpu")),
    ):
        pass
