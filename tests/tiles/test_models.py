"""Real architectures, with the rest of ckconf and of torch."""

import copy
import io

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness.observing import Seen
from ckconf.transform import find_roles
from tests import zoo
from tests.tiles.losses import plain as cross_entropy
from tests.tiles.support import VOCAB, Tiny, Watch, assert_same, chunked, outcome, tokens, with_policy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")]


def small_tiles(rows=8, **blocks):
    rules = {name: {"rows": rows} for name in ("adapters", "norms", "mlp", "head")}
    return {"defaults": ["long_context"], "rules": {"blocks": blocks, **rules} if blocks else rules}


def stepping(case, autocast=None, scale=1):
    def loss(model):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return case.loss(model, case.batch) * scale

    return loss


def with_adapters(model, **options):
    peft = pytest.importorskip("peft")
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] + ["lm_head"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("llama", "lm_head"),
        ("lora", "lm_head"),
        ("bert", "cls.predictions.decoder"),
        ("t5", "lm_head"),
        ("resnet50", "fc"),
    ],
)
def test_the_head_is_found(name, head):
    assert list(find_roles(zoo.build(name).model)["head"]) == [head]


def test_the_head_of_a_model_that_does_not_name_one():
    def block():
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))

    def heads(**modules):
        return list(
            find_roles(nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), **modules}))["head"]
        )

    assert heads(words=nn.Embedding(9, 4), to_words=nn.Linear(4, 9), value=nn.Linear(4, 1)) == ["to_words"]
    assert heads(classifier=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), aux=nn.Linear(4, 1)) == [
        "classifier.1"
    ]
    assert heads(last=nn.Linear(4, 3)) == ["last"]
    assert heads() == []
    with pytest.raises(ckconf.PolicyError, match="role: head needs a module that projects"):
        ckconf.apply(zoo.build("bert").model.bert, "chunked_loss")


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("llama", {"mode": "selective"}),
        ("llama", {"mode": "none", "offload": "disk"}),
        ("lora", {"offload": "disk", "group": 2}),
        ("gpt2", {"mode": "reentrant"}),
        ("t5", {}),
    ],
    ids=str,
)
def test_tiles_inside_any_block(name, blocks):
    case = zoo.build(name, layers=2, seq_len=16)
    result = ckconf.verify(
        case.model, ckconf.Step(case.batch, case.loss, torch.optim.AdamW), small_tiles(**blocks)
    )
    assert result.ok, result
    assert not [note for note in result.notes if "untiled" in note or "whole" in note]


def quantized(model):
    bnb = pytest.importorskip("bitsandbytes")
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                layer = bnb.nn.Linear4bit(child.in_features, child.out_features, False, quant_type="nf4")
                layer.weight = bnb.nn.Params4bit(child.weight.data, False, quant_type="nf4", module=layer)
                setattr(parent, name, layer.to("cpu"))
    model.is_loaded_in_4bit = True
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, quantized])
def test_adapters_with_dropout_on_every_projection_and_the_head(prepare):
    case = zoo.build("llama", layers=1, vocab_size=128, hidden_size=64, intermediate_size=192)
    model = with_adapters(prepare(case.model), lora_dropout=0.2)
    expected = outcome(model, stepping(case))
    handle = ckconf.apply(model, small_tiles(16))
    with Watch(128, [torch.empty(128, 64)]) as watch:
        assert_same(outcome(model, stepping(case)), expected, 1e-5)
    assert watch.most_rows <= 16
    assert handle.notes == ("rule 'paired_attention' matches no module.",)


def error(found, truth):
    pairs = zip(found["gradients"].values(), truth["gradients"].values(), strict=True)
    errors = [each.values.double() - true.values for each, true in pairs if isinstance(true, Seen)]
    return torch.cat([error.flatten() for error in errors]).norm()


@pytest.mark.parametrize(
    ("dtype", "autocast", "scale"),
    [
        (torch.float32, None, 1),
        (torch.bfloat16, None, 1 / 3),
        (torch.float32, torch.bfloat16, 1),
        (torch.float32, torch.float16, 2**14),
    ],
    ids=str,
)
def test_the_error_against_float64_is_about_the_plain_models(dtype, autocast, scale):
    case = zoo.build("llama", layers=1, seq_len=64, vocab_size=2000)
    plain = case.model.to(dtype)

    def loss_in_float64(model):  # transformers' own loss is in single precision
        labels = case.batch["labels"]
        return cross_entropy(model(labels).logits[:, :-1], labels[:, 1:]) * scale

    truth = outcome(copy.deepcopy(plain).double(), loss_in_float64)
    loss = stepping(case, autocast, scale)
    model, _ = with_policy(plain, small_tiles())
    assert error(outcome(model, loss), truth) <= 1.25 * error(outcome(plain, loss), truth)


