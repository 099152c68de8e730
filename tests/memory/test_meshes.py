"""`parallel=function` in one process. tests/distributed/test_meshes.py holds its figures to real ranks."""

from dataclasses import replace
from functools import partial
from operator import is_

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard

import ckconf
from ckconf._torch.sharding import defers_reduction, fake_world
from ckconf.planner.planning import Planner
from ckconf.supervision.training import Training
from tests.distributed.meshes import MESHES, MIXED, RANKS, job


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def small():
    model = nn.Sequential(
        *(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)) for _ in "abc")
    )
    return model, ckconf.Step(torch.ones(4, 32), lambda model, x: model(x).sum(), torch.optim.SGD)


def on_blocks(model, device="cuda", **options):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)


def test_a_function_written_for_a_cluster_runs_and_leaves_nothing_behind():
    def parallelize(model):
        on_blocks(model.to("cuda"))
        return model.to_empty(device="cuda")

    model, step = small()
    before = [(module, type(module), set(vars(module))) for module in model.modules()], model(step.batch)
    found = ckconf.estimate(model, step, target="h100", world_size=8, parallel=parallelize)
    assert found == ckconf.estimate(model, step, target="h100", world_size=8, parallel="fsdp")
    assert (found.parallel, found.world_size) == ("fsdp", 8)
    assert not dist.is_initialized()
    assert [(module, type(module), set(vars(module))) for module in model.modules()] == before[0]
    assert torch.equal(model(step.batch), before[1])


def test_a_function_that_fails_is_named_and_cleaned_up_after():
    def lopsided(model):
        on_blocks(model)
        init_device_mesh("cuda", (3, 3))

    model, step = small()
    with pytest.raises(ckconf.CkconfError, match=r"parallel: lopsided failed .* rank 0 of 4"):
        ckconf.estimate(model, step, world_size=4, parallel=lopsided)
    assert not dist.is_initialized() and type(model) is nn.Sequential


def test_a_sharded_model_is_estimated_as_it_is_or_for_other_ranks():
    options = {"mp_policy": MIXED, "reshard_after_forward": False}
    (plain, step), (sharded, _) = small(), small()
    with fake_world(2, torch.device("cpu")):
        on_blocks(sharded, **options)
        weights, group = list(sharded.parameters()), dist.group.WORLD
        for ranks in (2, 8):
            expected = ckconf.estimate(plain, step, world_size=ranks, parallel=partial(on_blocks, **options))
            assert ckconf.estimate(sharded, step, world_size=ranks) == expected
        assert dist.group.WORLD is group and all(map(is_, sharded.parameters(), weights))
        step.loss(sharded, step.batch).backward()
        assert all(each.grad.device_mesh.size() == 2 for each in weights)


def test_a_function_may_return_a_wrapper():
    model, step = small()
    by_function, by_name = (
        ckconf.estimate(model, step, world_size=4, parallel=each)
        for each in (nn.parallel.DistributedDataParallel, "ddp")
    )
    assert by_function.by_kind == by_name.by_kind and by_function.parallel == "ddp"


@pytest.mark.parametrize("depth", [3, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("hook", "kept", "sent"),
    [
        (default_hooks.allreduce_hook, 0, 0),
        (default_hooks.fp16_compress_hook, 0, 0.5),
        (powerSGD_hook.powerSGD_hook, 1, 2),
    ],
)
def test_ddps_communication_hooks_are_counted(hook, kept, sent, depth):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(depth)))
    step = ckconf.Step(torch.ones(1, 64), lambda model, x: model(x).sum(), torch.optim.SGD)
    with fake_world(2, torch.device("cpu")):
        replica = nn.parallel.DistributedDataParallel(model)
        plain = ckconf.estimate(replica, step)
        replica.register_comm_hook(powerSGD_hook.PowerSGDState(None) if kept else None, hook)
        found = ckconf.estimate(replica, step)
    assert found.resident_bytes - plain.resident_bytes == kept * weight_bytes(model)
    assert found.peak_bytes - plain.peak_bytes == pytest.approx((kept + sent) * weight_bytes(model), rel=0.05)
    assert ("assumed: DDP's hook" in str(found)) == bool(kept)


def test_fsdp_serves_a_loss_that_never_calls_the_model_itself():
    model, step = small()
    model.append(nn.Linear(32, 1))
    model.scale = nn.Parameter(torch.ones(()))
    step = replace(step, loss=lambda model, x: model[3](model[:3](x)).sum() * model.scale)
    found = ckconf.estimate(model, step, world_size=2, parallel="fsdp")
    assert found.resident_bytes - step.batch.nbytes == pytest.approx(weight_bytes(model) / 2, rel=0.01)


def test_fsdp_by_name_serves_weights_and_optimizers_that_torch_refuses():
    model, step = small()
    model[0][0].bfloat16()
    model[1][1].weight.data = model[1][1].weight.data.T
    step = replace(
        step, optimizer=torch.optim.Adafactor, autocast=torch.bfloat16, batch=step.batch.bfloat16()
    )
    found = ckconf.estimate(model, step, target="cuda", world_size=2, parallel="fsdp")
    assert found.by_kind["optimizer state"] and "plain shards" in " ".join(found.assumptions)
    assert not model[1][1].weight.is_contiguous()


