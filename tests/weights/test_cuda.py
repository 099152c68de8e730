"""Memory, copies and their order on a GPU or the stub."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.long_context import qlora, step_of
from benchmarks.weights import llama
from ckconf.graph.ops import facts_of
from ckconf.memory import build_optimizer, run_step
from ckconf.memory.away import weights_away
from ckconf.runtime import regions
from ckconf.runtime.residency.offloaded import room
from ckconf.runtime.residency.offloaded.host_ops import suits_host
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
    assert ckconf.measure(model, step).peak_bytes == pytest.approx(on_device, rel=0.02)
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


def tuned(device, dtype=torch.bfloat16):
    return llama(device, 4, **SMALL | {"vocab_size": 4000}).to(dtype)


@pytest.mark.parametrize(
    ("defaults", "dtype", "options", "accumulate"),
    [
        (["chunked_loss", "offload_weights"], torch.bfloat16, {"fused": True}, 2),
        (["offload_weights"], torch.float32, {}, 1),
        ([], torch.bfloat16, {}, 1),
    ],
)
def test_full_fine_tuning_has_no_race_and_meets_the_estimate(stub, defaults, dtype, options, accumulate):
    from tests.cuda_stub.timeline import Timeline

    ones = torch.ones(8, 8, device="cuda", requires_grad=True)
    (ones @ ones).sum().backward()
    start, rules = allocated(), {"defaults": [*defaults, "offload_optimizer"]}
    options = {
        "optimizer": partial(torch.optim.AdamW, **options),
        "accumulate": accumulate,
        "max_grad_norm": 1,
    }
    model, step = tuned("cuda", dtype), replace(step_of(512, "cuda"), **options)
    ckconf.apply(model, rules)
    optimizer = build_optimizer(model, step)
    allocated()
    for _ in range(2):
        run_step(model, step, optimizer)
    with Timeline("rtx4090") as timeline:
        run_step(model, step, optimizer)
    # At this size, the ends of blocks that the allocator does not split off are 2% themselves.
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - start
    assert timeline.races == []
    guess = ckconf.estimate(model, step)
    assert guess.peak_bytes == pytest.approx(peak, rel=0.02)
    assert guess.host_bytes >= weights_away(regions(model))["cpu"] > 0.95 * guess.host_bytes
    card = {(8, 0): "a100-80gb", (8, 9): "rtx4090", (9, 0): "h100"}[torch.cuda.get_device_capability()]
    unloaded = ckconf.estimate(tuned("meta", dtype), replace(step_of(512), **options), rules, target=card)
    assert unloaded.peak_bytes == pytest.approx(guess.peak_bytes, rel=0.02)


@pytest.mark.parametrize("fused", [True, False])
def test_a_trained_model_moves_to_the_device_scales_its_loss_and_resumes_without_room_there(fused):
    model = stack().requires_grad_(True)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler()
    ckconf.apply(model, {"defaults": ["offload_weights", "offload_optimizer"]})
    model.cuda()
    for _ in range(2):
        with torch.autocast("cuda"):
            loss = model(batch("cuda"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    saved = {
        key: {name: torch.zeros(each.shape) for name, each in state.items()}
        for key, state in optimizer.state_dict()["state"].items()
    }
    start = allocated()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
    assert torch.cuda.max_memory_allocated() - start < pager_of(model).nbytes
    assert optimizer.state[model.head.weight]["exp_avg"].is_cuda and model.head.weight.grad.is_cuda
    model.cpu()(batch()).backward()  # as Lightning leaves a model
    assert model.head.weight.grad.is_cpu


def test_an_8_bit_optimizer_gets_one_tensor_at_a_time_on_the_device():
    bnb = pytest.importorskip("bitsandbytes")
    ckconf.apply(model := tuned("cuda"), {"defaults": ["offload_weights", "offload_optimizer"]})
    optimizer, step = bnb.optim.AdamW8bit(model.parameters()), step_of(16, "cuda")
    run_step(model, step, None)
    start = allocated()
    for _ in range(2):
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - start < pager_of(model).nbytes
    assert (
        allocated() - start < pager_of(model).nbytes / 3
        and optimizer.state[model.lm_head.weight]["state1"].is_cuda
    )


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("first", ["full", "offload_weights"])
def test_training_on_the_host_is_that_on_the_device(first, fused):
    found = []
    for rules in (None, {"defaults": [first, "offload_optimizer"]}):
        ckconf.apply(model := stack().requires_grad_(True).cuda(), rules)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, fused=fused)
        scaler = torch.amp.GradScaler()
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(2):
                torch.cuda._sleep(10**7)  # so that the host runs ahead of the copies
                scaler.scale(model(batch("cuda"))).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        found.append([each.detach().clone() for each in model.parameters()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_the_pinned_memory_of_a_deleted_model_is_room_for_the_next(monkeypatch):
    def held():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    ckconf.apply(model := stack().cuda(), policy("cpu"))
    del model
    gc.collect()
    torch.cuda.synchronize()
    limit = held()
    monkeypatch.setattr(room, "available_host_bytes", lambda: limit - held())
    ckconf.apply(model := stack().cuda(), policy("cpu"))
    assert away(model) and held() <= limit


def test_a_fused_update_with_moments_of_another_dtype_runs_on_the_device():
    model = stack(depth=2).requires_grad_().cuda()
    ckconf.apply(model, "offload_optimizer")
    weight = model.head.weight
    moments = [torch.zeros_like(weight, dtype=torch.bfloat16) for _ in range(2)]
    model(batch("cuda")).backward()
    lists = [weight], [weight.grad], moments[:1], moments[1:]
    facts, operands = facts_of(torch.ops.aten._fused_adamw_.default), [each for (each,) in lists]
    assert not suits_host(facts, lists, {}, operands) and suits_host(facts, lists, {}, operands[:2])


def test_weights_that_are_cast_around_each_call_leave_no_copies_on_the_device():
    def cast(dtype, layer, *_):
        layer.to(dtype)

    x = torch.ones(4, 512, device="cuda", requires_grad=True)
    allocated()
    nn.functional.linear(x, x, x[0, :4]).sum().backward()
    workspace = torch.cuda.max_memory_allocated() - (start := allocated())  # cuBLAS's, where it is not kept
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(64)))
    model.requires_grad_(False).to("cuda", torch.float16)
    whole = allocated() - start
    for block in model:
        block[0].register_forward_pre_hook(partial(cast, torch.float32))
        block[0].register_forward_hook(partial(cast, torch.float16))
    ckconf.apply(
        model, {"rules": {"blocks": {"match": {"role": "block"}, "offload_weights": "cpu", "mode": "full"}}}
    )
    allocated()
    for _ in range(2):
        model(x).sum().backward()
    assert torch.cuda.max_memory_allocated() - start - workspace < whole / 2


def test_copies_that_do_not_block_have_no_race_with_the_host(stub, stub_reads):
    from tests.cuda_stub.timeline import Timeline

    model = stack(depth=2).requires_grad_(True).cuda()
    pairs = [(each, each.detach().clone()) for each in model.parameters() if each.ndim > 1]
    pinned = torch.empty(pairs[0][0].shape, pin_memory=True)
    ckconf.apply(model, {"defaults": ["offload_weights", "offload_optimizer"]})
    optimizer = torch.optim.SGD(model.parameters())
    model(batch("cuda")).backward()
    optimizer.step()
    torch.cuda.synchronize()
    with Timeline("h100") as timeline:
        for weight, spare in pairs:
            weight.data.copy_(spare, non_blocking=True)
            weight.data.to("cpu", non_blocking=True)
            spare.copy_(weight.grad, non_blocking=True)
            weight.grad.zero_()
        pinned.copy_(pairs[0][1], non_blocking=True)
        pairs[0][0].data.copy_(pinned, non_blocking=True)
    stub_reads.clear()  # no value is looked at
    assert not timeline.races
