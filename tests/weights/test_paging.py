"""What is fetched when, with real values on streams that delay each copy as long as they may."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckconf
from benchmarks.harness import assert_same, differences
from ckconf.runtime.offload import host
from ckconf.runtime.residency.offloaded.homes import Pinned
from ckconf.runtime.residency.offloaded.pinned import Slabs
from tests.offload.stand_ins import StandInLink
from tests.weights.support import (
    BLOCK_BYTES,
    DEPTH,
    VOCABULARY,
    WIDTH,
    away,
    batch,
    bytes_on_device,
    offloaded,
    policy,
    stack,
    step,
    trained,
)

HEAD_BYTES = VOCABULARY * WIDTH * 4
TILES = {"match": {"role": "mlp"}, "mode": "tiled", "rows": 16}


@pytest.fixture
def fetches(monkeypatch):
    """The size of each fetch."""
    sizes, fetch = [], Pinned.fetch
    monkeypatch.setattr(Pinned, "fetch", lambda home: sizes.append(home.storage.nbytes()) or fetch(home))
    return sizes


@pytest.mark.parametrize("store", ["cpu", "disk"])
@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "none"},
        {"mode": "full", "offload": "cpu"},
        {"mode": "full", "group": 3},
        {"mode": "selective", "keep": []},
        {"mode": "selective", "offload": "disk"},
        {"mode": "reentrant"},
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_training_is_exact_when_every_copy_is_as_late_as_it_may_be(store, keys, link):
    model = offloaded(store, **keys)
    assert len(away(model)) == 2 * DEPTH + 1
    assert_same(trained(model), trained(stack()))
    link.drain()
    assert link.used_after_free == 0 and link.copies > 6 * DEPTH


def test_the_stand_ins_expose_a_weight_that_is_not_waited_for(link, monkeypatch):
    model = offloaded("cpu", mode="none")
    monkeypatch.setattr(Pinned, "wait", lambda home, data: None)
    assert differences(trained(stack(), 1), trained(model, 1))


@pytest.mark.parametrize("tiles", [{}, {"mlp": TILES, "head": {"mode": "chunked_loss", "rows": 16}}])
def test_a_block_comes_once_for_forward_and_once_for_backward(link, fetches, tiles):
    """Less the first block, which backward has left there. The table is read on the host."""
    model, rules = stack(), policy("cpu", nested=True)
    for name, keys in tiles.items():
        rules["rules"][name] = rules["rules"].get(name, {}) | keys
    ckconf.apply(model, rules)
    for _ in range(3):
        fetches.clear()
        step(model)
    assert sum(fetches) == (2 * DEPTH - 1) * BLOCK_BYTES + HEAD_BYTES
    assert_same(trained(model, 1), trained(stack(), 1), 1e-5)


def test_frozen_weights_are_never_copied_back(link):
    model = offloaded("cpu")
    sent = len(link.outbound.work)
    trained(model)
    assert len(link.outbound.work) == sent


@pytest.mark.parametrize("has_gradients", [True, False])
def test_from_the_second_pass_a_blocks_weights_are_on_their_way_before_it_runs(link, has_gradients):
    model, seen = offloaded("cpu"), []
    for block in model.blocks[1:]:
        block.mlp[0].register_forward_pre_hook(
            lambda layer, _: seen.append(layer.weight.part.data is not None)
        )
    for _ in range(2):
        seen.clear()
        with torch.set_grad_enabled(has_gradients):
            step(model) if has_gradients else model(batch())
    assert len(seen) >= DEPTH - 1 and all(seen)


@settings(max_examples=6)
@given(st.lists(st.lists(st.integers(0, DEPTH - 1), min_size=1, max_size=10), min_size=2, max_size=3))
def test_any_order_of_use_is_exact_and_stays_in_the_window(orders):
    link = StandInLink("copies")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "link_for", lambda device: link)
        plain, model, levels = stack(), offloaded("cpu"), []
        for block in model.blocks:
            block.mlp[1].register_forward_hook(lambda *_: levels.append(bytes_on_device(model)))
        for plain.order in orders:
            model.order = plain.order
            assert_same(trained(model, 1), trained(plain, 1))
    link.drain()
    assert max(levels) <= 2 * BLOCK_BYTES + HEAD_BYTES and link.used_after_free == 0


def test_a_block_that_is_used_between_all_others_is_expected_each_time(link, fetches):
    model = offloaded("cpu", mode="none")
    model.order = [0, 1, 2, 7, 3, 4, 7, 5, 6, 7]
    with torch.no_grad():
        for _ in range(2):
            fetches.clear()
            model(batch())
    assert sum(fetches) == len(model.order) * BLOCK_BYTES + HEAD_BYTES  # so none in vain


@pytest.mark.parametrize("mode", ["none", "selective"])
def test_a_graph_holds_no_copy_of_a_weight(link, mode, monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    copies, fetch = [], Pinned.fetch

    def noting(home):
        copies.append(StorageWeakRef((data := fetch(home)).untyped_storage()))
        return data

    monkeypatch.setattr(Pinned, "fetch", noting)
    model = offloaded("cpu", mode=mode, **({"keep": []} if mode == "selective" else {}))
    loss = model(batch())
    assert loss.requires_grad and len(copies) > 2 * DEPTH and sum(not each.expired() for each in copies) <= 3


def test_an_average_of_all_the_weights_takes_no_more_than_the_window(link):
    plain, model = stack(), offloaded("cpu")
    for each in (plain, model):
        weights = [parameter.data for parameter in each.parameters()]
        torch._foreach_lerp_(weights, [torch.ones(weight.shape) for weight in weights], 0.25)
    assert bytes_on_device(model) <= 2 * BLOCK_BYTES + HEAD_BYTES
    assert_same(trained(model, 1), trained(plain, 1))


@given(st.lists(st.integers(20_000, 400_000), min_size=1, max_size=6), st.integers(20, 60))
@settings(max_examples=20)
def test_slabs_waste_little_and_never_overlap(block, depth):
    slabs, sizes = Slabs(StandInLink()), sorted([size // 10 for size in block] * depth, reverse=True)
    ranges = [slabs.take(size, sum(sizes[place:]))[1] for place, size in enumerate(sizes)]
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in ranges)
    assert all(stop <= start for (_, stop), (start, _) in pairwise(spans))
    assert slabs.nbytes <= 1.05 * sum(size + 512 for size in sizes) + 2 * max(sizes)


def test_a_weight_that_is_assigned_again_and_again_takes_no_more_pinned_memory(link):
    weight = offloaded("cpu").blocks[0].mlp[0].weight
    expected, levels = weight.clone(), []
    for _ in range(6):
        weight.data, expected = weight.data + 1, expected + 1
        link.drain()
        levels.append(link.pinned_bytes)
    assert torch.equal(weight, expected) and levels[-1] == levels[1]
