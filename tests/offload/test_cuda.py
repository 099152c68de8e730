"""Both stores on a real GPU."""

import pytest
import torch

from ckconf.runtime.offload import Offloader, host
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
    gradients(model, forward(model, x))  # cuBLAS allocates its workspace
    before = torch.cuda.memory_allocated()
    loss = forward(model, x, offloader)
    assert (torch.cuda.memory_allocated() - before) // ACTIVATION == 2
    del loss
    assert torch.cuda.memory_allocated() == before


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


def test_layouts_are_restored(offloader):
    def views():
        x = torch.arange(2**18, device="cuda").view(8, 32, 32, 32)
        return [x.bfloat16().contiguous(memory_format=torch.channels_last), x[..., 3], x.float()[:, 1:, ::2]]

    for parked, expected in zip(ship(offloader, *views()), views(), strict=True):
        got = parked.get()
        assert (got.device, got.stride()) == (expected.device, expected.stride())
        assert torch.equal(got, expected)