def test_tiling_mlps_under_full_adds_no_flops():
    case = zoo.build("llama", layers=2)
    step = ckconf.Step(case.batch, case.loss)
    full, tiles = (ckconf.estimate(case.model, step, policy) for policy in ("full", small_tiles(4)))
    assert tiles.flops == full.flops


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_estimate_is_the_measured_peak(name):
    case = zoo.build(name, layers=2, seq_len=128)
    step = ckconf.Step(case.batch, case.loss, torch.optim.AdamW, accumulate=2)
    estimated, measured = (f(case.model, step, small_tiles(24)) for f in (ckconf.estimate, ckconf.measure))
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.02)


def test_a_saved_model_keeps_its_tiles():
    model, _ = with_policy(plain := Tiny(), chunked())
    cross_entropy(model(tokens()), tokens()).backward()
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def loss(model):
        return cross_entropy(model(tokens()), tokens())

    with Watch(weights=[plain.head.weight]) as watch:
        found = outcome(loaded, loss)
    assert_same(found, outcome(plain, loss), 1e-5)
    assert watch.most_rows == 5


@pytest.mark.parametrize("compiled", ["model", "blocks", "mlps", "loss"])
def test_under_torch_compile_it_works_or_says_that_it_stands_aside(compiled):
    torch.compiler.reset()
    case = zoo.build("llama", layers=2)
    labels = case.batch["labels"]
    expected = outcome(case.model, lambda model: cross_entropy(model(labels).logits, labels))
    ckconf.apply(case.model, small_tiles())
    parts = {"model": [case.model], "blocks": case.model.model.layers}
    parts["mlps"] = [layer.mlp.up_proj for layer in case.model.model.layers]
    for part in parts.get(compiled, ()):
        part.compile(backend="aot_eager")
    loss = torch.compile(cross_entropy, backend="aot_eager") if compiled == "loss" else cross_entropy
    if compiled == "model":
        with pytest.warns(ckconf.CkconfWarning, match="does without `chunked_loss`"):
            case.model(labels)
    with Watch(zoo.VOCAB, [case.model.lm_head.weight]) if compiled == "loss" else torch.enable_grad():
        assert_same(outcome(case.model, lambda model: loss(model(labels).logits, labels)), expected, 1e-5)
    assert_same(outcome(case.model, lambda model: loss(model(labels).logits, labels)), expected, 1e-5)


@pytest.mark.parametrize("options", [{"bf16": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_transformers_trainer_never_holds_the_logits(options, tmp_path):
    transformers = pytest.importorskip("transformers")
    case = zoo.build("llama", layers=1, vocab_size=VOCAB)
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens((4, 20))]
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "save_strategy": "no"}

    def loss(model):
        arguments = transformers.TrainingArguments(str(tmp_path), disable_tqdm=True, **settings, **options)
        return transformers.Trainer(model, arguments, train_dataset=examples).train().training_loss

    model, _ = with_policy(case.model, small_tiles())
    with Watch(weights=[model.lm_head.weight]) as watch:
        found = loss(model)
    assert found == pytest.approx(loss(case.model), rel=1e-3)
    assert watch.most_rows == 8


@pytest.mark.parametrize("blocks", ["none", "full", "selective", "reentrant"])
@pytest.mark.parametrize("name", [r".*\.mlp", r"model\.norm", r".*\.q_proj"])
def test_chunked_loss_on_a_module_that_no_loss_follows_is_right_and_says_so(name, blocks):
    case = zoo.build("llama", layers=2)
    rules = {"blocks": {"match": {"role": "block"}, "mode": blocks, "nested": True}} | chunked(name=name)[
        "rules"
    ]
    model, handle = with_policy(case.model, {"rules": rules})
    assert_same(outcome(model, stepping(case)), outcome(case.model, stepping(case)), 1e-5)
    assert any("nothing is saved there" in note for note in handle.notes)
