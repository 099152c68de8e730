"""When tensors leave and return, whatever the speed of the store."""

import contextlib
import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ckconf.runtime.offload import Offloader, offloaded_bytes, standing_in_for_cuda
from ckconf.runtime.offload import disk as disk_module
from tests.offload.harness import all_equal, chain, files, forward, gradients, region, ship, watch

ACTIVATION = 64 * 32 * 4  # bytes


def slow_down(monkeypatch, name, before):
    original = getattr(disk_module, name)

    def delayed(*arguments):
        before()
        original(*arguments)

    monkeypatch.setattr(disk_module, name, delayed)


def watch_activations(model):
    """A function that counts the layer outputs that are in memory."""
    watched = []
    for layer in model.modules():
        if not list(layer.children()):
            layer.register_forward_hook(lambda layer, inputs, output: watched.append(watch(output)))
    return lambda: sum(memory() is not None for memory in watched)


def test_gradients_are_exact_and_a_second_backward_works(disk):
    model, x = chain(), torch.randn(64, 32)
    expected = gradients(model, forward(model, x))
    loss = forward(model, x, disk)
    assert all_equal(gradients(model, loss, retain_graph=True), expected)
    assert all_equal(gradients(model, loss), expected)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_several_forwards_may_wait_for_their_backwards(disk, order):
    model, batches = chain(), torch.randn(3, 64, 32)
    losses = [forward(model, x, disk) for x in batches]
    for index in order:
        assert all_equal(gradients(model, losses[index]), gradients(model, forward(model, batches[index])))


def test_threads_may_share_an_offloader(disk):
    model, batches = chain(), torch.randn(6, 64, 32)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: gradients(model, forward(model, x, disk)), batches))
    for x, result in zip(batches, results, strict=True):
        assert all_equal(result, gradients(model, forward(model, x)))


@pytest.mark.parametrize("delay", [0, 0.005])
def test_only_the_last_region_is_in_memory_after_forward(disk, monkeypatch, delay):
    slow_down(monkeypatch, "_write", lambda: time.sleep(delay))
    model = chain()
    alive = watch_activations(model)
    loss = forward(model, torch.randn(64, 32), disk)
    assert alive() == 2  # the last Linear's input and the last GELU's
    loss.backward()
    assert alive() == 0


def test_one_huge_region_still_saves_memory(disk, monkeypatch):
    slow_down(monkeypatch, "_write", lambda: time.sleep(0.001))
    model, counts = chain(depth=32), []
    alive = watch_activations(model)
    x = torch.randn(64, 32)
    with region(disk, model):
        for block in model:
            x = block(x)
            counts.append(alive())
    assert max(counts) <= 64 // 8 + 2


@pytest.mark.parametrize("one_region", [False, True])
def test_backward_reads_ahead_in_its_own_order_and_within_bounds(disk, monkeypatch, one_region):
    started, held, positions = [], [], {}
    original, original_write = disk_module._File.read, disk_module._File.write

    def write(self, data, stream):
        positions[self] = int(data.view(torch.float32)[0])
        original_write(self, data, stream)

    def read(self, data):
        started.append(positions[self])
        held.append(watch(data))
        original(self, data)

    monkeypatch.setattr(disk_module._File, "read", read)
    monkeypatch.setattr(disk_module._File, "write", write)
    groups = [range(32)] if one_region else [range(n, n + 2) for n in range(0, 32, 2)]
    parked = [item for group in groups for item in ship(disk, *(torch.full([1024], 1.0 * n) for n in group))]
    for position in reversed(range(32)):
        parked[position].get()  # all stay parked, as under retain_graph
        assert max(position - 1, 0) in started
        assert sum(memory() is not None for memory in held) <= 1 + 2 * 32 // 8
    assert started == list(reversed(range(32)))


def test_forward_runs_on_while_a_write_is_stuck(disk, monkeypatch):
    gate, opened_in_time = threading.Event(), []
    slow_down(monkeypatch, "_write", lambda: opened_in_time.append(gate.wait(10)))
    model = chain(depth=2)
    with region(disk, model):
        hidden = model[0](torch.randn(64, 32))
    with region(disk, model):
        hidden = model[1][0](hidden)
        gate.set()
    assert opened_in_time
    assert all(opened_in_time)


