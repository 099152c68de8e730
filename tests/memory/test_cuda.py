"""`target="cuda"`: by formulas on any machine, and against the CUDA allocator where there is one."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import ckconf
from benchmarks import card_models
from ckconf.devices.cuda.blas import blas_settings
from tests.memory.cuda_truth import empty_device, train, trains
from tests.memory.truth import BUILT_IN, case, mean_square, on_blocks, warmed_up

on_cuda = partial(ckconf.estimate, target="cuda")
BF16 = torch.bfloat16
GRANULE = 512


class MegatronLayer(nn.Module):
    """The layer of Korthikanti et al. 2022, figure 2."""

    def __init__(self, h, a):
        super().__init__()
        self.a = a
        self.norm1, self.norm2 = nn.LayerNorm(h), nn.LayerNorm(h)
        self.qkv, self.proj = nn.Linear(h, 3 * h), nn.Linear(h, h)
        self.up, self.down = nn.Linear(h, 4 * h), nn.Linear(4 * h, h)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.a, -1)).permute(2, 0, 3, 1, 4)
        weights = self.dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1))
        x = x + self.dropout(self.proj((weights @ v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


@pytest.mark.parametrize(("s", "b", "h", "a"), [(2048, 4, 6144, 64), (2048, 1, 12288, 96), (128, 2, 256, 4)])
def test_a_gpt_layer_holds_what_korthikanti_et_al_derive(s, b, h, a):
    def held(layers, policy):
        with torch.device("meta"):
            model = nn.Sequential(*(MegatronLayer(h, a) for _ in range(layers))).to(BF16)
            step = ckconf.Step((torch.empty(b, s, h, dtype=BF16),), mean_square)
        return on_cuda(model, step, policy).activation_bytes

    assert held(3, None) - held(2, None) == pytest.approx(s * b * h * (34 + 5 * a * s / h), rel=0.002)
    assert held(3, "full") - held(2, "full") == 2 * s * b * h


class Applied(nn.Module):
    def __init__(self, function, shape, dtype):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))

    def forward(self, _):
        return self.function(self.weight).sum()


def saved_by(function, shape, dtype=BF16, autocast=None):
    """What a function of a weight leaves held, less the loss."""
    step = ckconf.Step(None, lambda model, batch: model(batch), autocast=autocast)
    return on_cuda(Applied(function, shape, dtype), step).activation_bytes - GRANULE


def test_dropout_saves_a_byte_an_element():
    assert saved_by(F.dropout, (1024, 1024), torch.float32) == 1024 * 1024


def test_rms_norm_saves_a_number_a_row():
    assert saved_by(lambda x: F.rms_norm(x, (4096,)), (1024, 4096)) == 1024 * 4


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_attention_with_dropout_saves_its_output_and_a_number_a_row(dtype):
    saved = saved_by(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.1), (2, 8, 4096, 64), dtype)
    assert saved == pytest.approx(2 * 8 * 4096 * (64 * dtype.itemsize + 4), abs=2 * GRANULE)


def test_attention_that_no_fused_kernel_takes_saves_its_scores():
    assert saved_by(lambda x: F.scaled_dot_product_attention(x, x, x), (8, 4096, 64)) > 8 * 4096**2 * 4


def test_autocast_follows_cudas_lists():
    """There softmax runs in float32. On a CPU it stays in half precision."""
    assert saved_by(lambda x: x.softmax(-1), (1024, 1024), autocast=BF16) == 1024 * 1024 * 4


def test_the_steps_own_autocast_blocks_for_cuda_count():
    def entered(x):
        with torch.autocast("cuda", BF16):
            return x.softmax(-1)

    def left(x):
        with torch.autocast("cuda", enabled=False):
            return x.softmax(-1)

    assert saved_by(entered, (1024, 1024)) == 1024 * 1024 * 4
    assert saved_by(left, (1024, 1024), autocast=BF16) == 1024 * 1024 * 2


def test_a_loss_may_move_its_batch_to_the_gpu():
    model, step = case("chain", layers=2)
    moving = replace(
        step, loss=lambda m, b: step.loss(m, (b[0].cuda(), b[1].to("cuda:0", non_blocking=True)))
    )
    assert on_cuda(model, moving).peak_bytes == on_cuda(model, step).peak_bytes


def test_the_allocator_rounds_up():
    step = ckconf.Step((torch.ones(1, 3),), mean_square)
    assert on_cuda(nn.Linear(3, 43), step).resident_bytes == (2 + 1 + 1) * GRANULE


@pytest.mark.usefixtures("no_blas_workspace")
def test_adamw_works_on_all_weights_at_once_unless_it_is_fused():
    model, step = case("chain", width=512, rows=1, optimizer=torch.optim.AdamW)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert on_cuda(model, step).peak_bytes == pytest.approx(5 * weights, rel=0.005)
    fused = replace(step, optimizer=partial(torch.optim.AdamW, fused=True))
    assert on_cuda(model, fused).peak_bytes == pytest.approx(4 * weights, rel=0.005)


def test_offloaded_inputs_show_as_host_bytes():
    model, step = case(layers=6, seq_len=4096)
    full, offload = (on_cuda(model, step, policy) for policy in ("full", "offload"))
    one_input = 2 * 4096 * 32 * 4
    assert full.host_bytes == 6 * one_input  # copied in the first two steps
    assert offload.host_bytes == (6 + 2) * one_input  # a copy lasts while its input is on the device
    assert on_cuda(model, step, "none").host_bytes == 0
    assert 4 * one_input <= full.activation_bytes - offload.activation_bytes <= 5 * one_input  # the last stay


def test_what_lies_outside_the_figure_is_said():
    assert "CUDA context" in str(on_cuda(*case("chain", layers=2)))


def gpu_peak(model, step, policy):
    """By `max_memory_allocated`, less cuBLAS's workspaces, which the warm-up has allocated."""
    batch = tree_map_only(torch.Tensor, torch.Tensor.cuda, step.batch)
    run, resident = warmed_up(model.cuda(), replace(step, batch=batch), policy)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return resident + torch.cuda.max_memory_allocated() - before


