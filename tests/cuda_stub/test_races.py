"""No policy races, until one of ckconf's waits is taken out. benchmarks/races.py has every pair."""

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.races import POLICIES, SETTINGS, races, train
from ckconf._torch import flat_sharding
from ckconf.devices.link import Link
from ckconf.runtime.offload import disk, host
from ckconf.runtime.saved import values

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

SIDE = "gate_on_a_side_stream"
# Each policy in one setting, by turns, and in every setting those that move or share the most.
PAIRS = {(list(SETTINGS)[place % len(SETTINGS)], policy) for place, policy in enumerate(POLICIES)}
PAIRS |= {(setting, policy) for setting in SETTINGS for policy in ("full-cpu", "selective-dropped")}
PAIRS |= {(SIDE, "selective-disk"), ("fsdp1", "ckpt=sqrt")}
PAIRS |= {(setting, "selective-trained") for setting in (SIDE, "ddp", "two_devices")}
# FSDP moves the weights itself, so `offload_weights` and `offload_optimizer` are refused.
PAIRS = {(each, name) for each, name in PAIRS if not ("fsdp" in each and "offload_" in str(POLICIES[name]))}


def case(setting, policy):
    return pytest.param(setting, policy, marks=[pytest.mark.cuda(devices=1 + (setting == "two_devices"))])


@pytest.mark.parametrize(("setting", "policy"), [case(*pair) for pair in sorted(PAIRS)])
def test_no_race(stub, setting, policy):
    assert races(setting, policy) == {}


class Overlapping(nn.Module):
    """Runs a branch on a side stream, and joins that after the last op that saves a tensor."""

    def __init__(self):
        super().__init__()
        self.side = torch.cuda.Stream()
        self.beside, self.mlp = (nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in "ab")
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            beside = self.beside(x)
            self.mean.lerp_(x.detach().mean(0), 0.1)
        x.record_stream(self.side)
        output = self.mlp(x)
        main.wait_stream(self.side)
        beside.record_stream(main)
        return x + output + beside


@pytest.mark.parametrize("mode", ["full", "reentrant", "selective"])
def test_no_race_with_a_branch_that_is_joined_last(stub, mode):
    from tests.cuda_stub.timeline import Timeline

    with Timeline("h100") as timeline:
        model = nn.Sequential(nn.Linear(16, 16), Overlapping(), Overlapping()).cuda()
        ckconf.apply(model, {"rules": {"blocks": {"match": {"name": "[12]"}, "mode": mode}}})
        for _ in range(5):
            model(torch.randn(32, 16, device="cuda")).square().mean().backward()
    assert not timeline.races


def without_waits_of(monkeypatch, owner, name):
    """That function's waits for an event or a stream do nothing."""
    function = getattr(owner, name)

    def careless(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda.Stream, "wait_event", lambda *_: None)
            return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, careless)


FAULTS = {
    "a copy waits for no kernel": ("alone", "full-cpu", host.PinnedCopy, "_start"),
    "no kernel waits for a copy": ("alone", "full-cpu", host.PinnedCopy, "release"),
    "no kernel waits for a weight": ("alone", "ckpt=offload_weights", host.PinnedCopy, "release"),
    "no kernel waits for a gradient": ("alone", "ckpt=offload_optimizer", host.PinnedCopy, "release"),
    "no replay waits for FSDP1's gather": ("fsdp1", "ckpt=sqrt", flat_sharding, "gather_out_of_turn"),
    "no stream waits for a recomputed tensor": (SIDE, "selective", values.Value, "get"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wait_that_is_removed_shows(stub, monkeypatch, fault):
    setting, policy, owner, name = FAULTS[fault]
    without_waits_of(monkeypatch, owner, name)
    assert races(setting, policy)


def test_so_does_a_copy_that_waits_for_the_wrong_stream(stub, monkeypatch):
    monkeypatch.setattr(Link, "compute_stream", lambda link: torch.cuda.default_stream())
    assert races(SIDE, "ckpt=[selective,offload]")


def test_and_an_update_on_the_host_that_waits_for_no_gradient(stub, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: None)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)  # which waits for the norm
    assert races("alone", "selective-trained")


def test_and_a_file_that_is_written_before_its_copy_has_arrived(stub, monkeypatch):
    write_out = disk._write_out
    monkeypatch.setattr(
        disk, "_write_out", lambda folder, path, pieces, *_: write_out(folder, path, pieces, None, None)
    )
    assert any("writing a file" in race for race in races("alone", "full-disk"))


def test_and_a_copy_that_the_disks_thread_starts_and_no_kernel_waits_for(stub, monkeypatch):
    start_in = host.PinnedCopy.start_in

    def unannounced(copy):
        start_in(copy)
        copy.done = torch.cuda.Event()

    monkeypatch.setattr(host.PinnedCopy, "start_in", unannounced)
    assert any("a copy in" in race for race in races("alone", "full-disk"))


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["full", "full-cpu", "full-disk", "selective", "ckpt=[selective,offload]"])
@pytest.mark.parametrize("late", ["main", "side"])
def test_a_gate_on_a_side_stream_learns_the_same_whichever_stream_lags(policy, late):
    def stall(*_):
        torch.cuda._sleep(5_000_000)

    def lag(model):
        for block in () if hasattr(model, "lags") else model.layers:
            linear = block.gate if late == "side" else block.mlp[0]
            linear.register_forward_pre_hook(stall)
            linear.weight.register_hook(stall)
        model.lags = True

    torch.testing.assert_close(train(SIDE, policy, lag), train(SIDE, "ckpt=none"))
