"""Memory, copies and their order on a GPU or the stub."""

import gc

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.long_context import qlora, step_of
from ckconf.memory import build_optimizer, run_step
from tests.weights.support import Stack, away, batch, pager_of, policy, stack

pytestmark = pytest.mark.cuda

SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "vocab_size": 16000}


def allocated():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    ("in_nf4", "first", "store"),
    [(True, "chunked_loss", "cpu"), (False, "selective", "disk")],
)
def test_steps_have_no_race_hide_their_copies_and_meet_the_estimate(stub, in_nf4, first, store):
    from tests.cuda_stub.timeline import Timeline

    torch.ones(8, 8, device="cuda", requires_grad=True).matmul(
        torch.ones(8, 8, device="cuda")
    ).sum().backward()
    start, rules = allocated(), policy(store, first)
    model, step = qlora("cuda", 5, rank=4, in_nf4=in_nf4, **SMALL), step_of(4096, "cuda")
    whole = allocated() - start
    ckconf.apply(model, rules)
    assert allocated() - start < 0.03 * whole
    optimizer = build_optimizer(model, step)
    for _ in range(2):
        run_step(model, step, optimizer)
    allocated()
    with Timeline("rtx4090") as timeline:
        run_step(model, step, optimizer)
    peak = torch.cuda.max_memory_allocated() - start
    assert timeline.races == [] and timeline.copy_seconds["in"] > 0
    assert timeline.seconds < 1.05 * timeline.kernel_seconds
    assert pager_of(model).store.pinned_bytes <= 1.05 * pager_of(model).nbytes
    on_device = ckconf.estimate(model, step).peak_bytes
    assert on_device == pytest.approx(
        peak, abs=0.02 * peak + min(start, 2**26)
    )  # cuBLAS may have had its workspace
    card = {(8, 0): "a100-80gb", (8, 9): "rtx4090", (9, 0): "h100"}[torch.cuda.get_device_capability()]
    unloaded = qlora("meta", 5, rank=4, in_nf4=in_nf4, **SMALL)
    assert ckconf.estimate(unloaded, step_of(4096), rules, target=card).peak_bytes == pytest.approx(
        on_device, rel=0.02
    )


def test_a_model_that_moves_to_the_device_after_apply_never_needs_room_there():
    model = stack()
    handle = ckconf.apply(model, policy("cpu"))
    start = allocated()
    model.cuda()
    assert torch.cuda.max_memory_allocated() - start < pager_of(model).nbytes / 4
    assert (
        all(each.is_cuda for each in model.parameters()) and model.head.weight.part.home.bytes().is_pinned()
    )
    model(batch("cuda")).backward()
    handle.remove()
    assert not away(model) and all(each.is_cuda for each in model.parameters())


def test_a_4_bit_layer_is_quantized_as_it_moves_and_stays_offloaded():
    bnb = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(*(bnb.nn.Linear4bit(1024, 1024, bias=False) for _ in range(8)))
    ckconf.apply(model, {"rules": {"all": {"match": {"name": r"\d"}, "offload_weights": "cpu"}}})
    start = allocated()
    model.cuda().cuda()
    assert allocated() - start < 2**17 and pager_of(model).nbytes == 8 * (2**19 + 2**14)
    model(torch.ones(4, 1024, device="cuda", requires_grad=True)).sum().backward()


def test_saving_takes_none_of_the_devices_memory(tmp_path):
    model = Stack().cuda()
    ckconf.apply(model, policy("cpu"))
    start = allocated()
    state = {name: each.cpu() for name, each in model.state_dict().items() if each.ndim > 1}
    assert torch.cuda.max_memory_allocated() == start and all(each.is_cpu for each in state.values())


@pytest.mark.gpu
@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_gradients_are_those_without_the_policy(store):
    found = []
    for rules in (None, policy(store)):
        ckconf.apply(model := stack().cuda(), rules)
        for _ in range(4):
            model(batch("cuda")).backward()
        found.append([each.grad for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(*found)