@pytest.mark.cuda
@pytest.mark.parametrize("policy", [*BUILT_IN, on_blocks(mode="reentrant")], ids=str)
@pytest.mark.parametrize(("autocast", "optimizer"), [(None, torch.optim.AdamW), (BF16, None)])
def test_estimate_and_measure_against_the_cuda_allocator(policy, autocast, optimizer, with_allocator):
    # Otherwise a block can be up to 1 MiB more than was asked for, by what happens to be cached.
    with_allocator("expandable_segments:True")
    model, step = case(width=512, seq_len=2048, autocast=autocast, optimizer=optimizer)
    from_the_cpu = on_cuda(model, step, policy).peak_bytes
    truth = gpu_peak(model, step, policy)
    step = replace(step, batch=step.batch.cuda())
    assert from_the_cpu == pytest.approx(truth, rel=0.02)
    assert ckconf.estimate(model, step, policy).peak_bytes == pytest.approx(truth, rel=0.02)
    empty_device()
    measured = ckconf.measure(model, step, policy)
    assert measured.peak_bytes == pytest.approx(truth, rel=0.01)
    assert measured.peak_bytes < measured.reserved_bytes


@pytest.mark.cuda
@pytest.mark.parametrize("policy", ["full", "selective", "offload", "disk", "sqrt", "nested", "long_context"])
def test_the_estimated_host_memory_is_what_the_first_steps_take(policy):
    model, step = case(layers=12, width=256, seq_len=4096)
    from_the_cpu = on_cuda(model, step, policy).host_bytes
    model, step = model.cuda(), replace(step, batch=step.batch.cuda())
    measured = ckconf.measure(model, step, policy).host_bytes
    assert measured >= 2 * 4096 * 256 * 4
    assert from_the_cpu == pytest.approx(measured, rel=0.02)
    assert ckconf.estimate(model, step, policy).host_bytes == from_the_cpu


