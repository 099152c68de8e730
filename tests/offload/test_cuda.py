"""Both stores on a CUDA device. Tests that need values or timing are for a real one."""

import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckconf.runtime.offload import Offloader, host, standing_in_for_cuda
from tests.offload.harness import all_equal, chain, forward, gradients, ship

pytestmark = pytest.mark.cuda

ROWS, WIDTH = 8192, 1024
ACTIVATION = ROWS * WIDTH * 4  # two pinned pieces


@pytest.fixture(params=["cpu", "disk"])
def offloader(request, tmp_path):
    return Offloader(request.param, tmp_path)


@pytest.fixture
def model():
    return chain(depth=12, width=WIDTH).cuda()


def batch():
    return torch.randn(ROWS, WIDTH, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("busy", ["compute", "outbound", "inbound"])
def test_gradients_are_exact_whichever_stream_lags(offloader, model, busy):
    x = batch()
    expected = gradients(model, forward(model, x))
    link = host.link_for(x.device)

    def stall(*_):
        with torch.cuda.stream(link.compute_stream() if busy == "compute" else getattr(link, busy)):
            torch.cuda._sleep(20_000_000)

    for block in model:
        block.register_forward_pre_hook(stall)
        block[0].weight.register_hook(stall)
    loss = forward(model, x, offloader)
    assert all_equal(gradients(model, loss, retain_graph=True), expected)
    assert all_equal(gradients(model, loss), expected)


@pytest.mark.gpu
def test_a_step_may_run_on_a_stream_of_its_own(offloader, model):
    x = batch()
    expected = gradients(model, forward(model, x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = gradients(model, forward(model, x, offloader))
    torch.cuda.synchronize()
    assert all_equal(result, expected)


def test_forward_leaves_one_region_on_the_device_and_nothing_once_dropped(offloader, model):
    x = batch()
    forward(model, x).backward()  # cuBLAS allocates its workspaces
    before = torch.cuda.memory_allocated()
    loss = forward(model, x, offloader)
    assert (torch.cuda.memory_allocated() - before) // ACTIVATION == 2
    del loss
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_the_host_never_waits_for_the_cpu_store(model):
    x, offloader = batch(), Offloader("cpu")
    gradients(model, forward(model, x, offloader))
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    gradients(model, forward(model, x, offloader))
    assert not slept.query()


def test_later_steps_reuse_the_pinned_buffers(model):
    x, offloader, allocations = batch(), Offloader("cpu"), []
    for _ in range(4):
        gradients(model, forward(model, x, offloader))
        torch.cuda.synchronize()
        allocations.append(torch.cuda.host_memory_stats()["num_host_alloc"])
    assert allocations[1] == allocations[3]


@pytest.mark.gpu
def test_layouts_are_restored(offloader):
    def views():
        x = torch.arange(2**18, device="cuda").view(8, 32, 32, 32)
        return [x.bfloat16().contiguous(memory_format=torch.channels_last), x[..., 3], x.float()[:, 1:, ::2]]

    for parked, expected in zip(ship(offloader, *views()), views(), strict=True):
        got = parked.get()
        assert (got.device, got.stride()) == (expected.device, expected.stride())
        assert torch.equal(got, expected)


def test_the_cpu_store_never_synchronizes_and_moves_each_byte_once(model, stub):
    x, offloader = batch(), Offloader("cpu")
    gradients(model, forward(model, x, offloader))
    with stub.counting() as counts:
        gradients(model, forward(model, x, offloader))
    # The batch and the last region's two tensors are still on the device when backward wants them.
    assert (counts.syncs, counts.to_host, counts.to_device) == (0, 24 * ACTIVATION, 21 * ACTIVATION)


@pytest.mark.parametrize("mib", [1.01, 8.01, 24.1])
def test_little_more_is_pinned_than_is_stored(mib):
    def pinned():
        torch.cuda.synchronize()
        return torch.cuda.host_memory_stats().get("active_bytes.allocated", 0)

    x = torch.empty(int(mib * 2**20), dtype=torch.uint8, device="cuda")
    before = pinned()
    ship(Offloader("cpu"), x)
    assert x.nbytes <= pinned() - before <= 1.07 * x.nbytes


class StorageLog(TorchDispatchMode):
    """The allocations and frees of storages of one size."""

    def __init__(self, nbytes):
        super().__init__()
        self.nbytes, self.events, self.seen = nbytes, [], weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        storage = result.untyped_storage() if isinstance(result, torch.Tensor) else None
        if storage is not None and storage.nbytes() == self.nbytes and storage not in self.seen:
            self.seen.add(storage)
            self.events.append("alloc")
            weakref.finalize(storage, self.events.append, "free_completed")
        return result


@pytest.mark.parametrize("kind", ["cpu", "disk"])
def test_fake_tensors_take_and_free_memory_in_the_allocators_order(kind, tmp_path):
    nbytes = 1000 * 32 * 4

    def step(device):
        model = chain().to(device) if device != "cpu" else chain()
        gradients(model, forward(model, torch.randn(1000, 32, device=device), Offloader(kind, tmp_path)))

    with FakeTensorMode(), standing_in_for_cuda(), StorageLog(nbytes) as log:
        step("cpu")
    torch.cuda.memory._record_memory_history(context=None)
    try:
        step("cuda")
        trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    finally:
        torch.cuda.memory._record_memory_history(None)
    events = [each for each in trace if each["size"] == nbytes and each["action"] != "free_requested"]
    assert len(events) > 80
    assert [each["action"] for each in events] == log.events
    assert {each["stream"] for each in events} == {torch.cuda.current_stream().cuda_stream}


ON_THE_SECOND_GPU = """
import os, sys, torch
from ckconf.runtime.offload import Offloader
from tests import cuda_stub
from tests.offload.harness import *

torch.cuda.set_device(1)
model, x = chain().to("cuda:1"), torch.randn(64, 32, device="cuda:1")
for kind in ("cpu", "disk"):
    gradients(model, forward(model, x, Offloader(kind, sys.argv[1])))
print(cuda_stub.contexts(), flush=True)
os._exit(0)  # Python's own exit can abort in autograd's thread, straight after a backward
"""


@pytest.mark.slow
@pytest.mark.cuda(devices=2)
def test_a_rank_gives_no_other_gpu_a_context(stub, tmp_path):
    command = [sys.executable, "-c", ON_THE_SECOND_GPU, tmp_path]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True) == "{1}\n"