def test_the_planner_knows_that_fsdp_frees_the_weights_that_autograd_saves():
    model, step = small()
    planner = Planner(model, step, target="cuda", world_size=8, parallel="fsdp")
    assert planner.chain.plain_peak_bytes == planner.plain_peak_bytes


def test_offloading_by_fsdp_is_said_to_be_left_out():
    model, step = small()
    where = {"world_size": 2, "parallel": lambda model: on_blocks(model, offload_policy=CPUOffloadPolicy())}
    assert "FSDP offloads" in " ".join(ckconf.estimate(model, step, target="cuda", **where).assumptions)


@pytest.mark.slow
def test_accumulating_without_sync_holds_whole_gradients():
    model, step = job("no_sync")
    where = {"world_size": RANKS, "parallel": MESHES["no_sync"]}
    held = ckconf.estimate(model, step, "full", **where)
    synced = ckconf.estimate(model, replace(step, no_sync=False), "full", **where)
    assert held.by_kind["gradients"] > 0.8 * weight_bytes(model) > 3 * synced.by_kind["gradients"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixed", "fsdp_tp"])
def test_a_plan_on_a_mesh_meets_its_budget(name):
    model, step = job(name)
    step = replace(step, batch=step.batch.repeat(8, 1))
    where = {"world_size": RANKS, "parallel": MESHES[name], "target": "cuda"}
    policy = ckconf.plan(model, step, "60%", **where)
    planned, plain = (ckconf.estimate(model, step, each, **where).peak_bytes for each in (policy, None))
    assert 0.45 < planned / plain <= 0.6


@pytest.mark.slow
def test_quantized_weights_are_sharded():
    from tests.memory.test_quantized import stack, step_of

    alone, sharded = (
        ckconf.estimate(stack("nf4", "meta"), step_of(2), **where)
        for where in ({}, {"world_size": 4, "parallel": "fsdp"})
    )
    assert sharded.resident_bytes == pytest.approx(alone.resident_bytes / 4, rel=0.2)


class Attending(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(*heads, is_causal=True)


@pytest.mark.slow
def test_context_parallelism_gathers_the_keys_and_values_of_every_rank():
    from torch.distributed.tensor.experimental import context_parallel

    def ring(model):
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        return context_parallel(mesh, buffers=[torch.arange(1024 * mesh.size())], buffer_seq_dims=[0])

    model = Attending(128, 384, device="meta", dtype=torch.bfloat16)
    step = ckconf.Step(torch.ones(1, 1024, 128).bfloat16(), lambda model, x: model(x).sum())
    few, many = (ckconf.estimate(model, step, target="cuda", world_size=n, parallel=ring) for n in (8, 16))
    assert many.peak_bytes - few.peak_bytes == pytest.approx(8 * 2 * step.batch.nbytes, rel=0.05)


@pytest.mark.cuda
def test_fsdp_on_a_gpu_takes_what_was_estimated_from_the_cpu():
    def parallelize(model):
        mesh = init_device_mesh("cuda", (RANKS,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MIXED)

    model, step = job("mixed")
    step = replace(step, batch=step.batch.repeat(32, 4))
    found = ckconf.estimate(model, step, "full", target="cuda", world_size=RANKS, parallel=parallelize)
    with fake_world(RANKS, torch.device("cuda")):
        parallelize(model)
        measured = ckconf.measure(model, replace(step, batch=step.batch.cuda()), "full")
    assert found.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.02)


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
def test_a_model_that_is_found_between_micro_batches_still_reduces_and_has_optimizer_state(switch):
    model, step = small()
    step = replace(step, optimizer=torch.optim.AdamW)
    with fake_world(4, torch.device("cpu")):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        synced = ckconf.estimate(model, step)
        local = ckconf.estimate(model, replace(step, accumulate=2, no_sync=True))
        getattr(model, switch)(False)
        found = ckconf.estimate(model, step)
        assert defers_reduction(model)
    assert found.by_kind["optimizer state"] == synced.by_kind["optimizer state"] >= weight_bytes(model)
    assert synced.peak_bytes <= found.peak_bytes <= local.peak_bytes
    assert found.peak_bytes == local.peak_bytes or switch == "set_requires_all_reduce"


def test_a_batch_that_ends_an_accumulation_is_estimated_as_one_that_begins_it():
    model, step = small()
    with fake_world(2, torch.device("cpu")):
        on_blocks(model, "cpu")
        training = Training(model)
        assert not training.completed(step).no_sync
        for is_synced in (False, True):
            model.set_requires_gradient_sync(is_synced)
            assert (training.completed(step).no_sync, training.completed(step).accumulate) == (True, 2)


def test_ddps_no_sync_changes_no_estimate():
    model, step = small()
    step = replace(step, optimizer=torch.optim.AdamW)
    with fake_world(2, torch.device("cpu")):
        model = nn.parallel.DistributedDataParallel(model, init_sync=False)
        expected = ckconf.estimate(model, step)
        with model.no_sync():
            assert ckconf.estimate(model, step) == expected


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused_as_the_wrapper_as_the_module_inside_and_as_another_model(use_orig_params):
    (model, step), plain = small(), small()[0]
    with fake_world(2, torch.device("cpu")):
        wrapper = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        for root, others in ((wrapper, []), (model, []), (plain, [wrapper])):
            with pytest.raises(ckconf.CkconfError, match="no estimate follows FSDP1"):
                ckconf.estimate(root, replace(step, others=others))
