"""A sample of `python -m benchmarks.stacks`, with the options that its table leaves out."""

import os
import sys
from functools import cache
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from ckconf.cards import CONTEXT_BYTES
from ckconf.devices.target import target_for
from tests.distributed.launching import on_ranks
from tests.distributed.stacks import Case, launch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]

SAMPLE = [
    Case.of(text)
    for text in (
        "zero2/long_context",
        "zero3/long_context/tied/evaluate/late",
        "zero3/sqrt/lora",
        "zero3/selective/lora",
        "fsdp1/sqrt/lora",
        "fsdp1/long_context/lora",
        "fsdp2/long_context",
        "fsdp2/attention_pairs/lora/split",
        "fsdp1/attention_pairs/lora",
    )
]
WITH_A_CHECKPOINT = [
    Case.of(text)
    for text in (
        "zero3/sqrt/lora/checkpointed",
        "zero3/sqrt/lora/wrapped",
        "zero3/long_context/tied/evaluate/late/checkpointed",
    )
]
WITH_A_SIDE_LOSS = [
    Case.of(text)
    for text in (
        "zero3/sqrt/side",
        "zero3/long_context/side",
        "zero3/full/side/side_only",
        "zero3/full/uneven",
        "fsdp1/sqrt/side",
        "fsdp1/long_context/side",
    )
]
WITH_A_SHARED_UNIT = Case.of("fsdp1/full/shared")
SCALED_BY_A_HOOK = Case.of("zero2/chunked_loss/accumulate/direct")
# What only streams and NCCL can get wrong: prefetched weights, copies to the host, and pairing.
ON_GPUS = [
    Case.of(text)
    for text in (
        "zero2/long_context",
        "zero3/long_context/lora",
        "zero3/sqrt/lora",
        "fsdp1/sqrt/orig",
        "fsdp1/long_context/lora",
        "fsdp1/offload/bf16",
        "fsdp2/sqrt",
    )
]


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    for library in ("deepspeed", "peft"):
        if find_spec(library) is None:
            pytest.skip(f"needs {library}")
    return cache(
        lambda kind: launch(
            kind,
            [*SAMPLE, *WITH_A_CHECKPOINT, *WITH_A_SIDE_LOSS, WITH_A_SHARED_UNIT, SCALED_BY_A_HOOK]
            if kind == "cpu"
            else ON_GPUS,
            tmp_path_factory.mktemp(kind),
        )
    )


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_ranks_with_unequal_lengths_train_as_without_the_policy_and_save_what_it_saves_alone(
    outcome_of, case
):
    outcome = outcome_of("cpu")(case)
    assert outcome.saving is not None
    assert outcome.faults(case, "cpu") == []


@pytest.mark.parametrize("case", WITH_A_CHECKPOINT, ids=str)
def test_a_checkpoint_around_or_inside_a_region_leaves_backward_its_weights(outcome_of, case):
    outcome = outcome_of("cpu")(case)
    assert outcome.refusal is None and outcome.distance <= 1e-4 and outcome.more_gathered <= 0


@pytest.mark.parametrize("case", WITH_A_SIDE_LOSS, ids=str)
def test_a_loss_that_a_block_keeps_and_does_not_return_finds_its_weights(outcome_of, case):
    outcome = outcome_of("cpu")(case)
    assert outcome.refusal is None and outcome.more_gathered <= 0
    assert outcome.distance <= (1e-4 if case.policy == "long_context" else 0)


def test_a_unit_that_a_block_is_given_is_gathered_with_it(outcome_of):
    outcome = outcome_of("cpu")(WITH_A_SHARED_UNIT)
    assert outcome.refusal is None and outcome.distance == 0


def test_a_gradient_that_deepspeed_would_scale_at_the_logits_is_refused(outcome_of):
    with pytest.raises(AssertionError, match=r"RecomputeError: lm_head .* Call `engine.backward\(loss\)`"):
        outcome_of("cpu")(SCALED_BY_A_HOOK)


@pytest.mark.gpu(devices=2)
@pytest.mark.parametrize("case", ON_GPUS, ids=str)
def test_so_do_two_gpus(outcome_of, case):
    assert outcome_of("cuda")(case).faults(case, "cuda") == []


@pytest.mark.gpu(devices=2)
def test_a_capacity_leaves_what_the_context_and_nccl_take(tmp_path):
    for found in on_ranks(2, __name__, tmp_path):
        assert CONTEXT_BYTES / 4 < found["outside"] <= found["left"]


def measure_what_is_outside_the_allocator(directory):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    whole = torch.ones(4096, 4096, device=device)
    share = whole.chunk(2)[0].clone()
    dist.all_reduce(whole @ whole)
    dist.all_gather_into_tensor(whole, share)
    dist.reduce_scatter_tensor(share, whole)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    left = total - target_for(None, device, ranks=2).capacity
    found = {"outside": total - free - torch.cuda.memory_reserved(), "left": left}
    torch.save(found, f"{directory}/rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    measure_what_is_outside_the_allocator(*sys.argv[1:])
