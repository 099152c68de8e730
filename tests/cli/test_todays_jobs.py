"""Jobs that are sized from a config alone, on a machine that could not run them."""

import json
import re

import pytest

from tests.cli.conftest import python

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
}
MIB = 2**20


@pytest.fixture
def sized(ckconf, tmp_path):
    def run(config, *options, status=0):
        config.save_pretrained(tmp_path / "model")
        job = ("model=hf", f"model.name={tmp_path / 'model'}", "model.pretrained=false")
        usual = {"model.dtype": "bf16", "target": "h100", "ckpt": "full", "data.batch_size": 1}
        usual |= dict(each.split("=", 1) for each in options)
        given = (f"{key}={value}" for key, value in usual.items())
        return json.loads(ckconf("estimate", *job, "format=json", *given, status=status).out)

    return run


def test_experts_that_nf4_leaves_alone_are_named(sized):
    pytest.importorskip("bitsandbytes")
    config = transformers.Qwen3MoeConfig(
        **TEXT, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256
    )
    found = sized(config, "model.quantize=nf4", "model.lora.r=2", "ckpt=long_context", "strict=true")[
        "estimate"
    ]
    experts = 2 * 8 * 3 * 64 * 256 * 2
    assert any(f"{experts / MIB:.2f} MiB stay unquantized" in line for line in found["assumptions"])
    assert not any("quantizing" in line or "freezing" in line for line in found["advice"])


@pytest.mark.parametrize("kernel", ["eager", "flex_attention", "flash_attention_2"])
def test_mxfp4_with_sinks_holds_scores_only_under_eager_attention(sized, kernel):
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config = transformers.GptOssConfig(**TEXT, num_local_experts=4, quantization_config=quantization)
    found = sized(config, "data.seq_len=16384", f"model.args.attn_implementation={kernel}")["estimate"]
    scores = 2 * 16384**2 * 2
    assert (found["peak_bytes"] > scores) == (kernel == "eager")
    assert any("flex_attention" in line for line in found["advice"]) == (kernel == "eager")
    assert any("dequantized" in line for line in found["assumptions"])


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "advised"), [("120MiB", "adamw"), ("24MiB", "model.lora.r=16")])
def test_the_advice_fits_when_it_is_pasted(sized, capacity, advised):
    config = transformers.LlamaConfig(**TEXT | {"hidden_size": 1024, "intermediate_size": 1024})
    options = ("model.dtype=fp32", "ckpt=none", "data.seq_len=8", "target=cpu", f"budget={capacity}")
    error = sized(config, *options, status=1)["error"]
    overrides = re.search(r"With `(.*?)` it fits", error)[1]
    assert advised in overrides and sized(config, *options, *overrides.split())["ok"]


VISION_LANGUAGE = {
    "fixed size": lambda: transformers.Gemma3Config(
        text_config=TEXT,
        vision_config={"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 64, "image_size": 64},
        mm_tokens_per_image=4,
        image_token_index=9,
    ),
    "any size": lambda: transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        image_token_id=9,
    ),
}


@pytest.mark.parametrize("config", VISION_LANGUAGE.values(), ids=VISION_LANGUAGE)
def test_a_vision_tower_runs_only_with_images(sized, config):
    options = ("data.seq_len=64", "data.image_size=56", "strict=true")
    without, given = (sized(config(), *options, *more)["estimate"] for more in ([], ["data.images=2"]))
    assert any("never ran" in line for line in without["advice"])
    assert not any("never ran" in line for line in given["advice"])
    assert given["flops"] > without["flops"]


@pytest.mark.slow
def test_the_command_ends_with_no_word_from_the_libraries(tmp_path):
    transformers.LlamaConfig(**TEXT).save_pretrained(tmp_path)
    job = ("model=hf", f"model.name={tmp_path}", "model.pretrained=false", "model.lora.r=2", "ckpt=full")
    result = python("-m", "ckconf", "estimate", *job, cwd=tmp_path)
    assert result.status == 0 and result.err.splitlines()[-1].startswith("ckconf: ")