def test_a_change_during_the_write_never_gives_a_mixture(disk, monkeypatch):
    x = torch.zeros(1024)
    half_done, gate = threading.Event(), threading.Event()

    def torn_write(path, pieces):
        head = bytes(pieces[0][:2048].tolist())
        half_done.set()
        gate.wait(10)
        path.write_bytes(head + bytes(pieces[0][2048:].tolist()))

    monkeypatch.setattr(disk_module, "_write", torn_write)
    shipment = disk.open()
    parked = shipment.put(x)
    shipment.close()
    half_done.wait(10)
    x.add_(1)
    gate.set()
    del x
    disk.open().close()
    assert torch.equal(parked.get(), torch.ones(1024))


def test_a_copy_on_write_tensor_is_not_duplicated(disk):
    x = torch.ones(1024)
    lazy = torch._lazy_clone(x)
    parked = ship(disk, lazy)
    assert torch._C._data_address(lazy) == torch._C._data_address(x)
    del lazy
    assert torch.equal(parked[0].get(), x)


def test_the_profiler_sees_every_byte_freed(disk):
    """It sees the step's thread only, so any allocation or release in the background would unbalance it."""
    model, x = chain(), torch.randn(64, 32)
    with torch.profiler.profile(profile_memory=True) as profile:
        gradients(model, forward(model, x, disk))
        forward(model, x, disk)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert len(events) > 100
    assert sum(event.nbytes() for event in events) == 0


@pytest.mark.parametrize("ending", ["backward", "no backward", "error"])
def test_nothing_outlives_its_graph(disk, tmp_path, no_cycle_collector, ending):
    model = chain()
    alive = watch_activations(model)
    if ending == "error":
        model[5].register_forward_hook(lambda *_: 1 / 0)
    with offloaded_bytes() as account, contextlib.suppress(ZeroDivisionError):
        loss = forward(model, torch.randn(64, 32), disk)
        if ending == "backward":
            loss.backward()
        else:
            del loss
    assert account.peak["disk"] >= 10 * ACTIVATION
    assert (alive(), account.held["disk"], files(tmp_path)) == (0, 0, [])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_a_directory_of_its_own(disk, tmp_path, duplicate):
    first = ship(disk, torch.ones(1024))
    second = ship(duplicate(disk), torch.zeros(1024))
    assert len({path.parent for path in files(tmp_path)}) == 2
    assert all_equal([first[0].get(), second[0].get()], [torch.ones(1024), torch.zeros(1024)])


def test_fake_tensors_are_counted_and_freed_like_real_ones(tmp_path):
    def run():
        model = chain()
        alive = watch_activations(model)
        with offloaded_bytes() as account:
            loss = forward(model, torch.randn(64, 32), Offloader("disk", tmp_path))
            after_forward = alive()
            loss.backward()
        return after_forward, account.peak, account.held

    with FakeTensorMode():
        fake = run()
    assert list(tmp_path.iterdir()) == []
    assert fake == run() == (2, {"cpu": 0, "disk": 16 * ACTIVATION}, {"cpu": 0, "disk": 0})


@pytest.mark.parametrize(
    ("context", "host_bytes"), [(contextlib.nullcontext, 0), (standing_in_for_cuda, 4096)]
)
def test_fake_tensors_may_stand_for_cuda_ones(context, host_bytes):
    with FakeTensorMode(), context(), offloaded_bytes() as account:
        assert ship(Offloader("cpu"), torch.ones(1024))[0].get().shape == (1024,)
    assert account.peak["cpu"] == host_bytes


def test_nothing_comes_back_twice_when_an_op_reads_its_tensors_in_the_order_of_saving(disk, monkeypatch):
    reads = []
    slow_down(monkeypatch, "_read", lambda: reads.append(None))
    regions = [ship(disk, *(torch.randn(64, 32) for _ in range(8))) for _ in range(3)]
    while regions:
        parked = regions.pop()
        while parked:  # an op with two tensors, such as attention, reads the earlier one first
            later, earlier = parked.pop(), parked.pop()
            earlier.get(), later.get()
            del earlier, later
    assert len(reads) == 24


@pytest.mark.parametrize(("window", "expected"), [(ACTIVATION, 2), (ACTIVATION - 1, 1)])
def test_a_tensor_that_overfills_the_window_does_not_come_a_region_early(disk, monkeypatch, window, expected):
    monkeypatch.setattr("ckconf.runtime.offload.scheduler.WINDOW_MAX_BYTES", window)
    regions = [ship(disk, torch.randn(64, 32)) for _ in range(4)]
    regions[-2][0].get()
    assert sum(parked.storage.is_on_device for (parked,) in regions) == expected
