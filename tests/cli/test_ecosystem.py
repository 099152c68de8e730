"""model=hf, model=timm and model=torchvision."""

import json
from pathlib import Path

import pytest
import torch

from ckconf.jobs.text import read_text
from tests.cli.conftest import python, write

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": {**SMALL, "vocab_size": 100},
    "bert": {**SMALL, "vocab_size": 300},
    "deit": {**SMALL, "patch_size": 4},
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 300},
}


def config_folder(model_type, **config):
    pytest.importorskip("transformers")
    write("model/config.json", json.dumps({"model_type": model_type, **config}))
    return "model=hf", "model.name=model", "model.pretrained=false"


def assert_exact_and_smaller(train, *options):
    plain, full = train(*options, "+ckpt=none"), train(*options, "+ckpt=full")
    assert full["losses"] == plain["losses"] and None not in full["losses"]
    assert full["measured_peak_bytes"] < plain["measured_peak_bytes"]
    assert full["measured_peak_bytes"] == pytest.approx(full["estimated_peak_bytes"], rel=0.05)
    return full


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_config_alone_is_enough_to_train(train, model_type):
    options = config_folder(model_type, **CONFIGS[model_type])
    assert_exact_and_smaller(train, *options, "data.seq_len=64", "data.image_size=32")


def test_lora_weights_are_merged_into_a_folder_that_the_plain_model_loads(train):
    pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM, LlamaConfig

    base = AutoModelForCausalLM.from_config(LlamaConfig(**CONFIGS["llama"]))
    base.save_pretrained("base")
    options = ("model=hf", "model.name=base", "model.lora.r=2", "data.seq_len=32")
    summary = train(*options, "model.lora.targets=[q_proj,v_proj]", "train.save=tuned")
    assert summary["subject"]["trainable_parameters"] == 2 * 2 * (32 * 2 + 2 * 32)

    before, after = base.state_dict(), AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "v_proj"}
    assert "ends in 'v_prj'" in train(*options, "model.lora.targets=[q_proj,v_prj]", status=2)["error"]


@pytest.mark.parametrize(
    ("config", "option", "cause"),
    [
        ({"model_type": "gpt2"}, "data.seq_len=2000", "1,024 positions"),
        ({"model_type": "gpt2"}, "model.args.n_layers=2", "Did you mean n_layer?"),
        ({"model_type": "whisper"}, "model.task=null", "model=custom"),
        ({"model_type": "unheard_of"}, "model.task=null", "unheard_of"),
    ],
)
def test_a_config_that_cannot_be_used_gets_a_message(ckconf, config, option, cause):
    assert cause in ckconf("estimate", *config_folder(**config), option, status=2).err


def test_a_70b_model_is_estimated_from_its_config_in_little_memory(ckconf, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    options = config_folder("llama", **shape, num_attention_heads=64, num_key_value_heads=8)
    argv = ["estimate", *options, "target=cuda", "model.dtype=bf16", "data.batch_size=1", "data.seq_len=8192"]
    program = (
        f"from ckconf.cli import main; assert main({[*argv, 'format=json']}) == 0;"
        "open('status', 'w').write(open('/proc/self/status').read())"
    )
    if not Path("/proc/self/status").exists():
        pytest.skip("reads the process's peak size from /proc")
    result = python("-c", program, cwd=tmp_path)
    assert result.status == 0, result.err
    assert result.json["subject"]["parameters"] == 70_553_706_496
    assert result.json["estimated_peak_bytes"] > 4 * 2 * 70_553_706_496  # weights, gradients and two moments
    assert int(Path("status").read_text().partition("VmHWM:")[2].split()[0]) < 2 * 2**20  # in KiB


@pytest.mark.parametrize(
    ("library", "name"), [("timm", "vit_tiny_patch16_224"), ("torchvision", "mobilenet_v3_small")]
)
def test_image_classifiers_train_exactly(ckconf, train, library, name):
    pytest.importorskip(library)
    options = (f"model={library}", "model.pretrained=false", "data.image_size=64", "train.optimizer=none")
    assert_exact_and_smaller(train, *options, f"model.name={name}", "data.batch_size=16")
    assert f"Did you mean {name}?" in ckconf("explain", *options, f"model.name={name}x", status=2).err


def test_a_model_built_for_one_image_size_follows_the_setting_unless_it_has_weights(ckconf):
    pytest.importorskip("torchvision")
    options = ("estimate", "model=torchvision", "model.name=vit_b_32", "data.image_size=64", "ckpt=none")
    assert "64 x 64" in ckconf(*options, "model.pretrained=false").out
    assert "are for 224 pixels" in ckconf(*options, status=2).err


def test_distilgpt2_is_fine_tuned_as_without_a_policy_at_a_lower_peak(train):
    pytest.importorskip("transformers")
    write("book.txt", read_text(None)[:1000])
    options = ("model=hf", "model.name=distilbert/distilgpt2", "data.path=book.txt", "data.batch_size=2")
    # In so small a batch the embedding's gradient would make the peak.
    options += ("model.freeze=transformer.wte", "train.lr=2e-4")
    losses = assert_exact_and_smaller(train, *options)["losses"]
    assert losses[-1] < losses[0] < 6  # a model without its weights starts near 11
