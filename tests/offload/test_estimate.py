"""The estimate of random models that offload to disk, against the measurement."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ckconf
from tests.runtime.test_random_trees import WIDTH, model_of, trees


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")
@pytest.mark.parametrize("mode", ["none", "full", "selective", "reentrant"])
@settings(max_examples=6)
@example(forest=["attention", "attention_dropout"])  # one torch function of many ops
@example(forest=[("residual", [("chain", ["wide_norm", "layer_norm", "rrelu"])])] * 3)  # saved, then filled
@given(forest=st.lists(trees, min_size=2, max_size=3))
def test_the_estimate_has_the_peak_and_the_bytes_on_disk(mode, forest):
    model, step = model_of(forest), ckconf.Step(torch.randn(4096, WIDTH), lambda m, x: m(x).square().mean())
    policy = {"rules": {"top": {"match": {"name": r"\d+"}, "mode": mode, "offload": "disk"}}}
    measured, estimated = ckconf.measure(model, step, policy), ckconf.estimate(model, step, policy)
    assert estimated.disk_bytes == measured.disk_bytes
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.02)
