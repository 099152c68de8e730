"""Training, its record, and the built-in and custom models."""

import json
import math
from pathlib import Path

import pytest
import torch

from ckconf import load_policy
from ckconf.jobs.gpt import GPT, GPTShape
from ckconf.jobs.settings import DataSettings
from ckconf.jobs.text import ByteVocabulary, TextData, next_token
from ckconf.policy import conf_dir
from tests.cli.conftest import FACTORIES, TINY, write

BUILT_IN = sorted({path.stem for path in (conf_dir() / "ckpt").glob("*.yaml")} - {"compiled"})


def custom(name):
    return "model=custom", f"model.factory={FACTORIES}:{name}"


def test_a_policy_lowers_the_peak_and_changes_no_loss_or_weight(train):
    common = (*TINY, "model.args.dropout=0.1", "train.accumulate=2")
    plain = train(*common, "+ckpt=none", "train.save=plain.pt")
    recomputed = train(*common, "+ckpt=full", "train.save=full.pt", "train.verify=true")

    assert recomputed["losses"] == plain["losses"] and plain["losses"][-1] < plain["losses"][0]
    assert recomputed["verification"]["ok"]
    assert recomputed["measured_peak_bytes"] < 0.6 * plain["measured_peak_bytes"]
    assert recomputed["measured_peak_bytes"] == pytest.approx(recomputed["estimated_peak_bytes"], rel=0.05)
    assert recomputed["baseline_peak_bytes"] == pytest.approx(plain["measured_peak_bytes"], rel=0.05)

    model = GPT(GPTShape(layers=4, width=32, heads=4, dropout=0), vocabulary=256, positions=64)
    model.load_state_dict(torch.load("full.pt"))
    torch.testing.assert_close(model.state_dict(), torch.load("plain.pt"), rtol=0, atol=0)


def test_the_losses_are_those_of_a_plain_loop(train):
    summary = train(*TINY, "train.steps=2", "train.lr=0.01", "train.save=true")

    torch.manual_seed(0)
    model = GPT(GPTShape(layers=4, width=32, heads=4, dropout=0), vocabulary=256, positions=64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batches = text_data(None).batches(0, 1)
    for expected in summary["losses"]:
        batch = next(batches)
        loss = torch.nn.functional.cross_entropy(
            model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()
        )
        assert loss.item() == expected
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # Two steps are too few to measure one, and the step added for that leaves no mark.
    assert len(summary["losses"]) == 2 and summary["measured_peak_bytes"]
    torch.testing.assert_close(torch.load(summary["weights"]), model.state_dict(), rtol=0, atol=0)


def test_over_budget_it_stops_before_the_first_step_and_keeps_the_merged_policy(ckconf):
    result = ckconf("train", *TINY, "ckpt=sqrt", "ckpt.validate.budget=1MiB", "hydra.run.dir=run", status=1)
    assert "over the budget of 1.00 MiB" in result.err and "activations" in result.err
    assert "blocks.{0-3}" in result.out and "Training" not in result.out

    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["version"], summary["status"], summary["losses"], summary["fits"]) == (
        1,
        "failed",
        [],
        False,
    )
    assert load_policy("run/policy.yaml") == load_policy(
        {"defaults": ["sqrt"], "validate": {"budget": "1MiB"}}
    )


def text_data(path, batch_size=8):
    settings = DataSettings(path=path and str(path), batch_size=batch_size, seq_len=64, image_size=None)
    return TextData(settings=settings, seed=0, vocabulary=ByteVocabulary(), window=65, objective=next_token)


def test_a_byte_order_mark_and_crlf_change_no_batch(tmp_path):
    content = "".join(f"línea {number}\n" for number in range(12))
    (tmp_path / "windows.txt").write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    paths = tmp_path / "windows.txt", write(tmp_path / "clean.txt", content)
    torch.testing.assert_close(*(next(text_data(path).batches(0, 1)) for path in paths))


def test_ranks_share_out_what_one_larger_batch_holds():
    shares = [next(text_data(None).batches(rank, 2))["input_ids"] for rank in range(2)]
    assert torch.equal(torch.cat(shares), next(text_data(None, batch_size=16).batches(0, 1))["input_ids"])


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "has 0 tokens"), ("é".encode("utf-16") * 99, "not UTF-8")]
)
def test_an_unusable_text_is_named(train, content, cause):
    Path("book.txt").write_bytes(content)
    error = train(*TINY, "model.args.layers=1", "ckpt=none", "data.path=book.txt", status=2)["error"]
    assert "book.txt" in error and cause in error


@pytest.mark.slow
def test_a_folder_of_images_of_any_size_and_mode_is_learned(train):
    image = pytest.importorskip("PIL.Image")
    for label, shade in (("dark", 20), ("light", 230)):
        write(f"photos/{label}/._a.png", "left by a file manager")
        image.new("L", (40, 25), shade).save(f"photos/{label}/a.png")
        image.new("RGB", (9, 30), (shade,) * 3).save(f"photos/{label}/b.JPG")
    options = ("model=resnet", "model.args.depths=[2]", "model.args.width=4", "data.image_size=16")
    summary = train(*options, "data.path=photos", "train.steps=8", "train.lr=0.05")
    assert "in 2 classes" in summary["subject"]["data"]
    assert summary["losses"][-1] < 0.2 * math.log(2)

    write("photos/dark/c.png", "not a picture")
    assert "c.png cannot be read" in train(*options, "data.path=photos", status=2)["error"]


