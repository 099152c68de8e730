"""Where the bytes are, the advice, and the figure for one rank."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ckconf
from tests.memory.truth import allocator_peak, case, mean_square, on_blocks

AdamW = torch.optim.AdamW


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("policy", ["none", "sqrt", "selective"])
@pytest.mark.parametrize("where", [{}, {"target": "cuda", "parallel": "fsdp", "world_size": 4}], ids=str)
def test_the_parts_add_up_to_the_peak(policy, where):
    estimate = ckconf.estimate(*case(optimizer=AdamW), policy, **where)
    assert sum(estimate.by_kind.values()) == sum(estimate.by_module.values()) == estimate.peak_bytes
    top = max(estimate.timeline, key=lambda sample: sample.bytes)
    assert (top.bytes, top.phase) == (estimate.peak_bytes, estimate.peak_phase)


def test_each_kind_and_module_has_its_own_bytes():
    model, step = case("chain", width=128, rows=2, optimizer=AdamW)
    estimate = ckconf.estimate(model, step)
    weights = weight_bytes(model)
    assert estimate.peak_phase == ckconf.measure(model, step).peak_phase == "optimizer"
    assert estimate.by_kind["parameters"] == estimate.by_kind["gradients"] == weights
    assert estimate.by_kind["optimizer state"] == 2 * weights + 16 * 4  # and a step count for each
    assert estimate.by_kind["batch"] == 2 * 2 * 128 * 4
    assert estimate.by_module["{0-7}"] >= 4 * weights


def test_recomputed_flops_are_those_that_torch_counts_in_a_real_step():
    def counted():
        with FlopCounterMode(display=False) as counter:
            step.loss(model, step.batch).backward()
        return counter.get_total_flops()

    model, step = case("chain")
    plain = counted()
    ckconf.apply(model, "full")
    estimate = ckconf.estimate(model, step)
    assert (estimate.flops, estimate.recomputed_flops) == (counted(), counted() - plain)
    assert estimate.recomputed_flops == 8 * 2 * 64 * 32 * 32
    assert ckconf.estimate(model, step, "selective").recomputed_flops == 0


def test_advice_on_a_peak_in_the_optimizer():
    (advice,) = ckconf.estimate(*case("chain", width=128, rows=2, optimizer=AdamW), "full").advice
    assert "in the optimizer" in advice and "fused=True" in advice


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_advice_on_a_peak_in_the_logits(autocast):
    model, step = case(layers=2, seq_len=2048, autocast=autocast)
    assert "logits" not in " ".join(ckconf.estimate(model, step, "full").advice)
    model.head = nn.Linear(32, 8192)
    (advice,) = ckconf.estimate(model, step, "full").advice
    assert "chunked loss" in advice


def test_advice_on_a_wrapped_module_that_is_never_called():
    model, step = case(layers=2)
    model.spare = nn.Linear(2, 2)
    (advice,) = ckconf.estimate(model, step, {"rules": {"idle": {"match": {"name": "spare"}}}}).advice
    assert "spare" in advice and "never" in advice


def test_offloading_to_the_host_moves_nothing_on_a_cpu_and_says_so():
    model, step = case(layers=3, seq_len=512)
    full, offload = (ckconf.estimate(model, step, policy) for policy in ("full", "offload"))
    assert (offload.peak_bytes, offload.host_bytes) == (full.peak_bytes, 0)
    assert "moves nothing" in str(offload)


def test_offloading_to_the_host_costs_a_cpus_convolutions_nothing():
    """A convolution asks for its input as if to write to it, which makes a lazy copy a real one."""
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(4)))
    step = ckconf.Step(torch.randn(4, 8, 32, 32), lambda model, x: model(x).square().mean())
    policies = ({"rules": {"all": {"match": {"name": r"\d"}, "offload": to}}} for to in ("none", "cpu"))
    full, offload = (ckconf.measure(model, step, policy).activation_bytes for policy in policies)
    assert offload == full


def test_disk_bytes_are_those_of_a_real_step():
    model, step = case(layers=3, seq_len=512)
    policy = on_blocks(mode="none", offload="disk")
    assert (
        ckconf.estimate(model, step, policy).disk_bytes == ckconf.measure(model, step, policy).disk_bytes > 0
    )


@pytest.mark.parametrize("policy", [None, "full", "disk"])
def test_measure_gives_the_allocators_peak(policy):
    model, step = case(layers=2, seq_len=128, optimizer=AdamW, accumulate=2)
    assert ckconf.measure(model, step, policy).peak_bytes == pytest.approx(
        allocator_peak(model, step, policy), abs=64
    )


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(trial, context):
    model, step = case("chain", layers=2)
    expected = trial(model, step).peak_bytes
    with context():
        assert trial(model, step).peak_bytes == expected


class Remembering(nn.Linear):
    def forward(self, x):
        self.last = None
        self.last = x.repeat(16, 1)
        return super().forward(x)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_a_tensor_that_each_forward_replaces_counts_once(trial):
    model, step = Remembering(64, 64), ckconf.Step((torch.ones(64, 64),), mean_square)
    expected = allocator_peak(nn.Linear(64, 64), step) + 16 * 64 * 64 * 4
    assert trial(model, step).peak_bytes == expected
    model(*step.batch)
    assert trial(model, step).peak_bytes == expected


def test_ddp_adds_buckets_as_large_as_the_gradients():
    model, step = case(layers=2)
    alone = ckconf.estimate(model, step).peak_bytes
    assert ckconf.estimate(model, step, world_size=8, parallel="ddp").peak_bytes == alone + weight_bytes(
        model
    )


def test_fsdp_divides_weights_and_state_among_the_ranks():
    model, step = case("chain", layers=16, width=512, rows=1, optimizer=AdamW)
    estimate = ckconf.estimate(model, step, world_size=4, parallel="fsdp")
    weights = weight_bytes(model)
    assert estimate.resident_bytes == pytest.approx(3 * weights / 4, rel=0.001)
    assert weights < estimate.peak_bytes < weights + 5 * weights / 16  # a few layers are whole at a time


@dataclass
class Boxed:
    x: torch.Tensor


class Layer(nn.Sequential):
    def forward(self, x):
        return Boxed(super().forward(x.x)) if isinstance(x, Boxed) else super().forward(x)


def test_fsdp_finds_tensors_in_dataclasses():
    model = nn.Sequential(*(Layer(nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(4)))
    bare, boxed = (
        ckconf.estimate(model, ckconf.Step(torch.ones(2, 64), loss), "full", world_size=4, parallel="fsdp")
        for loss in (lambda m, x: m(x).sum(), lambda m, x: m(Boxed(x)).x.sum())
    )
    assert boxed.by_kind == bare.by_kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "tpu"}, "target: 'tpu' is not one of cpu, cuda"),
        ({"parallel": "zero"}, "parallel: 'zero' is not one of ddp, fsdp"),
        ({"world_size": 0}, "world_size must be a whole number"),
        ({"world_size": 2}, "parallel=ddp or fsdp"),
    ],
)
def test_a_bad_placement_is_refused(arguments, message):
    with pytest.raises(ckconf.CkconfError, match=message):
        ckconf.estimate(*case("chain"), **arguments)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": lambda model, batch: model(batch[0])}, r"one element, not one of shape \(64, 32\)"),
        ({"loss": lambda model, batch: model(batch[0]).sum().detach()}, "needs no gradient"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"autocast": "bf16"}, "autocast must be"),
        ({"optimizer": "adamw"}, "optimizer must be a callable"),
    ],
)
def test_a_bad_step_is_refused(trial, change, message):
    model, step = case("chain", layers=1)
    with pytest.raises(ckconf.CkconfError, match=message):
        trial(model, replace(step, **change))


def test_a_meta_model_cannot_be_measured():
    with pytest.raises(ckconf.CkconfError, match=r"meta device: ckconf\.estimate"):
        ckconf.measure(nn.Linear(2, 2, device="meta"), ckconf.Step((torch.ones(2),), mean_square))
