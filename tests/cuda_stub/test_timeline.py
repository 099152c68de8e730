"""The race check finds each kind of missing wait, and nothing once the wait is there."""

import threading
from contextlib import nullcontext

import pytest
import torch
from torch.cuda import Stream, current_stream

from ckconf._torch.tensors import hidden_from_modes

pytestmark = pytest.mark.cuda


def ones(device="cuda"):
    return torch.ones(1024, device=device)


def read_on_another_stream(waits, context=nullcontext):
    x, side = ones(), Stream()
    if waits:
        side.wait_stream(current_stream())
    with torch.cuda.stream(side), context():
        x.sin()


def hidden(waits):
    read_on_another_stream(waits, hidden_from_modes)


def in_another_thread(waits):
    thread = threading.Thread(target=read_on_another_stream, args=[waits])
    thread.start()
    thread.join()


def freed_under_a_reader(waits):
    x, side = ones(), Stream()
    side.wait_stream(current_stream())
    with torch.cuda.stream(side):
        x.sin()
    x.record_stream(side if waits else current_stream())
    del x
    ones()


def host_reads_a_copy(waits):
    copy, copied = ones().to("cpu", non_blocking=True), current_stream().record_event()
    if waits:
        copied.synchronize()
    copy.sum()


def host_asks_before_it_reads(waits):
    copy, copied = ones().to("cpu", non_blocking=True), current_stream().record_event()
    torch.empty(1024, pin_memory=True)  # the pool asks about events too
    if not waits or copied.query():
        copy.sum()


def host_overwrites_a_source(waits):
    source = ones("cpu").pin_memory()
    source.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    source.zero_()


def thread_fills_a_source(waits):
    source, filled = ones("cpu").pin_memory(), threading.Event()
    thread = threading.Thread(target=lambda: (source.zero_(), filled.set()))
    thread.start()
    thread.join() if waits else filled.wait()  # which is no hand-over that the check knows
    source.to("cuda", non_blocking=True)


def waits_for_the_wrong_device(waits):
    x, side = ones("cuda:0").to("cuda:1").cos(), Stream(1)
    side.wait_stream(current_stream(1 if waits else 0))
    with torch.cuda.stream(side):
        x.sin()


@pytest.mark.parametrize(
    "program",
    [
        read_on_another_stream,
        hidden,
        in_another_thread,
        freed_under_a_reader,
        host_reads_a_copy,
        host_asks_before_it_reads,
        host_overwrites_a_source,
        thread_fills_a_source,
        pytest.param(waits_for_the_wrong_device, marks=pytest.mark.cuda(devices=2)),
    ],
)
def test_a_race_is_found_only_without_the_wait(timeline, program, stub_reads):
    torch.cuda.empty_cache()
    with timeline() as found:
        program(True)
        assert found.races == []
        program(False)
    stub_reads.clear()  # no value is looked at
    assert found.races


def test_a_triton_kernel_is_seen(timeline):
    kernels = pytest.importorskip("tests.tiles.triton_kernels")
    with timeline() as found:
        x = torch.ones(4, kernels.HIDDEN, device="cuda")
        product = kernels.times(x, x, 0)
        with torch.cuda.stream(Stream()):
            product.sin()
    assert any("after the Triton kernel multiply" in race for race in found.races)


def test_a_copy_on_another_stream_hides_behind_a_matmul(timeline):
    x, host = torch.empty(8192, 8192, device="cuda"), torch.empty(2**20, pin_memory=True)
    with timeline("h100") as found:
        x @ x
        with torch.cuda.stream(Stream()):
            host.to("cuda", non_blocking=True)
    assert found.seconds == found.kernel_seconds == pytest.approx(2 * 8192**3 / (0.7 * 67e12))
    assert found.copy_seconds == {"in": pytest.approx(host.nbytes / (0.8 * 63e9)), "out": 0}
