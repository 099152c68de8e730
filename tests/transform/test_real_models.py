from functools import cache

import pytest
import torch

import ckconf
from benchmarks.harness import assert_same
from tests import zoo
from tests.transform.training import saved_bytes, train

BUILT_IN = ["policy", "none", "full", "selective", "every_other", "sqrt", "nested", "offload", "disk"]
STEPS = 3  # the third is the first in which a region no longer checks itself


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@cache
def plain(name, steps, **options):
    return train(zoo.build(name, **options), steps)


def assert_exact(name, policy, steps=STEPS, **options):
    case = zoo.build(name, **options)
    ckconf.apply(case.model, policy)
    assert_same(train(case, steps), plain(name, steps, **options))


@pytest.mark.parametrize("policy", BUILT_IN)
@pytest.mark.parametrize("name", ["llama", *slow("gpt2", "bert", "t5", "vit")])
def test_built_in_policies_are_exact_on_transformers(name, policy):
    assert_exact(name, policy)


@pytest.mark.slow
@pytest.mark.parametrize("policy", BUILT_IN)
@pytest.mark.parametrize("name", ["resnet50", "densenet121"])
def test_built_in_policies_are_exact_on_convolutional_networks(name, policy):
    assert_exact(name, policy, STEPS if policy in ("full", "selective") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["full", "selective", "sqrt", "nested"])
@pytest.mark.parametrize("name", ["mixtral", "lora", "whisper", "llava", "swin", "unet", "diffusion_unet"])
def test_other_architectures_are_exact(name, policy):
    assert_exact(name, policy)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["full", "selective"])
def test_stochastic_depth_is_exact(policy):
    assert_exact("efficientnet", policy)


@pytest.mark.parametrize("policy", ["full", "selective", "sqrt"])
@pytest.mark.parametrize("name", ["llama", *slow("gpt2", "t5")])
def test_a_cache_left_on_is_exact(name, policy):
    assert_exact(name, policy, use_cache=True)


def share_saved(name, policy, **options):
    case = zoo.build(name, **options)
    before = saved_bytes(case)
    ckconf.apply(case.model, policy)
    train(case, 2)
    return 1 - saved_bytes(case) / before


@pytest.mark.parametrize(("name", "options"), [("llama", {"use_cache": True}), ("lora", {})])
def test_the_saving_survives_a_cache_and_a_frozen_base(name, options):
    assert share_saved(name, "full", **options) > 0.7


def test_generate_works_after_training_with_the_cache_on():
    def generated(policy):
        case = zoo.build("llama", use_cache=True)
        ckconf.apply(case.model, policy)
        train(case)
        return case.model.generate(case.batch["input_ids"][:, :4], max_new_tokens=4, do_sample=False)

    assert torch.equal(generated("full"), generated("none"))