@pytest.mark.cuda
@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
@pytest.mark.parametrize("earlier", [70_001_001, 3_000_000_001])
def test_the_peak_counters_read_as_before(allocator, earlier, with_allocator):
    with_allocator(allocator)
    model, step = case(width=512, seq_len=2048, optimizer=None)
    model, step = model.cuda(), replace(step, batch=step.batch.cuda())
    step.loss(model, step.batch).backward()  # the libraries take their workspaces
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.empty(earlier, dtype=torch.uint8, device="cuda")
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    for trial in (ckconf.estimate, ckconf.measure):
        trial(model, step, "full")
        assert torch.cuda.max_memory_allocated() == allocated
        assert torch.cuda.max_memory_reserved() == pytest.approx(reserved, abs=24 * 2**20)  # a segment


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "policy"),
    [("Llama-3.2-1B", "full"), ("GPT-2", "selective"), ("Swin-T", "every_other"), ("ViT-B/16", "offload")],
)
def test_real_sizes_against_the_cuda_allocator(name, policy):
    estimate = on_cuda(*card_models.build(name, "meta"), policy)
    truth = train(partial(card_models.build, name, "cuda"), policy)
    assert estimate.peak_bytes == pytest.approx(truth.allocated, rel=0.02)
    assert estimate.reserved_bytes == pytest.approx(truth.reserved, rel=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_what_fits_trains_and_little_more_does(allocator, stub, with_allocator):
    with_allocator(allocator)
    build = partial(card_models.build, "GPT-2")
    least = on_cuda(*build("meta"), "full", allocator=allocator).least_capacity(2**40)
    for capacity, expected in (least, True), (int(least / 1.05), False):
        assert on_cuda(*build("meta"), "full", capacity=capacity, allocator=allocator).fits is expected
        with stub.capacity(capacity):
            assert trains(partial(build, "cuda"), "full") is expected


@pytest.mark.cuda
def test_a_step_that_fails_in_more_room_than_it_trains_in_is_not_said_to_fit(stub, request):
    if torch.cuda.get_device_capability() != (8, 0):
        pytest.skip("the capacities are those at which an A100 does so")
    if not blas_settings().is_kept:  # it takes cuBLAS's kept workspaces, and torch reads that setting once
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"{__file__}::{request.node.name}",
        ]
        environment = os.environ | {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "1 passed" in done.stdout, done.stdout
        return
    build = partial(card_models.build, "ResNet-50")
    estimate = on_cuda(*build("meta"), "full")
    verdicts = []
    for capacity in range(2780 * 2**20, 2840 * 2**20, 25 * 2**20):
        with stub.capacity(capacity):
            verdicts.append((estimate.fits_in(capacity), trains(partial(build, "cuda"), "full")))
    assert (False, False) in verdicts and (True, False) not in verdicts


class Stage(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.device)).relu()


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("policy", ["none", "full"])
def test_each_device_has_its_own_peak_and_a_limit_holds_for_each(policy):
    empty_device()
    model = nn.Sequential(*(Stage(4096, 4096, device=f"cuda:{int(index > 1)}") for index in range(8)))
    step = ckconf.Step((torch.ones(4096, 4096, device="cuda:0"),), mean_square, torch.optim.AdamW)
    estimate, measured = ckconf.estimate(model, step, policy), ckconf.measure(model, step, policy)
    assert estimate.by_device == pytest.approx(measured.by_device, rel=0.01)
    assert estimate.peak_bytes == estimate.by_device["cuda:1"] > 2 * estimate.by_device["cuda:0"]
    assert measured.reserved_bytes == pytest.approx(estimate.reserved_bytes, rel=0.02)
    for key in "budget", "fits":
        with pytest.raises(ckconf.BudgetError, match=key):
            ckconf.apply(model, {"validate": {key: 2 * estimate.by_device["cuda:0"]}}, step=step)
