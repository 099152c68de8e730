"""Llamas with Liger's kernels and with stand-ins for the hub's, against the allocator and the plain model."""

import pytest
import torch

import ckconf
from tests.memory import cuda_truth

pytestmark = [pytest.mark.slow, pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def llamas(caplog):
    caplog.set_level("ERROR", "liger_kernel")  # pytest would keep a logged exception, and its frames' tensors
    pytest.importorskip("liger_kernel")
    return pytest.importorskip("tests.memory.kernel_llamas")


@pytest.mark.parametrize(("policy", "frozen"), [("full", False), ("long_context", True)])
@pytest.mark.parametrize("kernels", ["hub", "liger", "liger-loss"])
def test_the_estimate_from_the_meta_device_is_within_3_percent(llamas, monkeypatch, kernels, policy, frozen):
    llamas.patch_llama(monkeypatch, kernels)
    estimate = ckconf.estimate(*llamas.build(kernels, "meta", frozen=frozen), policy, target="cuda")
    measured = cuda_truth.train(lambda: llamas.build(kernels, "cuda", frozen=frozen), policy, steps=2)
    assert estimate.peak_bytes == pytest.approx(measured.allocated, rel=0.03)


@pytest.mark.parametrize("kernels", ["hub", "liger"])
def test_their_mlps_and_frozen_norms_are_tiled(llamas, monkeypatch, kernels):
    llamas.patch_llama(monkeypatch, kernels)
    model, step = llamas.build(kernels, "cuda", frozen=True)
    handle = ckconf.apply(model, "long_context")
    step.loss(model, step.batch).backward()
    assert [note for note in handle.notes if "matches no module" not in note] == []


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["full", "selective", "long_context"])
@pytest.mark.parametrize("kernels", ["liger", "liger-loss"])
def test_ligers_gradients_are_those_without_a_policy(llamas, monkeypatch, kernels, policy):
    def gradients(policy):
        torch.manual_seed(0)
        model, step = llamas.build(kernels, "cuda", tokens=2048, dtype=torch.float32)
        ckconf.apply(model, policy)
        for _ in range(3):
            step.loss(model, step.batch).backward()
        return [weight.grad for weight in model.parameters()]

    llamas.patch_llama(monkeypatch, kernels)
    for found, expected in zip(gradients(policy), gradients("none"), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()
