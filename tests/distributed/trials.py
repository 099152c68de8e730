"""`estimate`, `measure` and `verify` amid real training. Each rank runs every check, which asserts."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ckconf
from ckconf.supervision.planning import Planning
from tests.integrations.test_loops import ended, supervised

TILED = {"rules": {"blocks": {"match": {"name": r"\d"}, "mode": "tiled", "rows": 16}}}


def net():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(32, 512))


def sharded(mesh, **options):
    model = net()
    for module in (*model[:2], model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def loss(model, batch):
    return model(batch).float().square().mean()


def step(function=loss, seed=0):
    generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
    return ckconf.Step(torch.randn(64, 32, generator=generator), function)


def exchanged(has_root):
    """What each collective gives this rank, where all ranks send the same."""
    group, sent = dist.group.WORLD, torch.tensor([2, 3, 5, 7])
    found = []

    def fill(collective, size, *args, **kwargs):
        collective(buffer := torch.zeros(size, dtype=torch.long), *args, **kwargs)
        found.append(buffer.tolist())

    fill(dist.all_gather_into_tensor, 8, sent)
    fill(lambda out: dist.all_gather(list(out.chunk(2)), sent), 8)
    fill(dist.reduce_scatter_tensor, 2, sent)
    fill(dist.reduce_scatter, 2, list(sent.chunk(2)))
    fill(dist.all_to_all_single, 4, sent)
    fill(dist.all_to_all_single, count := 2 + 4 * dist.get_rank(), sent, [count // 2] * 2, [1, 3])
    for how in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
        fill(lambda out, how: dist.all_reduce(out.copy_(sent)[1:], how), 4, how)
    found.append(functional.all_reduce(sent, "sum", group).tolist())
    found.append(functional.all_gather_tensor(sent, 0, group).tolist())
    dist.all_gather_object(objects := [None, None], {"rows": 9, "sent": sent})
    objects = [(each["rows"], each["sent"].tolist()) for each in objects]
    dist.gather_object("text", texts := [None, None] if has_root else None)
    dist.monitored_barrier()
    return [*found, objects, texts]


def an_estimate_reads_what_collectives_really_give(mesh):
    real = exchanged(dist.get_rank() == 0)

    def reading(model, batch):
        assert exchanged(dist.get_rank() == 0) == real
        return loss(model, batch)

    assert "every rank sends what this one does" in str(ckconf.estimate(net(), step(reading)))


def an_estimate_refuses_a_size_that_only_another_rank_knows(mesh):
    def sized(receive, model, batch):
        receive(size := torch.tensor([8]))
        return loss(model, batch[: int(size)])

    rank = dist.get_rank()
    for receive in (dist.broadcast, dist.recv, dist.scatter):
        with pytest.raises(ckconf.CkconfError, match="another rank"):
            ckconf.estimate(net(), step(partial(sized, partial(receive, src=1 - rank))))
    ckconf.estimate(net(), step(partial(sized, partial(dist.broadcast, src=rank))))


def trials_refuse_fsdp1_inside_and_out(mesh):
    model = fsdp.FullyShardedDataParallel(net(), device_id=torch.device("cpu"))
    for call in (ckconf.measure, ckconf.verify):
        for each in (model, model.module):
            with pytest.raises(ckconf.CkconfError, match="do not follow FSDP1"):
                call(each, step(), "full")


def _assert_unnoticed(scenario):
    """`scenario` trains a model, and calls its argument on it at some point."""

    def gradients(call):
        model = scenario(call)
        return [getattr(each.grad, "_local_tensor", each.grad) for each in model.parameters()]

    def both(model):
        ckconf.measure(model, step(seed=9), "full")
        assert ckconf.verify(model, step(seed=9), "full")

    torch.testing.assert_close(gradients(both), gradients(lambda model: None), rtol=0, atol=0)


def trials_go_unnoticed_by_fsdp2_after_evaluation_and_amid_accumulation(mesh):
    def scenario(call):
        model = sharded(mesh)
        model.set_requires_gradient_sync(False)
        loss(model, step().batch).backward()
        model.set_requires_gradient_sync(True)
        with torch.no_grad():
            model(step().batch)
        call(model)
        loss(model, step(seed=1).batch).backward()
        return model

    _assert_unnoticed(scenario)


def trials_go_unnoticed_by_ddp(mesh):
    def scenario(at, flag, call):
        model = DistributedDataParallel(net(), **{flag: True})
        for index in range(3):
            if index == at:
                call(model)
            loss(model, step(seed=index).batch).backward()
        return model

    _assert_unnoticed(partial(scenario, 0, "static_graph"))
    _assert_unnoticed(partial(scenario, 2, "gradient_as_bucket_view"))


def verify_fails_on_all_ranks_if_on_one(mesh):
    model, rank = DistributedDataParallel(net()), dist.get_rank()
    not_finite = step(lambda model, batch: loss(model, batch) + (float("nan") if rank else 0))
    assert "not finite" in ckconf.verify(model, not_finite, "full").failure

    def noticing(model, batch):
        return loss(model, batch) + rank * ("forward" in vars(model.module[0]))

    assert [each.kind for each in ckconf.verify(model, step(noticing), "full").differences] == ["loss"]


def verify_allows_for_the_dtype_that_fsdp2_computes_in(mesh):
    model = sharded(mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    result = ckconf.verify(model, step(), TILED)
    assert result.ok and result.allowed == ("rounding",), result


def shards_are_seen_behind_weights_that_stay_gathered(mesh):
    model = sharded(mesh)
    model.set_reshard_after_backward(False)
    whole = sum(each.nbytes for each in net().parameters())
    assert ckconf.measure(model, step()).resident_bytes >= 1.5 * whole
    assert ckconf.verify(model, step(), TILED).allowed == ("rounding",)


def parts_that_stay_gathered_in_accumulation_are_replayed(mesh):
    def gradients(policy):
        model = net()
        ckconf.apply(model, policy)
        for module in (model[0][0], model[0][2], model[1][0], model[1][2], model[0], model):
            fsdp.fully_shard(module, mesh=mesh)
        for seed, is_last in enumerate((False, False, True) * 2):
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
            loss(model, step(seed=seed).batch).backward()
        return torch.cat([each.grad.to_local().flatten() for each in model.parameters()])

    assert torch.equal(gradients({"rules": {"blocks": {"match": {"name": "[01]"}}}}), gradients("none"))


class Synchronised(nn.Module):
    def __init__(self, communicates):
        super().__init__()
        self.up, self.down, self.communicates = nn.Linear(32, 256), nn.Linear(256, 32), communicates

    def forward(self, x):
        hidden = self.up(x)
        if self.communicates:
            dist.all_reduce(mean := hidden.detach().mean(0))
            hidden = hidden - mean
        return x + self.down(nn.functional.gelu(hidden))


class Repeating(nn.Module):
    """Its memory depends on an argument that is no tensor."""

    def __init__(self, communicates=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Synchronised(communicates) for _ in range(4)))
        self.register_buffer("count", torch.zeros(1))  # which DDP broadcasts

    def forward(self, x, times=1):
        dist.all_reduce(torch.ones(1))  # no plan runs the model's own forward again
        return self.blocks(x.repeat(times, 1)).square().mean()


def planned(model, budget, optimizer=None):
    """A supervisor as under `ckconf run budget=`, its planning, and a function that takes a step."""
    model, optimizer = DistributedDataParallel(model), optimizer or torch.optim.SGD(model.parameters())
    planning = Planning(budget, options={"tiling": False, "offload": "none"})

    def train(rows, times=1):
        model(torch.ones(rows, 32), times).backward()
        optimizer.step()
        optimizer.zero_grad()

    return supervised([model], [optimizer], planning=planning), planning, train


def the_first_plan_and_a_share_are_of_the_rank_that_needs_most(mesh):
    largest = ckconf.Step(torch.ones(64, 32), lambda model, batch: model(batch, 16))
    peak = ckconf.estimate(DistributedDataParallel(Repeating()), largest).peak_bytes
    supervisor, planning, train = planned(Repeating(), "70%")
    train(*((128, 1), (64, 16))[dist.get_rank()])
    dist.all_gather_object(policies := [None, None], supervisor.record.policy)
    ended(supervisor)
    assert planning.budget == pytest.approx(0.7 * peak, rel=0.01) and planning.count == 1
    assert policies[0] == policies[1] and policies[0].rules


def a_rank_plans_again_alone_unless_forward_communicates(mesh):
    supervisor, planning, train = planned(Repeating(), "7MiB")
    train(64)
    train(1024 if dist.get_rank() else 64)
    ended(supervisor)
    assert planning.count == 1 + dist.get_rank()

    supervisor, planning, train = planned(Repeating(communicates=True), "7MiB")
    train(64)
    with pytest.raises(ckconf.BudgetError, match="all keep the plan"):
        train(1024)


def a_rank_counts_its_own_share_of_a_zero_redundancy_optimizer(mesh):
    model = Repeating()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    supervisor, _, train = planned(model, "7MiB", optimizer)
    train(64)
    ended(supervisor)
    share = sum(each.nbytes for state in optimizer.optim.state.values() for each in state.values())
    assert supervisor.record.first.estimate.by_kind["optimizer state"] == share
    assert supervisor.training.optimizer_bytes == share


CHECKS = {
    check.__name__: check
    for check in (
        an_estimate_reads_what_collectives_really_give,
        an_estimate_refuses_a_size_that_only_another_rank_knows,
        trials_refuse_fsdp1_inside_and_out,
        trials_go_unnoticed_by_fsdp2_after_evaluation_and_amid_accumulation,
        trials_go_unnoticed_by_ddp,
        parts_that_stay_gathered_in_accumulation_are_replayed,
        verify_fails_on_all_ranks_if_on_one,
        verify_allows_for_the_dtype_that_fsdp2_computes_in,
        shards_are_seen_behind_weights_that_stay_gathered,
        the_first_plan_and_a_share_are_of_the_rank_that_needs_most,
        a_rank_plans_again_alone_unless_forward_communicates,
        a_rank_counts_its_own_share_of_a_zero_redundancy_optimizer,
    )
}
