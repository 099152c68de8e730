"""Weights that another library offloads: an estimate without a GPU, against the CUDA allocator."""

from functools import partial

import pytest
import torch
from torch import nn

import ckconf
from ckconf.memory.validation import validate
from tests.memory.cuda_truth import empty_device, train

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


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(4096, 1024))

    def forward(self, x):
        return x + self.table[: len(x)]


class Transformer(Stack):
    """Autograd saves a norm's weight itself, so without a policy this cannot be trained while offloaded."""

    def __init__(self):
        super().__init__()
        self.positions = Positions()
        for block in self.blocks:
            block.insert(0, nn.LayerNorm(1024))

    def forward(self, x):
        return super().forward(self.positions(x))


def by_accelerate(frozen, device):
    pytest.importorskip("accelerate").cpu_offload(frozen, device)


def by_diffusers(frozen, device, **how):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(frozen, device, torch.device("cpu"), **how)


def build(offload, device, kind=Stack):
    frozen = kind().requires_grad_(False)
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


GROUPS = {
    "blocks": {"offload_type": "block_level", "num_blocks_per_group": 1},
    "prefetched blocks": {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": True},
    "prefetched leaves": {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
}


@pytest.mark.cuda
@pytest.mark.parametrize("how", GROUPS.values(), ids=GROUPS)
def test_an_estimate_on_the_gpu_is_of_diffusers_later_steps(how, with_allocator):
    with_allocator("expandable_segments:True")
    built = partial(build, partial(by_diffusers, **how), "cuda", Transformer)
    estimate = validate(*built(), POLICIES["full"]).estimate
    assert estimate.peak_bytes == pytest.approx(train(built, POLICIES["full"]).allocated, rel=0.02)


@pytest.mark.cuda
def test_a_model_that_diffusers_offloads_whole_is_estimated_for_the_device_that_it_runs_on(with_allocator):
    with_allocator("expandable_segments:True")
    model = nn.Sequential(nn.Identity(), Transformer().requires_grad_(False))
    by_diffusers(model[1], torch.device("cuda"), **GROUPS["prefetched blocks"])
    batch = torch.zeros(512, 1024, device="cuda", requires_grad=True)
    step = ckconf.Step(batch, lambda model, x: model(x).square().mean())
    estimate = ckconf.estimate(model, step, POLICIES["full"])
    ckconf.apply(model, POLICIES["full"])
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step.loss(model, batch).backward()
        batch.grad = None
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    empty_device()  # of cuBLAS's workspaces
    assert estimate.peak_bytes == pytest.approx(peak - held + torch.cuda.memory_allocated(), rel=0.02)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*whole output")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_chunked_head_that_accelerate_offloads_is_estimated(device, with_allocator):
    def built(device):
        head = nn.Sequential(nn.Linear(256, 8192, bias=False)).requires_grad_(False)
        by_accelerate(head, torch.device(device))
        model = nn.Sequential(nn.Linear(64, 256).to(device), head)
        batch = torch.zeros(2048, 64, device=device), torch.zeros(2048, dtype=torch.long, device=device)
        return model, ckconf.Step(batch, lambda model, xy: nn.functional.cross_entropy(model(xy[0]), xy[1]))

    with_allocator("expandable_segments:True")
    policy = {"rules": {"head": {"match": {"name": r"1\.0"}, "mode": "chunked_loss", "rows": 256}}}
    estimate = ckconf.estimate(*built(device), policy, target="cuda")
    assert estimate.peak_bytes == pytest.approx(train(partial(built, "cuda"), policy).allocated, rel=0.02)
