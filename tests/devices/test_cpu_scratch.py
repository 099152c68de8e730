"""The scratch memory of oneDNN's kernels, against the allocator's own count on this CPU."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckconf
from ckconf.devices.cpu import probing
from tests.memory.truth import error, mean_square

DTYPES = [torch.float32, torch.bfloat16]


@settings(max_examples=8)
@given(sizes=st.tuples(*[st.integers(16, 200)] * 3), dtype=st.sampled_from([*DTYPES, torch.float16]))
def test_a_small_matmul_is_measured_as_it_is(sizes, dtype):
    rows, ins, outs = sizes
    model = nn.Linear(ins, outs).to(dtype)
    assert error(model, ckconf.Step([torch.randn(rows, ins, dtype=dtype)], mean_square)) < 0.005


LARGE = {
    "linear": lambda: (nn.Linear(32, 1100), (1100, 32)),
    "convolution": lambda: (nn.Conv2d(16, 24, 3, padding=1), (5, 16, 40, 40)),
    "depthwise": lambda: (nn.Conv2d(24, 24, 7, padding=3, groups=24), (5, 24, 40, 40)),
    "lstm": lambda: (nn.LSTM(40, 48), (20, 24, 40)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_a_call_that_is_cut_short_is_scaled_back_up(name, dtype, monkeypatch):
    monkeypatch.setattr(probing, "_WORK_PER_THREAD", 0)
    layer, shape = LARGE[name]()
    step = ckconf.Step([torch.randn(shape, dtype=dtype)], mean_square)
    assert error(layer.to(dtype), step) < 0.05


HUGE = {
    "linear": lambda: (nn.Linear(16384, 128256), (8, 8192, 16384)),
    "convolution": lambda: (nn.Conv2d(2048, 2048, 3), (256, 2048, 128, 128)),
    "grouped": lambda: (nn.Conv2d(16384, 16384, 3, groups=2), (64, 16384, 64, 64)),
    "lstm": lambda: (nn.LSTM(8192, 8192), (100, 256, 8192)),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_layer_is_measured_on_small_tensors(name, monkeypatch):
    sizes, allocations_of = [0], probing.allocations_of
    monkeypatch.setattr(
        probing, "allocations_of", lambda run: sizes.extend(new := allocations_of(run)) or new
    )
    with torch.device("meta"):
        layer, shape = HUGE[name]()
        step = ckconf.Step([torch.empty(shape)], mean_square)
    assert ckconf.estimate(layer, step, target="cpu").peak_bytes > 2**32
    assert max(sizes) < 2**24


def test_measuring_leaves_a_running_profile_alone():
    model, step = nn.Conv2d(5, 7, 3), ckconf.Step([torch.randn(4, 5, 37, 41)], mean_square)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ckconf.estimate(model, step)
        torch.ones(2).tan()
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    assert "aten::tan" in names and "aten::mkldnn_convolution" not in names


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="AVX2 is not older here")
def test_an_older_instruction_set():
    tests = "cut_short or small_matmul or torchs_own or autocast_with or random_models"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "tests/memory/test_accuracy.py", "-k", tests]
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run(command, env=os.environ | limits, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
