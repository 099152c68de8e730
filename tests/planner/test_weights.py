"""Plans that offload weights and optimizer state."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import ckconf
from ckconf.planner.weights import Move
from ckconf.transform import assign

pytestmark = [
    pytest.mark.filterwarnings("error::ckconf.CkconfWarning"),
    pytest.mark.usefixtures("no_blas_workspace"),
]

WIDTH, DEPTH, MIB = 512, 12, 2**20
BLOCK = 4 * MIB


class Block(nn.Module):
    def __init__(self, trains):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.mlp.requires_grad_(trains)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def case(*, trains=False, rows=64, device="meta"):
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(*(Block(trains) for _ in range(DEPTH)))
    optimizer = torch.optim.AdamW if trains else None
    return model, ckconf.Step(torch.randn(rows, WIDTH), lambda m, x: m(x).sum(), optimizer=optimizer)


def planned(model, step, budget, **options):
    """Through its YAML, with the count of blocks that have each key."""
    policy = ckconf.load_policy(ckconf.plan(model, step, budget, target="rtx4090", **options).to_dict())
    assert not assign(model, policy).warnings
    assert ckconf.estimate(model, step, policy, target="rtx4090").peak_bytes <= budget
    specs = assign(model, policy).specs.values()
    counts = (
        sum(getattr(each, key) != "none" for each in specs)
        for key in ("offload_weights", "offload_optimizer")
    )
    return policy, *counts


def peak_with_one_fewer(model, step, policy, key):
    rulings = [each for each in assign(model, policy).placements if getattr(each.rule, key) != "none"]
    last = rulings[-1]
    back = replace(
        last.rule, name="back", select=None, match=ckconf.policy.Match(name=last.name), **{key: "none"}
    )
    return ckconf.estimate(
        model, step, replace(policy, rules=(*policy.rules, back)), target="rtx4090"
    ).peak_bytes


def test_weights_stay_where_anything_else_fits():
    policy, weights, optimizers = planned(*case(rows=512), DEPTH * BLOCK + 16 * MIB)
    assert policy.rules and (weights, optimizers) == (0, 0) and "offload_weights" not in policy.description


@pytest.mark.slow
def test_only_as_many_blocks_are_offloaded_as_the_budget_needs():
    model, step = case()
    counts = []
    for budget in (44 * MIB, 32 * MIB, 20 * MIB):
        policy, count, optimizers = planned(model, step, budget)
        assert "Nothing fits without `offload_weights`." in policy.description and not optimizers
        assert peak_with_one_fewer(model, step, policy, "offload_weights") > 0.98 * budget
        counts.append(count)
    assert 0 < counts[0] < counts[1] < counts[2] < DEPTH


@pytest.mark.slow
def test_the_optimizer_goes_before_trained_weights_do():
    model, step = case(trains=True)
    policy, weights, optimizers = planned(model, step, 140 * MIB)
    assert (
        weights == 0 < optimizers < DEPTH
        and "Nothing fits without `offload_optimizer`." in policy.description
    )
    assert peak_with_one_fewer(model, step, policy, "offload_optimizer") > 0.98 * 140 * MIB
    _, weights, optimizers = planned(model, step, 44 * MIB)
    assert 0 < weights < optimizers == DEPTH


def test_a_forbidden_key_is_named_when_nothing_fits():
    with pytest.raises(ckconf.BudgetError, match="not allowed offload_weights"):
        planned(*case(), 32 * MIB, offload_weights=False)
    with pytest.raises(ckconf.BudgetError, match="not allowed offload_optimizer"):
        planned(*case(trains=True), 140 * MIB, offload_optimizer="none")


@pytest.mark.slow
def test_given_a_store_a_plan_offloads_weights_to_recompute_less():
    model, step = case(rows=8192)
    budget = ckconf.estimate(model, step, target="rtx4090").peak_bytes - 2 * BLOCK
    policy, weights, _ = planned(model, step, budget, offload_weights="cpu")
    assert (
        weights
        and {rule.mode for rule in policy.rules} == {"none"}
        and "Nothing fits" not in policy.description
    )
    assert planned(model, step, budget)[1] == 0


def test_a_plan_for_a_cpu_uses_the_disk_and_trains_exactly(tmp_path):
    (model, step), (plain, _) = case(device="cpu"), case(device="cpu")
    policy = ckconf.plan(model, step, 32 * MIB)
    ckconf.apply(model, policy, step=step, offload_dir=tmp_path)
    assert ckconf.measure(model, step).peak_bytes <= 32 * MIB
    for each in model, plain:
        step.loss(each, step.batch).backward()
    assert torch.equal(model[0].norm.weight.grad, plain[0].norm.weight.grad)


def test_sharded_weights_are_left_to_their_owner():
    model, step = case()
    with pytest.raises(ckconf.BudgetError, match="No policy fits"):
        planned(model, step, 16 * MIB, parallel="fsdp", world_size=2)
    with pytest.raises(ckconf.CkconfError, match="CPUOffloadPolicy"):
        planned(model, step, 16 * MIB, parallel="fsdp", world_size=2, offload_weights="cpu")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offload_weights": "nvme"}, "offload_weights: 'nvme' is not one of"),
        ({"offload_optimizer": "disk"}, "offload_optimizer: 'disk' is not one of"),
        ({"offload_weights": "cpu"}, "offload_weights: on a CPU"),
        ({"offload_weights": "disk", "solver": "chen"}, "Leave out offload_weights"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ckconf.CkconfError, match=cause):
        ckconf.plan(*case(), "50%", **options)


RULES = {
    "all": {"match": {"role": "block"}, "select": {"first": 10}, "group": 3},
    "some": {"match": {"role": "block"}, "select": {"first": 3}, "mode": "selective"},
    "named": {"match": {"name": "9|10"}},
}


@pytest.mark.parametrize("count", range(1, 2 * DEPTH + 1, 3))
def test_giving_blocks_the_keys_changes_nothing_else(count):
    model, step = case()
    ladder = ckconf.planner.Planner(model, step, offload_weights="disk")._ladder
    keys = ("offload_optimizer", "offload_weights")
    ladder.moves = [Move((str(place),), key, "cpu", 1, 0) for key in keys for place in range(DEPTH)]
    before = ckconf.load_policy({"rules": RULES})
    after = assign(model, replace(before, rules=ladder.rules(before.rules, count)))
    assert not after.warnings
    old = assign(model, before).specs
    for place, block in enumerate(model):
        spec, first = after.specs.get(block), place - place % 3 * (3 <= place < 9)  # a group stays whole
        stores = [spec and getattr(spec, key) == "cpu" for key in keys]
        assert list(map(bool, stores)) == [first < count, first < count - DEPTH]
        assert (
            (spec.mode, spec.group) == (old[block].mode, old[block].group)
            if block in old
            else (not spec or spec.mode == "none")
        )


@pytest.mark.slow
def test_with_little_room_left_by_the_weights_the_plan_is_still_no_slower_than_full():
    model, step = case(rows=16384)
    full = ckconf.estimate(model, step, {"defaults": ["offload_weights"]}, target="rtx4090")
    policy, *_ = planned(model, step, int(1.04 * full.peak_bytes), offload_weights="cpu")
    assert ckconf.estimate(model, step, policy, target="rtx4090").recomputed_flops <= full.recomputed_flops
