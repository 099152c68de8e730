"""The model of the caching allocator, against torch's own."""

import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckconf.devices.cuda.allocator import CachingAllocator
from ckconf.devices.cuda.allocator_settings import MIB, allocator_settings

SETTINGS = [
    "expandable_segments:False",
    "expandable_segments:True",
    "max_split_size_mb:64",
    "max_split_size_mb:40,max_non_split_rounding_mb:100",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:8,64:2,>:4]",
]


def requests(seed, count):
    """Allocations as (key, bytes, stream), and frees as (key, 0, 0). Sizes recur, as in a model."""
    dice = random.Random(seed)
    sizes, live = [int(2 ** dice.uniform(5, 28)) for _ in range(30)], []
    for key in range(count):
        if live and dice.random() < 0.45:
            yield live.pop(dice.randrange(len(live))), 0, 0
        else:
            live.append(key)
            yield key, dice.choice(sizes), int(dice.random() < 0.2)


def real_allocation(nbytes, stream):
    try:
        with torch.cuda.stream(stream):
            return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return None


@pytest.mark.cuda
@pytest.mark.parametrize("text", SETTINGS)
def test_it_holds_what_torchs_allocator_holds_after_every_request(text, stub, with_allocator):
    streams, capacity, refused = [torch.cuda.default_stream(), torch.cuda.Stream()], 700 * MIB, 0
    with_allocator(text)
    for seed in range(4):
        model, live = CachingAllocator(allocator_settings(text), capacity), {}
        with stub.capacity(capacity):
            for key, nbytes, stream in requests(seed, 400):
                if nbytes:
                    live[key] = model.allocate(nbytes, stream), real_allocation(nbytes, streams[stream])
                    assert (live[key][0] is None) == (live[key][1] is None), (seed, key)
                    refused += live[key][0] is None
                elif block := live.pop(key)[0]:
                    model.free(block)
                stats = torch.cuda.memory_stats_as_nested_dict()
                held = [stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes")]
                assert [model.allocated, model.reserved] == held, (seed, key)
            live.clear()
            torch.cuda.empty_cache()
    assert refused


@given(st.integers(0, 10**6), st.sampled_from(SETTINGS), st.integers(50, 2000))
@settings(max_examples=40)
def test_blocks_never_overlap_and_all_memory_comes_back(seed, text, capacity):
    model, live = CachingAllocator(allocator_settings(text), capacity * MIB), {}
    for key, nbytes, stream in requests(seed, 150):
        if nbytes and (block := model.allocate(nbytes, stream)):
            assert block.size >= nbytes
            live[key] = block
        elif not nbytes and key in live:
            model.free(live.pop(key))
        assert sum(block.size for block in live.values()) == model.allocated <= model.reserved
    spans = sorted((block.address, block.address + block.size) for block in live.values())
    assert all(left[1] <= right[0] for left, right in pairwise(spans))
    assert model.peak_reserved <= capacity * MIB
    for block in live.values():
        model.free(block)
    model.empty_cache()
    assert model.reserved == 0
