"""Models that are larger than the stub's card, through the loaders and trainers that people use."""

import gc
import json
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import ckconf
from ckconf.transform.loading import loading_for_a_plan, loading_for_a_script
from tests.cli.conftest import python, write
from tests.weights.support import away

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

MIB = 2**20
SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 512}
LAYERS, MODEL_BYTES = 16, 320 * MIB  # in bf16


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    """On a GPU, transformers fetches kernels from its hub."""
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="module", autouse=True)
def one_card():
    if torch.cuda.device_count() > 1:
        pytest.skip("a second card would have the room")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("llama")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=LAYERS, **SIZES))
    model.bfloat16().to_empty(device="cpu").save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 1, "b": 2}, unk_token="end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    return folder


@contextmanager
def card(stub, nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    with stub.capacity(torch.cuda.memory_reserved() + nbytes):
        yield


def stack(depth=32):
    """Of 4 MiB a block."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(depth)))


def built_there():
    with torch.device("cuda"):
        return stack()


def from_meta():
    with torch.device("meta"):
        model = stack()
    return model.to_empty(device="cuda")


def in_one_module():
    return nn.ParameterList(torch.empty(1024, 1024) for _ in range(32)).cuda()


@pytest.mark.parametrize("make", [built_there, from_meta, lambda: stack().to("cuda"), in_one_module])
def test_a_model_gets_to_the_device_without_room_there(stub, make):
    with card(stub, 48 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            make()
        gc.collect()
        with ckconf.loading("offload_weights"):
            model = make()
    assert len(away(model)) == 32 and all(each.is_cuda for each in model.parameters())


def test_trained_weights_without_room_are_refused_with_the_way_out(stub):
    with card(stub, 48 * MIB):
        with ckconf.loading("offload_weights"):
            model = stack().cuda()
            with pytest.raises(ckconf.BudgetError, match="add `offload_optimizer`"):
                torch.optim.SGD(model.parameters())
        with pytest.raises(torch.OutOfMemoryError, match="`offload_optimizer` too"):
            ckconf.apply(model, "offload_weights")
        ckconf.apply(model, {"defaults": ["offload_weights", "offload_optimizer"]})
    assert len(away(model)) == 32


def test_only_what_the_policy_names_takes_the_hosts_memory():
    some = {"rules": {"b": {"match": {"role": "block"}, "select": {"first": 3}, "offload_weights": "cpu"}}}
    with ckconf.loading(some):
        model = stack(8).cuda()
    assert away(model) == ["0.0.weight", "1.0.weight", "2.0.weight"]


def test_a_scripts_small_models_stay_and_a_plan_takes_only_what_has_no_room(stub):
    with card(stub, 0):
        held = torch.cuda.memory_reserved()
    with card(stub, 3 * held + 100 * MIB):
        total = torch.cuda.mem_get_info()[1] // (4 * MIB)
        with loading_for_a_script(ckconf.load_policy("offload_weights"), None):
            small, half = stack(2).cuda(), stack(total // 2).cuda()
        assert not away(small) and len(away(half)) == total // 2
        del small, half
        with loading_for_a_plan(None, None, None):
            assert not away(stack(total // 2).cuda())
            assert total // 2 <= len(away(stack(total + 2).cuda())) <= total
        with loading_for_a_plan("16MiB", None, None):
            assert len(away(stack(8).cuda())) >= 6


@pytest.mark.parametrize(
    ("device_map", "bits"), [(0, None), ("auto", None), (0, "load_in_4bit"), ("auto", "load_in_8bit")]
)
def test_from_pretrained_needs_no_room_and_the_model_trains(stub, checkpoint, device_map, bits):
    import peft
    import transformers

    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True})} if bits else {}
    with card(stub, 64 * MIB), ckconf.loading("offload_weights"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, device_map=device_map, **options
        )
    assert len(away(model)) == 7 * LAYERS + 2 and all(each.is_cuda for each in model.parameters())
    parts = {each.part for each in model.parameters() if each.ndim > 1}
    pager = next(iter(parts)).pager
    assert pager.store.pinned_bytes <= 1.1 * pager.nbytes
    start = torch.cuda.memory_allocated()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    ckconf.apply(model, "offload_weights")
    assert {each.part for each in model.parameters() if not each.requires_grad and each.ndim > 1} == parts
    assert torch.cuda.memory_allocated() - start < MIB
    ids = torch.zeros(1, 16, dtype=torch.long, device="cuda")
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize("bits", [None, "load_in_4bit"])
def test_diffusers_loads_without_room(stub, tmp_path, bits):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=8, num_attention_heads=4)
    model.to_empty(device="cpu").save_pretrained(tmp_path)
    options = {"quantization_config": diffusers.BitsAndBytesConfig(**{bits: True})} if bits else {}
    with card(stub, 44 * MIB), ckconf.loading("offload_weights"):
        model = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path, device_map="auto", **options)
    weights = [name for name, each in model.named_parameters() if each.ndim > 1 and "_blocks" in name]
    assert set(weights) <= set(away(model)) and all(each.is_cuda for each in model.parameters())


@pytest.fixture
def on_a_small_card(stub, tmp_path, monkeypatch):
    monkeypatch.setenv("STUB_GIB", "0.25")

    def run(*argv):
        result = python("-m", "ckconf", *argv, cwd=tmp_path)
        assert result.status == 0, result.err
        return json.loads((tmp_path / "out" / "summary.json").read_text())

    return run


def test_trls_own_command_trains_and_saves_a_model_larger_than_the_card(
    on_a_small_card, checkpoint, tmp_path
):
    pytest.importorskip("trl")
    write(tmp_path / "data/train.jsonl", (json.dumps({"text": "a b " * 16}) + "\n") * 8)
    flags = f"""--model_name_or_path {checkpoint} --dtype bfloat16 --dataset_name data --use_peft --lora_r 2
        --per_device_train_batch_size 1 --max_steps 3 --output_dir saved"""
    figures = on_a_small_card("run", "ckpt=offload_weights", "out=out", "--", "trl", "sft", *flags.split())
    assert figures["measured_step_bytes"] == pytest.approx(figures["estimated_peak_bytes"], rel=0.02)
    assert (tmp_path / "saved" / "adapter_model.safetensors").exists()
    assert figures["measured_peak_bytes"] < 256 * MIB < MODEL_BYTES < figures["baseline_peak_bytes"]


SCRIPT = """
import sys, torch, transformers

def load():
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])

