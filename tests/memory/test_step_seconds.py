"""The predicted time of a step: against published runs, arithmetic, and the copies that the stub sees."""

from functools import partial

import pytest
import torch
from torch import nn

import ckconf
from ckconf.devices.cuda.queue import Copy, HostPass, Launch, Wait, duration_of
from ckconf.devices.cuda.speed import Speed, Work
from ckconf.memory import estimation, run_step
from ckconf.report.documents import estimate_document

BF16 = torch.bfloat16


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + self.mlp(x)


def job(rows=16384, width=1024, device="meta", dtype=BF16, **options):
    with torch.device(device):
        model = nn.Sequential(*(Block(width) for _ in range(6))).to(dtype)
        batch = torch.empty(rows, width, dtype=dtype)
    return model, ckconf.Step(batch, lambda model, x: model(x).sum(), **options)


def seconds(*args, policy=None, **options):
    return ckconf.estimate(*job(*args, **options), policy, target="a100-80gb").step_seconds


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mistral-7B, 4x4096, bf16, reentrant", "resnet50, 512, autocast"])
def test_runs_that_it_was_not_fitted_to(name):
    pytest.importorskip("timm")
    step_times = pytest.importorskip("benchmarks.step_times")
    (run,) = (each for each in step_times.HELD_OUT if each.name == name)
    assert step_times.predicted(run) == pytest.approx(run.seconds, rel=0.1)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_there_is_none_without_a_card(target):
    if target == "cuda" and torch.cuda.is_available():
        pytest.skip("it is this machine's card")
    estimate = ckconf.estimate(*job(), target=target)
    assert estimate.step_seconds is estimate.copy_wait_seconds is None
    assert "predicted time" not in str(estimate)


def test_it_follows_the_work_of_the_whole_step():
    plain = seconds()
    assert seconds(accumulate=3) == pytest.approx(3 * plain, rel=0.03)
    assert 1.15 * plain < seconds(policy="full") < 1.35 * plain
    assert seconds(16, 8) == pytest.approx(seconds(64, 8))  # both wait for the host
    # The fused update reads four tensors and writes three, and that on lists goes over them many more times.
    fused, on_lists = (
        seconds(width=4096, optimizer=partial(torch.optim.AdamW, fused=f)) for f in (True, None)
    )
    assert seconds(width=4096) < fused < on_lists


def test_tiles_that_are_not_traced_count():
    tiled = {"rules": {"mlps": {"match": {"name": r"\d\.mlp"}, "mode": "tiled", "rows": 2048}}}
    assert 1.1 < seconds(65536, 4096, policy=tiled) / seconds(65536, 4096) < 1.5


def test_tf32_counts():
    exact = seconds(dtype=torch.float32)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert seconds(dtype=torch.float32) < exact / 3
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_only_a_copy_that_is_waited_for_costs_time():
    rates = {"flops": {}, "memory_bytes": {"streaming": 1}, "link_bytes": {"cpu": 1}, "cache_bytes": 0}
    speed = Speed(**rates, cached=0, kernel_seconds=0, launch_seconds=0)
    kernel, out = Launch((Work("streaming", 10),)), Copy(15, "cpu", False)
    back = Copy(15, "cpu", True, follows=out)
    assert duration_of([out, kernel, kernel, Wait(out)], speed) == (20, 0)
    assert duration_of([kernel, out, kernel, Wait(out), kernel], speed) == (35, 5)
    assert duration_of([out, back, kernel, Wait(back)], speed) == (30, 20)
    assert duration_of([kernel, out, HostPass(0), kernel], speed) == (35, 15)


def test_waiting_is_shown():
    policy = {"rules": {"blocks": {"match": {"role": "block"}, "mode": "none", "offload": "cpu"}}}
    plain, away = (ckconf.estimate(*job(), each, target="h100") for each in (None, policy))
    assert plain.copy_wait_seconds == 0
    assert away.step_seconds - away.copy_wait_seconds == pytest.approx(plain.step_seconds, rel=0.02)
    assert away.step_seconds > away.host_bytes / 63e9 > plain.step_seconds
    assert "is waiting for copies" in str(away)
    document = estimate_document(away)
    assert (document["step_seconds"], document["copy_wait_seconds"]) == (
        away.step_seconds,
        away.copy_wait_seconds,
    )


@pytest.mark.cuda
@pytest.mark.parametrize("policy", ["offload", "offload_weights", "offload_optimizer"])
def test_it_times_the_bytes_that_a_real_step_copies(policy, stub, monkeypatch):
    seen = []
    monkeypatch.setattr(estimation, "duration_of", lambda tasks, speed: seen.extend(tasks))
    model, step = job(4096, 512, "cuda")
    if policy == "offload_weights":
        model.requires_grad_(False), step.batch.requires_grad_()
    ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    for _ in range(2):
        run_step(model, step)
    with stub.counting() as counts:
        run_step(model, step)
    copies = [each for each in seen if isinstance(each, Copy)]
    moved = [sum(each.nbytes for each in copies if each.is_inbound == way) for way in (True, False)]
    assert sum(moved) > 2**22
    assert moved == pytest.approx([counts.to_device, counts.to_host], abs=2**17)
