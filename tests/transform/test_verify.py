import itertools
import random

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import assert_same
from tests import zoo
from tests.runtime.support import Hidden
from tests.transform.training import runs_of, train

REENTRANT = {"defaults": ["full"], "rules": {"blocks": {"mode": "reentrant"}}}
OUT_OF_REACH = Hidden()


def step_of(case, **options):
    return ckconf.Step(case.batch, case.loss, **options)


def verify(case, policy="full", **options):
    return ckconf.verify(case.model, step_of(case, **options), policy)


class Skew(torch.autograd.Function):
    """The identity, with a gradient that is scaled by `factor()`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor(), None


class Skewed(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return Skew.apply(x, self.factor)


def is_wrapped(module):
    return "forward" in vars(module)


def faulty(error, layer=2, when=lambda: True):
    """A model whose gradients go wrong in one block if it has a policy, in a way that no region can see."""
    case = zoo.build("gpt")
    block = case.model.layers[layer]
    block.mlp.append(Skewed(lambda: 1 + error if is_wrapped(block) and when() else 1))
    return case


@pytest.mark.parametrize("policy", ["full", "selective", "sqrt", "nested", "disk"])
def test_an_exact_policy_is_ok(policy):
    result = verify(zoo.build("gpt"), policy, optimizer=torch.optim.AdamW)
    assert result.ok
    assert "bitwise equal over 3 steps" in str(result)


def test_autocast_accumulation_and_buffers_are_ok():
    assert verify(zoo.build("unet"), autocast=torch.bfloat16, accumulate=2).ok


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_the_first_region_that_diverges_is_named(layer):
    result = verify(faulty(1e-6, layer))
    assert not result.ok
    assert not result
    assert result.region == f"layers.{layer}"
    assert f"first region that diverges: layers.{layer}\n  gradient of layers.{layer}." in str(result)


def test_a_frozen_region_is_named_though_only_its_predecessors_gradients_differ():
    case = faulty(0.1)
    case.model.layers[2].requires_grad_(False)
    assert verify(case).region == "layers.2"


def test_the_innermost_region_is_named():
    assert verify(faulty(0.1), "nested").region == "layers.2.mlp"


def test_a_forward_that_differs_is_named():
    case = zoo.build("gpt")
    block = case.model.layers[1]
    block.norm2.register_forward_hook(lambda module, args, output: output + is_wrapped(block))
    result = verify(case)
    assert result.region == "layers.1"
    assert "loss: off by" in str(result)


def test_state_that_changes_after_the_warm_up_is_caught():
    case = zoo.build("gpt")
    case.model.register_buffer("steps", torch.tensor(0))
    case.model.layers[1].norm2.register_forward_hook(
        lambda module, args, output: output + OUT_OF_REACH["shift"]
    )

    def loss(model, batch):
        model.steps += 1
        OUT_OF_REACH["shift"] = float(model.steps >= 3)
        value = case.loss(model, batch)
        OUT_OF_REACH["shift"] = 0.0
        return value

    result = ckconf.verify(case.model, ckconf.Step(case.batch, loss), "full")
    assert (result.ok, result.steps, result.region) == (False, 3, "layers.1")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.count.add_(1), "buffer count"),
        (lambda model: setattr(model, "seen", model.seen + 1), "attribute seen"),
        (lambda model: model.head.bias.data.add_(1), "parameter head.bias"),
        (lambda model: torch.rand(1), "random state of torch"),
        (lambda model: random.random(), "random state of Python"),
    ],
)
def test_state_that_differs_is_named(change, named):
    case = zoo.build("gpt")
    case.model.register_buffer("count", torch.zeros(1))
    case.model.seen = 0

    def loss(model, batch):
        value = case.loss(model, batch)
        if is_wrapped(model.layers[0]):
            change(model)
        return value

    result = verify(case._replace(loss=loss))
    assert len(result.differences) == 1
    assert named in str(result)


def test_a_refusal_is_a_result_that_says_why():
    case = zoo.build("gpt")
    calls = Hidden()
    case.model.layers[2].norm2.register_forward_hook(lambda module, args, output: output + next(calls))
    result = verify(case)
    assert (result.ok, result.region) == (False, "layers.2")
    assert "cannot be recomputed exactly" in str(result)


@pytest.mark.parametrize(
    ("policy", "error", "ok"), [("full", 1e-6, False), (REENTRANT, 1e-6, True), (REENTRANT, 1e-3, False)]
)
def test_only_reentrant_is_allowed_rounding(policy, error, ok):
    result = verify(faulty(error), policy)
    assert result.ok == ok
    assert ("within rounding" in str(result)) == ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "densenet121"])
def test_reentrant_regions_that_share_an_input_are_ok(name):
    assert verify(zoo.build(name), REENTRANT).ok


@pytest.mark.parametrize(("error", "ok"), [(0, True), (0.01, False)])
def test_the_plain_models_own_noise_is_allowed_and_no_more(error, ok):
    case, calls = faulty(error), itertools.count()
    case.model.layers[3].mlp.append(Skewed(lambda: 1 + 2e-7 * (next(calls) % 5)))
    result = verify(case)
    assert result.ok == ok
    assert ("run-to-run noise" in str(result)) if ok else (result.region == "layers.2")


def test_a_model_that_never_repeats_itself_is_not_verified():
    case, calls = zoo.build("gpt"), itertools.count(1)
    result = verify(case._replace(loss=lambda model, batch: case.loss(model, batch) * next(calls)))
    assert not result.ok
    assert "even without the policy" in str(result)


def test_a_loss_of_nan_proves_nothing():
    case = zoo.build("gpt")
    result = verify(case._replace(loss=lambda model, batch: case.loss(model, batch) * torch.nan))
    assert not result.ok
    assert "not finite" in str(result)


def test_no_policy_means_the_one_on_the_model():
    case = faulty(0.1)
    assert verify(case, None).ok
    ckconf.apply(case.model, "full")
    assert not verify(case, None).ok
    assert verify(case, "none").ok


@pytest.mark.parametrize("policy", [None, "selective"])
def test_the_model_is_left_as_it_was(policy):
    case = zoo.build("unet")
    ckconf.apply(case.model, "every_other")
    train(case)
    gradients = {name: parameter.grad.clone() for name, parameter in case.model.named_parameters()}
    state = {name: value.clone() for name, value in case.model.state_dict().items()}
    random_state = torch.get_rng_state()
    assert verify(case, policy, optimizer=torch.optim.AdamW).ok
    assert_same({name: parameter.grad for name, parameter in case.model.named_parameters()}, gradients)
    assert_same(case.model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [runs_of(block[0], case) for block in (case.model.down1, case.model.down2)] == [2, 1]


def test_sparse_gradients_and_empty_buffers_are_compared():
    case = faulty(0.1)
    case.model.embed.sparse = True
    case.model.register_buffer("nothing", torch.empty(0))
    assert "embed.weight" in [difference.name for difference in verify(case).differences]


def test_a_meta_model_is_refused():
    case = zoo.build("gpt")
    with pytest.raises(ckconf.CkconfError, match="meta"):
        verify(case._replace(model=case.model.to("meta")))


@pytest.mark.gpu
@pytest.mark.parametrize(("error", "ok"), [(0, True), (0.01, False)])
def test_on_a_gpu(error, ok):
    case = faulty(error)
    assert verify(case._replace(model=case.model.cuda(), batch=case.batch.cuda())).ok == ok
