"""Real kinds of weights: quantized ones, experts', and adapters that are merged."""

import copy

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import assert_same, observe, seed
from ckconf.runtime import regions
from ckconf.transform import find_roles
from tests.weights.support import DEPTH, WIDTH, away, batch, offloaded, pager_of, policy, stack, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def quantized(kind):
    model = stack(depth=4)
    for block in model.blocks:
        block.mlp = nn.Sequential(nn.Linear(WIDTH, 4096), nn.GELU(), nn.Linear(4096, WIDTH)).requires_grad_(
            False
        )
    if kind == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model.blocks, quantization.Int8WeightOnlyConfig())
        return model
    bnb = pytest.importorskip("bitsandbytes")
    for mlp, place in ((block.mlp, place) for block in model.blocks for place in (0, 2)):
        sizes = mlp[place].in_features, mlp[place].out_features
        if kind == "nf4":
            mlp[place] = bnb.nn.Linear4bit(*sizes, compress_statistics=False, quant_type="nf4").to("cpu")
        else:
            mlp[place] = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False).to("cpu")
        mlp[place].requires_grad_(False)
    return model


def results(model, steps=3):
    return [[step(model).detach(), [each.grad for each in model.parameters()]] for _ in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "full", "selective", "reentrant", "tiled"])
@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_quantized_weights_move_packed_with_their_scales(link, kind, mode):
    plain, model = quantized(kind), quantized(kind)
    keys = {"mode": mode} | ({"rows": 16, "optional": True} if mode == "tiled" else {})
    handle = ckconf.apply(
        model, {"rules": {"b": {"match": {"name": r"blocks\.\d"}, "offload_weights": "cpu"} | keys}}
    )
    elements = 4 * 2 * 4096 * WIDTH
    # In nf4, a float for each 64. In 8 bits, at most a scale and a zero for each row.
    least, most = (elements * 9 // 16,) * 2 if kind == "nf4" else (elements, elements + 4 * 4096 * 12)
    assert least <= pager_of(model).nbytes <= most
    assert_same(results(model), results(plain), 1e-4 if mode == "tiled" else 0)
    assert sum(part.data is not None for part in pager_of(model).parts) <= 10
    assert not (mode == "tiled" and kind != "int8" and handle.notes)
    assert_same(results(copy.deepcopy(model).to("cpu"), 1), results(plain, 1), 1e-4 if mode == "tiled" else 0)
    assert_same(model.state_dict().keys() == plain.state_dict().keys(), True)
    pager = pager_of(model)
    handle.remove()
    assert [type(each) for each in model.parameters()] == [type(each) for each in plain.parameters()]
    assert_same(results(model, 1), results(plain, 1))
    assert pager.nbytes == 0


def with_lora(name, **options):
    import peft

    from benchmarks.architectures import build

    tiny = build(name)
    seed()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(tiny.model, config), tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_a_model_with_adapters_trains_generates_merges_and_saves(name, tmp_path):
    found = []
    for is_offloaded in (True, False):
        model, tiny = with_lora(name, use_dora=True)
        if is_offloaded:
            ckconf.apply(model, policy("disk"))
            assert away(model) == [n for n, p in model.named_parameters() if p.ndim > 1 and "lora" not in n]
        steps = observe(model, lambda model, tiny=tiny: tiny.loss(model, tiny.batch).backward(), 2)
        with torch.inference_mode():
            tokens = model.eval().generate(tiny.batch["input_ids"][:, :4], max_new_tokens=3, do_sample=False)
        merged = model.merge_and_unload()
        assert bool(away(merged)) == is_offloaded
        merged.save_pretrained(tmp_path / str(is_offloaded))
        found.append([steps, tokens, hash((tmp_path / str(is_offloaded) / "model.safetensors").read_bytes())])
    assert_same(*found)


@pytest.mark.slow
@pytest.mark.parametrize("inner", [False, True], ids=["the model", "its parts"])
def test_compiling_changes_nothing(link, inner):
    handle = ckconf.apply(model := stack(), policy("cpu"))
    for each in [block.mlp for block in model.blocks] if inner else [model]:
        each.compile(backend="aot_eager")
    try:
        assert_same(results(model), results(stack()))
        assert inner or any("runs uncompiled" in str(note) for note in handle.notes)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("first", ["none", "selective", "sqrt", "nested", "chunked_loss", "long_context"])
def test_the_built_in_follows_another_without_changing_its_modes(first):
    alone = {rule.name: rule.mode for rule in ckconf.load_policy(first).rules}
    both = ckconf.load_policy({"defaults": [first, "offload_weights"]})
    assert {rule.name: rule.mode for rule in both.rules} == {"embedding": "none", "head": "none"} | alone
    assert ckconf.load_policy(both.to_dict()) == both


def test_alone_it_recomputes_the_blocks_and_nothing_else():
    assert [region.spec.mode for region in regions(offloaded())] == ["none", *["full"] * DEPTH, "none"]


def test_a_rule_that_only_offloads_weights_hides_no_other():
    model = stack()
    rules = {"all": {"match": {"name": ""}, "mode": "none", "offload_weights": "disk"}}
    ckconf.apply(model, {"defaults": ["full"], "rules": rules})
    assert len(regions(model)) == DEPTH + 1 and len(away(model)) == 2 * DEPTH + 1
    assert_same(model(batch()), stack()(batch()))


def test_the_embedding_is_the_table_of_tokens_and_not_of_positions():
    model = stack()
    model.positions = nn.Embedding(4096, WIDTH)
    assert list(find_roles(model)["embedding"]) == ["embedding"]
