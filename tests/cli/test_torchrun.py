"""The trainer on two real processes."""

import json

import pytest
import torch

from tests.cli.conftest import FACTORIES, TINY, python, write

pytestmark = pytest.mark.slow


def torchrun(*overrides, cwd):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    return python(*launcher, "-m", "ckconf.train", "train.steps=5", "train.device=cpu", *overrides, cwd=cwd)


def test_two_ranks_train_as_one_does_on_both_their_batches(train, tmp_path):
    policies = ["none", "full", "selective", "sqrt", "disk"]
    sweep = ("-m", "parallel=ddp,fsdp", f"+ckpt={','.join(policies)}", "train.save=true")
    result = torchrun(*TINY, *sweep, cwd=tmp_path)
    assert result.status == 0, result.err
    assert result.out.count("Model ") == 2 * len(policies)
    (folder,) = tmp_path.glob("multirun/*/*")

    single = train(*TINY, "train.steps=5", "data.batch_size=16", "+ckpt=none")
    for first in (0, len(policies)):
        jobs = [folder / str(first + index) for index in range(len(policies))]
        plain, *others = (json.loads((job / "summary.json").read_text()) for job in jobs)
        assert plain["losses"] == pytest.approx(single["losses"], rel=1e-4)
        for summary in others:
            assert summary["losses"] == plain["losses"]
            torch.testing.assert_close(
                torch.load(summary["weights"]), torch.load(plain["weights"]), rtol=0, atol=0
            )
            assert summary["measured_peak_bytes"] < plain["measured_peak_bytes"]
        for summary in plain, *others:
            assert [rank["rank"] for rank in summary["ranks"]] == [0, 1]
            for rank in summary["ranks"]:
                assert rank["measured_peak_bytes"] == pytest.approx(rank["estimated_peak_bytes"], rel=0.05)


def test_a_budget_that_one_rank_breaks_ends_both_with_one_message(tmp_path):
    factory = ("model=custom", f"model.factory={FACTORIES}:sized_by_rank")
    result = torchrun(*factory, "parallel=ddp", "ckpt.validate.budget=2MiB", cwd=tmp_path)
    assert result.status == 1
    assert result.err.count("over the budget") == 1 and "error: rank 1:" in result.err
    (summary,) = tmp_path.glob("outputs/*/*/summary.json")
    assert json.loads(summary.read_text())["losses"] == []


def test_tensor_parallelism_trains_as_one_rank_does(train, tmp_path):
    config = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "vocab_size": 256, "tie_word_embeddings": True}
    write(tmp_path / "llama" / "config.json", json.dumps(config))
    job = ("model=hf", "model.name=llama", "model.pretrained=false", "data.batch_size=2", "+ckpt=full")
    job += ("train.steps=3", "train.accumulate=2", "train.max_grad_norm=0.1", "train.save=true")
    sweep = ("-m", "tensor_parallel=2", "fsdp.no_sync=true", "fsdp.param_dtype=fp32,bf16")
    result = torchrun(*job, *sweep, cwd=tmp_path)
    assert result.status == 0, result.err
    single = train(*job)
    for path, tolerance in zip(
        sorted(tmp_path.glob("multirun/*/*/*/summary.json")), (1e-4, 1e-2), strict=True
    ):
        summary = json.loads(path.read_text())
        assert summary["subject"]["parallel"] == "fsdp+tp"
        assert summary["losses"] == pytest.approx(single["losses"], rel=tolerance)
        assert torch.load(summary["weights"]).keys() == torch.load(single["weights"]).keys()
        for rank in summary["ranks"]:
            assert rank["measured_peak_bytes"] == pytest.approx(rank["estimated_peak_bytes"], rel=0.03)
