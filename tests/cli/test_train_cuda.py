"""`ckconf train` on a CUDA device, as far as it can be judged without the values."""

import pytest
import torch

from tests.cli.test_train import BUILT_IN

pytestmark = pytest.mark.cuda


def assert_trained_as_estimated(summary):
    assert summary["subject"]["device"].startswith("cuda") and len(summary["losses"]) == 3
    assert summary["measured_peak_bytes"] == pytest.approx(summary["estimated_peak_bytes"], rel=0.05)


@pytest.mark.parametrize("policy", BUILT_IN)
def test_every_built_in_policy_trains_in_bf16(train, policy):
    options = ("train.device=auto", "train.precision=bf16", "model.args.layers=4", f"+ckpt={policy}")
    assert_trained_as_estimated(train(*options))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_other_precisions_train(train, precision):
    assert_trained_as_estimated(train("train.device=auto", f"train.precision={precision}", "+ckpt=policy"))


@pytest.mark.cuda(devices=2)
def test_a_second_device_trains_and_the_first_holds_nothing_more(train):
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    assert_trained_as_estimated(train("train.device=cuda:1", "train.precision=bf16", "+ckpt=offload"))
    assert torch.cuda.max_memory_allocated(0) == before


@pytest.mark.slow
def test_a_pretrained_model_trains_in_bf16(train):
    pytest.importorskip("transformers")
    model = ("model=hf", "model.name=distilbert/distilgpt2")
    assert_trained_as_estimated(train("train.device=auto", "train.precision=bf16", "+ckpt=policy", *model))
