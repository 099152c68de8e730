"""A sample of `python -m benchmarks.coverage`."""

import pytest

from benchmarks import coverage
from ckconf.transform import own_checkpointing

pytest.importorskip("transformers")
pytest.importorskip("timm")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLE = [
    "Qwen3MoeForCausalLM",
    "Wav2Vec2Model",
    "timm/convnext",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_both_modes_are_exact_and_full_holds_no_more_than_the_models_own_switch(name):
    row = coverage.examine(name)
    assert (row["full"], row["selective"]) == ("exact", "exact")
    assert max(row["peak"], row["held"]) <= coverage.MOST_OVER_OWN


def test_it_sees_a_cache_that_comes_back(monkeypatch):
    monkeypatch.setattr(own_checkpointing, "train_without_cache", lambda *_: None)
    assert coverage.examine("LlamaForCausalLM")["held"] > coverage.MOST_OVER_OWN


def test_it_sees_a_gradient_that_is_off_by_a_rounding(monkeypatch):
    apply = coverage.ckconf.apply

    def apply_wrongly(model, policy):
        *_, last = model.parameters()
        last.register_hook(lambda gradient: gradient.nextafter(gradient + 1))
        return apply(model, policy)

    monkeypatch.setattr(coverage.ckconf, "apply", apply_wrongly)
    row = coverage.examine("GPT2LMHeadModel")
    assert (row["full"], row["selective"]) == ("differs", "differs")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "AlbertForMaskedLM", "timm/resnet"])
def test_offloaded_weights_are_exact(name):
    row = coverage.examine(name, [coverage.WEIGHTS, coverage.OPTIMIZER])
    assert (row[coverage.WEIGHTS], row[coverage.OPTIMIZER]) == ("exact", "exact")
