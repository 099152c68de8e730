"""Quantized models and the other optimizers, from the command line."""

import json

import pytest
import torch

from tests.cli.conftest import TINY, write

pytest.importorskip("bitsandbytes")
pytest.importorskip("peft")

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 64,
}
MATRICES = 2 * (4 * 256 * 256 + 3 * 256 * 512)
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FROM_FOLDER = ("model=hf", "model.name=llama", "model.lora.r=4", "data.batch_size=2", "data.seq_len=16")


def llama(folder, **more):
    write(folder / "llama" / "config.json", json.dumps(LLAMA | more))


def resident(ckconf, *argv):
    settings = (*FROM_FOLDER, "model.dtype=bf16", "target=cuda", "format=json", *argv)
    return ckconf("estimate", "ckpt=none", *settings).json["estimate"]["resident_bytes"]


@pytest.mark.slow
def test_a_setting_or_a_config_quantizes_a_model_without_weights(ckconf, tmp_path):
    llama(tmp_path)
    plain = resident(ckconf)
    saved = {name: plain - resident(ckconf, f"model.quantize={name}") for name in ("nf4", "int8")}
    llama(tmp_path, quantization_config=BNB)
    saved["config"] = plain - resident(ckconf)
    bits = {name: 16 - 8 * nbytes / MATRICES for name, nbytes in saved.items()}
    assert bits == pytest.approx({"nf4": 4.13, "int8": 8.1, "config": 4.5}, abs=0.25)


@pytest.mark.slow
def test_a_config_for_torchao(ckconf, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    from transformers import TorchAoConfig

    llama(tmp_path)
    plain = resident(ckconf)
    llama(tmp_path, quantization_config=TorchAoConfig(torchao.Int8WeightOnlyConfig()).to_dict())
    assert plain - resident(ckconf) == pytest.approx(MATRICES, rel=0.05)


@pytest.mark.slow
def test_an_unknown_format_is_never_sized_as_plain(ckconf, tmp_path):
    llama(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    settings = ("estimate", *FROM_FOLDER, "model.pretrained=false")
    assert "awq, a format that is unknown" in " ".join(ckconf(*settings, status=2).err.split())
    assert "already quantized" in ckconf(*settings, "model.quantize=nf4", status=2).err
    ckconf(*settings, "model.args.quantization_config=null")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nf4", "int8", "checkpoint"])
def test_qlora_trains_as_estimated_and_saves_a_model(how, train, tmp_path):
    import transformers

    torch.manual_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**LLAMA))
    base.save_pretrained("plain" if how == "checkpoint" else "llama")
    if how == "checkpoint":
        load("plain", quantization_config=transformers.BitsAndBytesConfig(**BNB)).save_pretrained("llama")
    settings = (*FROM_FOLDER, *([] if how == "checkpoint" else [f"model.quantize={how}"]))
    summary = train("ckpt=full", *settings, "train.save=tuned", "ckpt.validate.tolerance=2%")
    assert summary["measured_peak_bytes"] < 4 * MATRICES
    assert summary["losses"] == train("ckpt=none", *settings)["losses"]
    on_disk = ("ckpt=offload_weights", "ckpt.rules.blocks.offload_weights=disk", "train.save=offloaded")
    assert summary["losses"] == train(*on_disk, *settings)["losses"]
    assert all(map(torch.equal, load("tuned").parameters(), load("offloaded").parameters()))
    start = load("llama").dequantize() if how == "checkpoint" else base
    before, after = (each.model.layers[0].mlp.up_proj.weight for each in (start, load("tuned")))
    assert torch.linalg.matrix_rank(after - before, atol=1e-5) == 4  # the adapter, with nothing rounded


@pytest.mark.slow
def test_any_kind_of_model_is_quantized(train):
    summary = train(*TINY, "model.quantize=nf4", "model.lora.r=2", "ckpt.validate.tolerance=2%")
    assert summary["subject"]["dtype"] == "nf4"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_fused", "adamw_8bit", "adafactor", "muon"])
def test_each_optimizer_learns_as_estimated(name, train):
    settings = (f"train.optimizer={name}", "train.max_grad_norm=1", "train.steps=12", "train.lr=0.01")
    losses = train(*TINY, "data.batch_size=2", *settings, "ckpt.validate.tolerance=2%")["losses"]
    assert max(losses[-3:]) < losses[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (("tensor_parallel=2", "world_size=2"), "for model=hf"),
        (("fsdp.replicas=3", "world_size=8"), "not a multiple"),
        (("fsdp.reshard=false", "parallel=ddp"), "go with parallel=fsdp"),
        (("fsdp.param_dtype=int8",), "fsdp.param_dtype: 'int8' is not one of"),
        (("model.quantize=nf8",), "model.quantize: 'nf8' is not one of nf4, int8"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(settings, words, ckconf):
    assert words in " ".join(ckconf("estimate", *TINY, *settings, status=2).err.split())