@pytest.mark.slow
def test_a_factory_gets_the_settings_it_names_and_cannot_spoil_the_json(ckconf):
    options = (
        "model.args.depth=4",
        "data.batch_size=4",
        "model.freeze=stem",
        "model.dtype=bf16",
        "train.steps=6",
    )
    summary = ckconf("train", *custom("regression"), *options, "format=json").json
    subject = summary["subject"]
    assert (subject["batch_size"], subject["dtype"]) == (128, "bfloat16")
    assert subject["parameters"] - subject["trainable_parameters"] == 16 * 16 + 16
    assert len(summary["rules"][0]["modules"]) == 4 and len(summary["losses"]) == 6


def test_a_factory_in_the_current_folder_can_build_on_meta_first(train):
    write("my_lazy_model.py", f"from {FACTORIES} import lazy")
    summary = train("model=custom", "model.factory=my_lazy_model:lazy")
    assert summary["measured_peak_bytes"] == pytest.approx(summary["estimated_peak_bytes"], rel=0.05)


@pytest.mark.slow
def test_batches_that_vary_are_measured_as_estimated_and_held_to_the_budget(train):
    summary = train(*custom("growing"), "train.steps=4")
    assert summary["measured_peak_bytes"] == pytest.approx(summary["estimated_peak_bytes"], rel=0.05)

    stopped = train(*custom("growing"), "train.steps=4", "ckpt.validate.budget=2MiB", status=1)
    assert stopped["losses"] == summary["losses"][:3] and "step 4 has a larger batch" in stopped["error"]


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("regresion", "Did you mean regression?"),
        ("model_alone", "must return (model, loss, batches)"),
        ("two_batches", "ran out after 2"),
        ("bare_criterion", "lambda model, batch: criterion("),
        ("unsized", "Run one forward first"),
        ("broken", "factories.py:"),
    ],
)
def test_a_faulty_factory_gets_a_message(train, factory, cause):
    assert cause in train(*custom(factory), status=2)["error"]


def test_a_diverged_run_fails_at_once_and_keeps_the_earlier_weights(train):
    earlier = write("weights.pt", "earlier")
    options = "train.optimizer=sgd", "train.lr=1e30", "train.save=weights.pt", "train.steps=1e3"
    summary = train(*custom("regression"), *options, status=1)
    assert summary["status"] == "failed" and "not finite" in summary["error"]
    assert summary["losses"][-1] is None and len(summary["losses"]) < 5
    assert earlier.read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt", "resnet"])
def test_the_built_in_models_are_exact_and_estimated_within_5_percent_under_every_built_in_policy(
    train, model
):
    summaries = {
        policy: train(f"model={model}", f"+ckpt={policy}", "data.batch_size=4") for policy in BUILT_IN
    }
    for policy, summary in summaries.items():
        # Tiles sum in another order, and Adam amplifies that. With no policy, noise of 1e-7 in the ResNet's
        # gradients moves its third loss by 4e-4.
        roundings = (1e-6, 1e-4, 2e-3) if policy in ("chunked_loss", "long_context") else (0, 0, 0)
        for loss, plain, rounding in zip(
            summary["losses"], summaries["none"]["losses"], roundings, strict=True
        ):
            assert loss == pytest.approx(plain, rel=rounding, abs=0), policy
        assert summary["measured_peak_bytes"] == pytest.approx(summary["estimated_peak_bytes"], rel=0.05), (
            policy
        )


@pytest.mark.slow
def test_the_built_in_compiled_trains_as_no_policy_does(train):
    compiled, plain = (train(f"+ckpt={policy}", "strict=true") for policy in ("compiled", "none"))
    assert compiled["losses"] == pytest.approx(plain["losses"], rel=1e-4)
    assert compiled["measured_peak_bytes"] <= compiled["estimated_peak_bytes"]


@pytest.mark.slow
@pytest.mark.xfail(reason="temporaries are counted unfused, and the real peak is 5.7% lower")
def test_the_built_in_compiled_is_estimated_within_5_percent(train):
    compiled = train("+ckpt=compiled")
    assert compiled["measured_peak_bytes"] == pytest.approx(compiled["estimated_peak_bytes"], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_takes_the_gpu_if_there_is_one(train, precision):
    summary = train("train.device=auto", f"train.precision={precision}", "train.steps=12", "+ckpt=full")
    assert summary["subject"]["device"] == "cuda" and summary["losses"][-1] < summary["losses"][0]
    assert summary["measured_peak_bytes"] == pytest.approx(summary["estimated_peak_bytes"], rel=0.05)
