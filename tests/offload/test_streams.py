"""The order of a GPU's copies, checked on any machine."""

import ctypes
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckconf.runtime.offload import Offloader, host
from tests.offload.harness import all_equal, chain, forward, gradients, ship
from tests.offload.stand_ins import StandInLink, Stream


@pytest.fixture(params=["cpu", "disk"])
def offloader(request, tmp_path):
    return Offloader(request.param, tmp_path)


@pytest.fixture
def connect(monkeypatch):
    def connect(late):
        link = StandInLink(late)
        monkeypatch.setattr(host, "link_for", lambda device: link)
        monkeypatch.setattr(host, "_PIECE_BYTES", 3000)
        return link

    return connect


def test_gradients_are_exact_when_every_copy_is_as_late_as_it_may_be(offloader, connect):
    link = connect("copies")
    model, x = chain(), torch.randn(64, 32)
    expected = gradients(model, forward(model, x))
    loss = forward(model, x, offloader)
    assert all_equal(gradients(model, loss, retain_graph=True), expected)
    assert all_equal(gradients(model, loss), expected)
    link.drain()
    assert link.copies > 2 * 16 * 3
    assert (link.used_after_free, link.pinned_bytes) == (0, 0)


def test_the_stand_ins_expose_a_missing_wait(connect, monkeypatch):
    link = connect("copies")
    monkeypatch.setattr(link.compute, "wait_event", lambda event: None)
    model, x = chain(), torch.randn(64, 32)
    result = gradients(model, forward(model, x, Offloader("cpu")))
    link.drain()
    assert link.used_after_free > 0
    assert not all_equal(result, gradients(model, forward(model, x)))


def test_a_graph_dropped_with_copies_in_flight_frees_nothing_early(offloader, connect):
    link = connect("copies")
    model, x = chain(), torch.randn(64, 32)
    forward(model, x, offloader)
    torch.autograd.grad(forward(model, x, offloader), model[5][0].weight)  # leaves prefetches unread
    link.drain()
    assert link.copies > 0
    assert (link.used_after_free, link.pinned_bytes) == (0, 0)


def test_compute_does_not_wait_for_a_copy_until_a_region_later(connect):
    link = connect("copies")
    offloader, parked, finished = Offloader("cpu"), [], []
    for _ in range(4):
        shipment = offloader.open()
        parked.append(shipment.put(torch.ones(512)))
        shipment.close()
        finished.append(link.copies)
    while parked:
        parked.pop().get()
        finished.append(link.copies)
    assert finished == [0, 1, 2, 3, 4, 5, 6, 7]


def test_a_copy_out_waits_for_the_kernel_that_fills_the_tensor(offloader, connect):
    link = connect("compute")
    x = torch.zeros(4096, dtype=torch.uint8)
    link.compute.enqueue(partial(ctypes.memset, x.data_ptr(), 7, 4096))
    (parked,) = ship(offloader, x)
    link.drain()
    del x
    assert parked.get().tolist() == [7] * 4096


def test_a_copy_out_waits_for_the_stream_on_which_the_tensor_was_saved(offloader, connect):
    link = connect("compute")
    x, main, side = torch.zeros(4096, dtype=torch.uint8), link.compute, Stream()
    side.enqueue(partial(ctypes.memset, x.data_ptr(), 7, 4096))
    shipment, link.compute = offloader.open(), side
    parked = shipment.put(x)
    link.compute = main
    shipment.close()
    offloader.open().close()
    side.synchronize()
    del x
    assert parked.get().tolist() == [7] * 4096


def test_a_copy_in_waits_for_kernels_that_used_the_same_memory(offloader, connect):
    link = connect("compute")
    (parked,) = ship(offloader, torch.ones(512))
    copies_before_kernel = []
    link.compute.enqueue(lambda: copies_before_kernel.append(link.copies))
    parked.get()
    link.drain()
    assert (copies_before_kernel, link.copies) == ([1], 2)


def test_a_tensor_may_be_used_on_another_stream_than_it_was_prefetched_on(offloader, connect):
    link = connect("copies")
    first, second = ship(offloader, torch.ones(512), torch.zeros(512))
    second.get()
    home, link.compute = link.compute, Stream(eager=True)
    home.enqueue = home.work.append  # it stalls, so only a wait on the new stream can help
    assert torch.equal(first.get(), torch.ones(512))
    assert link.compute in link.shared_with


def test_the_disk_store_holds_pinned_memory_only_for_what_is_in_flight(disk, connect):
    link = connect("copies")
    loss = forward(chain(), torch.randn(64, 32), disk)
    assert link.pinned_bytes == 2 * 64 * 32 * 4
    loss.backward()


@given(st.integers(1, 2**32) | st.integers(1, 2**25))
def test_pinned_pieces_waste_little_of_a_pool_of_powers_of_two(nbytes):
    sizes = host.piece_sizes(nbytes)
    assert sum(sizes) == nbytes
    assert sum(1 << (size - 1).bit_length() for size in sizes) <= nbytes + max(nbytes / 16, 4096)
    assert len(sizes) <= nbytes // 2**24 + 4
