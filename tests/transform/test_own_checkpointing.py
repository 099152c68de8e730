"""A policy takes the place of the model's own checkpointing, and gives it back."""

import copy
import io
import warnings

import pytest
import torch

import ckconf
from benchmarks import architectures
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning", "ignore::FutureWarning")


def checkpointed(name="llama", **options):
    case = zoo.build(name, use_cache=True)
    case.model.gradient_checkpointing_enable(**options)
    return case


def state(model):
    return [
        (vars(each).get("gradient_checkpointing"), sorted(vars(each)), len(each._forward_pre_hooks))
        for each in model.modules()
    ]


def twice_then_remove(model):
    first, second = ckconf.apply(model, "full"), ckconf.apply(model, "selective")
    first.remove()
    assert not model.is_gradient_checkpointing
    second.remove()
    return model


def then_none(model):
    ckconf.apply(model, "full")
    ckconf.apply(model, "none")
    return model


def none_on_a_copy(model):
    ckconf.apply(model, "full")
    twin = copy.deepcopy(model)
    ckconf.apply(twin, "none")
    assert not model.is_gradient_checkpointing
    return twin


def whole_then_part(model):
    whole = ckconf.apply(model, "full")
    part = ckconf.apply(model.model.layers[1], {"rules": {"self": {"match": {"type": ".*DecoderLayer"}}}})
    whole.remove()
    assert [layer.gradient_checkpointing for layer in model.model.layers] == [True, False, True, True]
    part.remove()
    return model


@pytest.mark.parametrize("route", [twice_then_remove, then_none, none_on_a_copy, whole_then_part])
def test_it_is_as_it_was_once_no_policy_is_left(route):
    model = checkpointed().model
    before = state(model)
    assert state(route(model)) == before


def test_a_saved_model_remembers_it():
    model, file = checkpointed().model, io.BytesIO()
    model.disable_input_require_grads()  # a local function, which cannot be pickled
    before = state(model)
    ckconf.apply(model, "full")
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ckconf.apply(loaded, "none")
    assert state(loaded) == before


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_cache_stays_off_in_training_alone(name):
    model, ids = checkpointed(name).model, torch.randint(64, (2, 8))
    ckconf.apply(model, "full")
    assert model(ids).past_key_values is None
    with torch.no_grad():
        assert model(ids).past_key_values.get_seq_length() == 8
    assert model.eval()(ids).past_key_values.get_seq_length() == 8


@pytest.mark.slow
def test_the_cache_stays_off_in_a_backbone_with_adapters():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"])
    model = peft.get_peft_model(checkpointed().model.model, adapters)
    ckconf.apply(model, "full")
    assert model(torch.randint(64, (2, 8))).past_key_values is None


def test_the_cache_stays_off_where_an_outer_model_makes_it():
    model, batch, loss = architectures.build("SmolVLMForConditionalGeneration")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = loss(model, batch)
    ckconf.apply(model, "full")
    assert torch.equal(loss(model, batch), expected)
    assert model(**batch).past_key_values is None


def test_packed_sequences_stay_apart():
    """transformers tells them apart by their positions only if there is no cache."""
    model = checkpointed().model
    batch = {"input_ids": torch.randint(64, (1, 8)), "position_ids": torch.arange(4).repeat(1, 2)}
    expected = model(**batch).logits
    ckconf.apply(model, "full")
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.slow
def test_full_holds_no_more_in_its_place_and_the_estimate_knows():
    model, batch, loss = checkpointed()
    step = ckconf.Step(batch, loss)
    own, tried = ckconf.measure(model, step).peak_bytes, ckconf.measure(model, step, "full").peak_bytes
    estimated = ckconf.estimate(model, step, "full").peak_bytes
    ckconf.apply(model, "full")
    assert ckconf.measure(model, step).peak_bytes == tried <= 1.02 * own
    assert estimated == pytest.approx(tried, rel=0.02)


@pytest.mark.parametrize(
    ("offload", "policy", "warns"), [(True, "full", True), (True, "offload", False), (False, "full", False)]
)
def test_offloading_that_goes_with_it_gets_a_warning(offload, policy, warns):
    model = checkpointed(offload=offload).model
    with warnings.catch_warnings(record=True, action="always") as caught:
        ckconf.apply(model, policy)
    assert any("offloads its inputs" in str(each.message) for each in caught) == warns
