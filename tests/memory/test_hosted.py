"""Weights that another library offloads: an estimate without a GPU, against the CUDA allocator."""

from functools import partial

import pytest
import torch
from torch import nn

import ckconf
from tests.memory.cuda_truth import train

POLICIES = {"none": "none", "full": {"rules": {"blocks": {"match": {"name": r"1\.blocks\.\d+"}}}}}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024, bias=False))
            for _ in range(4)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def by_accelerate(frozen, device):
    pytest.importorskip("accelerate").cpu_offload(frozen, device)


def by_diffusers(frozen, device, **how):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(frozen, device, torch.device("cpu"), **how)


def build(offload, device):
    frozen = Stack().requires_grad_(False)
    offload(frozen, torch.device(device))
    model = nn.Sequential(nn.Linear(64, 1024).to(device), frozen)
    return model, ckconf.Step(torch.randn(512, 64, device=device), lambda model, x: model(x).square().mean())


@pytest.mark.cuda
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize(
    "offload",
    [
        by_accelerate,
        partial(by_diffusers, offload_type="block_level", num_blocks_per_group=1),
        partial(by_diffusers, offload_type="leaf_level"),
    ],
    ids=["accelerate", "blocks", "leaves"],
)
def test_offloaded_weights_count_while_they_are_on_the_device(offload, policy, with_allocator):
    with_allocator("expandable_segments:True")
    model, step = build(offload, "cpu")
    before = {name: each.clone() for name, each in model.state_dict().items() if not each.is_meta}
    estimate = ckconf.estimate(model, step, policy, target="cuda")
    truth = train(partial(build, offload, "cuda"), policy)
    assert estimate.peak_bytes == pytest.approx(truth.allocated, rel=0.02)
    assert all(torch.equal(model.state_dict()[name], each) for name, each in before.items())
