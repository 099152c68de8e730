"""Cards in the verbs, on any machine. tests/memory/test_cuda.py holds the figures to the CUDA allocator."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ckconf
from ckconf.cards import CARDS, CONTEXT_BYTES
from ckconf.devices.cuda.allocator_settings import allocator_settings
from ckconf.memory import largest_batch, longest_sequence, validate
from ckconf.policy import format_size
from tests.memory.truth import mean_square

MIB, GIB = 2**20, 2**30
EXPANDABLE = "expandable_segments:True"


def mlp(rows=4096, blocks=6, width=2048):
    with torch.device("meta"):
        layers = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )
        return nn.Sequential(*layers), ckconf.Step((torch.empty(rows, width),), mean_square)


def fragmenting():
    """Every other tensor is freed, so each 20 MiB is left half empty when a large request comes."""

    def loss(model, batch):
        kept = [torch.empty(5 * MIB, dtype=torch.uint8, device=batch.device) for _ in range(400)][::2]
        kept.append(torch.empty(1000 * MIB, dtype=torch.uint8, device=batch.device))
        return model(batch).sum()

    return nn.Linear(8, 8, device="meta"), ckconf.Step(torch.empty(1, 8, device="meta"), loss)


def growing():
    """Each tensor is larger than the one before, whose segment is pinned by a small one that stays."""

    def loss(model, batch):
        kept = []
        for size in range(500, 900, 100):
            torch.empty(size * MIB, dtype=torch.uint8, device=batch.device)
            kept.append(torch.empty((size // 2 + 10) * MIB, dtype=torch.uint8, device=batch.device))
        return model(batch).sum()

    return nn.Linear(8, 8, device="meta"), ckconf.Step(torch.empty(1, 8, device="meta"), loss)


@pytest.mark.parametrize("name", ["h100", "H100", " NVIDIA H100 "])
def test_a_card_is_named_in_any_case_and_gives_the_capacity(name):
    estimate = ckconf.estimate(*mlp(), target=name)
    assert (estimate.target, estimate.device, estimate.fits) == ("h100", "cuda", True)
    assert estimate.capacity_bytes == CARDS["h100"].memory - CONTEXT_BYTES
    assert estimate.by_device == {"cuda:0": estimate.peak_bytes}
    assert estimate.peak_bytes < estimate.reserved_bytes


@pytest.mark.parametrize(("card", "nccl"), [("a100-80gb", 688 * MIB), ("h100", int(1.6 * 1024 * MIB))])
def test_several_ranks_leave_room_for_nccl_wherever_a_card_is_named(card, nccl):
    ranks = {"world_size": 8, "parallel": "ddp"}
    estimate = ckconf.estimate(*mlp(8, 2, 32), target=card, **ranks)
    assert estimate.capacity_bytes == CARDS[card].memory - CONTEXT_BYTES - nccl
    # This leaves one rank room for the step, and eight none.
    reserve = CARDS[card].capacity - nccl - MIB
    policy = {"validate": {"fits": card, "reserve": f"{reserve}B"}}
    validate(*mlp(8, 2, 32), policy)
    for refused in (
        partial(validate, *mlp(8, 2, 32), policy),
        partial(largest_batch, *mlp(8, 2, 32), budget=card, reserve=reserve),
        partial(ckconf.plan, *mlp(8, 2, 32), budget=card, reserve=reserve),
    ):
        with pytest.raises(ckconf.BudgetError, match=f"{card}'s capacity of {format_size(reserve + MIB)}"):
            refused(**ranks)


def test_a_cpu_reserves_nothing_and_has_a_verdict_only_with_a_capacity():
    estimate = ckconf.estimate(*mlp())
    assert (estimate.reserved_bytes, estimate.fits) == (None, None)
    assert ckconf.estimate(*mlp(), capacity=estimate.peak_bytes).fits
    assert not ckconf.estimate(*mlp(), capacity=estimate.peak_bytes - 1).fits


@pytest.mark.parametrize(
    ("name", "offered"),
    [("a100", "a100-40gb or a100-80gb"), ("4090", "rtx4090"), ("tpu", "are t4, l4")],
)
def test_an_unknown_card_gets_the_nearest_names(name, offered):
    with pytest.raises(ckconf.CkconfError, match=offered):
        ckconf.estimate(*mlp(), target=name)


def test_the_card_picks_the_attention_kernel():
    """Turing has no fused kernel for bfloat16, so there the scores are saved."""

    def loss(model, x):
        return F.scaled_dot_product_attention(*[model(x)] * 3).sum()

    with torch.device("meta"):
        model, x = nn.Linear(64, 64).bfloat16(), torch.empty(1, 8, 4096, 64, dtype=torch.bfloat16)
    old, new = (ckconf.estimate(model, ckconf.Step(x, loss), target=card) for card in ("t4", "l4"))
    assert new.activation_bytes < 8 * 4096**2 / 10 < 8 * 4096**2 * 4 < old.activation_bytes


def test_fragmentation_that_expandable_segments_cure_is_said_to_be():
    peak = ckconf.estimate(*growing(), target="h100").peak_bytes
    on_card = partial(ckconf.estimate, *growing(), target="h100", capacity=peak + 200 * MIB)
    assert not on_card().fits
    assert "fragmentation" in str(on_card()) and f"{EXPANDABLE} it fits" in str(on_card())
    assert on_card(allocator=EXPANDABLE).fits


def test_fragmentation_that_they_do_not_cure_is_said_to_be():
    on_card = partial(ckconf.estimate, *fragmenting(), target="h100", capacity=2500 * MIB)
    assert on_card().peak_bytes == pytest.approx(2000 * MIB, rel=0.001)
    assert on_card().reserved_bytes > 3000 * MIB
    assert "would not cure it" in str(on_card())
    assert "already set" in str(on_card(allocator=EXPANDABLE))


def test_the_processs_own_allocator_settings_are_the_default(monkeypatch):
    reserved = ckconf.estimate(*growing(), target="h100", allocator=EXPANDABLE).reserved_bytes
    assert ckconf.estimate(*growing(), target="h100").reserved_bytes > reserved
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", EXPANDABLE)
    assert ckconf.estimate(*growing(), target="h100").reserved_bytes == reserved


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("expandable_segments", "not key:value"),
        ("expandable_segment:True", "expandable_segments"),
        ("expandable_segments:true", "True or False"),
        ("max_split_size_mb:4", "from 20 up"),
        ("roundup_power2_divisions:3", "power of two"),
    ],
)
def test_bad_allocator_settings_are_refused(text, cause):
    with pytest.raises(ckconf.CkconfError, match=f"allocator: .*{cause}"):
        ckconf.estimate(*mlp(), target="h100", allocator=text)


@given(st.text("expandable_segments:True,[]>0248 roundup_power2_divisions", max_size=40))
def test_any_settings_are_read_or_refused(text):
    try:
        settings = allocator_settings(f"roundup_power2_divisions:{text}")
    except ckconf.CkconfError as error:
        assert str(error).startswith("allocator: ")
    else:
        assert 3 * MIB + 1 <= settings.rounded(3 * MIB + 1) <= 4 * MIB


def test_validate_fits_is_checked_for_its_card_whatever_the_target():
    model, step = mlp(rows=65536)
    validate(model, step, {"validate": {"fits": "h100"}})
    with pytest.raises(ckconf.BudgetError, match=r"validate\.fits: the step does not fit the t4's capacity"):
        validate(model, step, {"validate": {"fits": "t4"}})
    with pytest.raises(ckconf.BudgetError, match="less the reserve of 60"):
        validate(model, step, {"validate": {"fits": "h100", "reserve": "60GiB"}})


def test_a_budget_that_a_card_of_its_size_would_not_hold_warns():
    with pytest.warns(ckconf.CkconfWarning, match="would run out of memory on a card of 2.44 GiB"):
        validate(*fragmenting(), {"validate": {"budget": "2500MiB"}}, target="cuda")


def test_a_plan_for_a_card_fits_it_and_says_so():
    model, step = mlp(rows=32768, blocks=8)
    assert not ckconf.estimate(model, step, target="t4").fits
    policy = ckconf.plan(model, step, budget="t4")
    assert policy.validate.fits == "t4"
    assert ckconf.estimate(model, step, policy, target="t4").fits
    with pytest.raises(ckconf.CkconfError, match="budget is the card t4, but target is 'h100'"):
        ckconf.plan(model, step, budget="t4", target="h100")
    with pytest.raises(ckconf.CkconfError, match="Did you mean rtx4090"):
        ckconf.plan(model, step, budget="rtx4080")


def test_the_largest_batch_for_a_card_fits_it_and_one_more_does_not():
    model, _ = mlp()

    def step_of(size):
        return ckconf.Step((torch.empty(size, 2048, 2048, device="meta"),), mean_square)

    size = largest_batch(model, step_of(1), budget="t4").size
    assert [ckconf.estimate(model, step_of(n), target="t4").fits for n in (size, size + 1)] == [True, False]


@pytest.mark.parametrize(("is_quadratic", "most_traces"), [(False, 3), (True, 10)])
def test_the_longest_sequence_for_a_card_takes_few_traces(is_quadratic, most_traces):
    model, lengths = mlp(blocks=2)[0], []

    def loss(model, x):
        y = model(x)
        return ((y @ y.T).softmax(-1) @ y if is_quadratic else y).square().mean()

    def step_of(length):
        lengths.append(length)
        return ckconf.Step(torch.empty(length, 2048, device="meta"), loss)

    found = longest_sequence(model, step_of, budget="t4").length
    assert len(lengths) <= most_traces
    fits = [ckconf.estimate(model, step_of(n), target="t4").fits for n in (found, int(1.01 * found))]
    assert fits == [True, False]
