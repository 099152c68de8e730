"""Advice, followed, fits; or it says truly why nothing can."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import ckconf
from ckconf.memory import advise
from ckconf.notes import NoteKind
from tests.memory.truth import allocator_peak


def case(width=32, rows=2048, **options):
    blocks = (
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in "abcd"
    )
    return nn.Sequential(*blocks), ckconf.Step(torch.randn(rows, width), lambda m, x: m(x).sum(), **options)


def test_a_policy_is_advised_where_that_is_enough():
    model, step = case()
    budget = int(1.01 * allocator_peak(model, step, "full"))
    advice = advise(model, step, "none", budget=budget)
    assert advice.fits and advice.overrides == ("ckpt=full",) and advice.note.kind is NoteKind.CHANGE
    assert allocator_peak(model, step, advice.policy) <= budget


def test_a_smaller_batch_keeps_the_examples_of_a_step():
    model, step = case()
    budget = int(0.4 * allocator_peak(model, step, "full"))
    advice = advise(model, step, "full", budget=budget)
    settings = dict(each.split("=") for each in advice.overrides)
    size, count = int(settings["data.batch_size"]), int(settings["train.accumulate"])
    assert size * count == len(step.batch) and advice.policy is None
    # The other batches wait on the device, as under a trainer that loads all of a step's first.
    peak = allocator_peak(model, replace(step, batch=step.batch[:size], accumulate=count), "full")
    assert peak <= budget and advice.estimate.peak_bytes == pytest.approx(peak, rel=0.01)


def test_a_peak_in_the_optimizer_gets_no_policy():
    model, step = case(width=128, rows=2, optimizer=partial(torch.optim.AdamW, foreach=True))
    budget = int(
        1.01 * allocator_peak(model, replace(step, optimizer=partial(torch.optim.AdamW, fused=True)))
    )
    advice = advise(model, step, budget=budget)
    assert advice.overrides == ("train.optimizer=adamw_fused",) and "fused=True" in str(advice)


def test_weights_that_alone_are_too_large_are_named():
    model, step = case(width=128, rows=2)
    advice = advise(model, step, budget=sum(each.nbytes for each in model.parameters()) - 1)
    assert not advice.fits and "the weights alone take 2.01 MiB" in str(advice)


def test_eager_attention_is_named_and_its_remedy_fits():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, vocab_size=8
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()
    step = ckconf.Step(
        torch.ones(1, 1024, dtype=torch.long), lambda m, x: m(x, labels=x, use_cache=False).loss
    )
    found = ckconf.estimate(model, step)
    assert 'attn_implementation="sdpa"' in found.advice[0]
    advice = advise(model, step, budget=found.peak_bytes // 4, known=found)
    assert advice.overrides == ("model.args.attn_implementation=sdpa",)
    assert model.config._attn_implementation == "eager"
    model.set_attn_implementation("sdpa")
    assert allocator_peak(model, step) <= found.peak_bytes // 4
    assert not ckconf.estimate(model, step).advice


def test_a_note_that_many_regions_share_is_given_once():
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x.cumsum(0))

    rule = {"match": {"type": "Mixing"}, "mode": "tiled", "rows": 4, "optional": True}
    step = ckconf.Step(torch.randn(64, 8), lambda model, x: model(x).sum())
    found = ckconf.estimate(nn.Sequential(*(Mixing(8, 8) for _ in range(6))), step, {"rules": {"all": rule}})
    (note,) = (each for each in found.advice if each.kind is NoteKind.OPTIONAL)
    assert note.startswith("{0-5} (rule 'all'): runs untiled") and not note.is_shortfall


def test_a_fused_optimizer_is_advised_with_its_other_settings():
    model, step = case(width=128, rows=2, optimizer=partial(torch.optim.AdamW, foreach=True, amsgrad=True))
    fused = allocator_peak(
        model, replace(step, optimizer=partial(torch.optim.AdamW, fused=True, amsgrad=True))
    )
    advice = advise(model, step, budget=int(1.01 * fused))
    assert "fused=True" in str(advice) and advice.estimate.peak_bytes == pytest.approx(fused, rel=0.01)