teacher = load().to("cuda").eval()
student = load().cuda().train()
optimizer = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
ids = torch.zeros(1, 16, dtype=torch.long, device="cuda")
for _ in range(3):
    with torch.no_grad():
        target = teacher(ids, use_cache=False).logits
    (student(ids, use_cache=False).logits - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
student.save_pretrained("saved")
"""


def test_a_plan_fully_trains_a_model_larger_than_the_card_beside_its_teacher(
    on_a_small_card, checkpoint, tmp_path
):
    script = write(tmp_path / "distil.py", SCRIPT)
    figures = on_a_small_card("run", "budget=220MiB", "out=out", "--", script, checkpoint)
    assert "Nothing fits without `offload_optimizer`" in figures["policy"]["description"]
    assert (tmp_path / "saved" / "model.safetensors").stat().st_size > MODEL_BYTES


def test_accelerate_loads_a_file_that_is_larger_than_the_card(stub, tmp_path):
    accelerate, files = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")
    with torch.device("meta"):
        model = stack(16)
    state = {name: torch.zeros(each.shape) for name, each in model.state_dict().items()}
    files.save_file(state, path := str(tmp_path / "model.safetensors"), {"format": "pt"})
    with card(stub, 48 * MIB), ckconf.loading("offload_weights"):
        accelerate.load_checkpoint_in_model(model, path, device_map={"": 0})
    assert len(away(model)) == 16 and all(each.is_cuda for each in model.parameters())


def test_a_bitsandbytes_optimizer_resumes_on_the_host(stub):
    bnb = pytest.importorskip("bitsandbytes")
    ckconf.apply(model := stack(2).cuda(), {"defaults": ["offload_weights", "offload_optimizer"]})
    optimizer, moments = bnb.optim.AdamW8bit(model.parameters()), torch.ones(1024, 1024).byte()
    saved = optimizer.state_dict() | {"state": {at: {"step": 3, "state1": moments + at} for at in (0, 2)}}
    gc.collect()
    before = torch.cuda.memory_allocated()
    optimizer.load_state_dict(saved)
    assert torch.cuda.memory_allocated() == before
    assert all(optimizer.state[block[0].weight]["state1"].is_cuda for block in model)


def test_saving_a_mixture_of_experts_in_its_checkpoints_format_takes_no_room(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(num_hidden_layers=2, num_local_experts=2, **SIZES)
    model = transformers.MixtralForCausalLM(config).requires_grad_(False).cuda()
    ckconf.apply(model, "offload_weights")
    torch.cuda.reset_peak_memory_stats()
    model.save_pretrained(tmp_path)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < MIB
