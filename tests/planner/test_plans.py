import copy
import re
import warnings

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import assert_same
from ckconf.planner import Planner
from ckconf.policy import Policy, Validate
from tests import zoo
from tests.blocks import Block
from tests.integrations.peaks import peak_of
from tests.planner.models import AWKWARD, WIDTH, penalised_loss, stack
from tests.transform.training import runs_of, train

pytestmark = pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
QUICK = ("unequal", "shared blocks")


def step_of(case, **options):
    return ckconf.Step(case.batch, case.loss, **options)


def halfway(planner):
    return (planner.plain_peak_bytes + planner.smallest().estimate.peak_bytes) // 2


def allocator_peak(case):
    """Of a step after the regions' first two, by the profiler."""

    def step():
        case.loss(case.model, case.batch).backward()
        case.model.zero_grad()

    step(), step()
    batch = case.batch.values() if isinstance(case.batch, dict) else case.batch
    held = [*case.model.parameters(), *case.model.buffers(), *batch]
    return peak_of(step)[1] + sum(storage.nbytes() for storage in {each.untyped_storage() for each in held})


def check_plans(case):
    planner = Planner(case.model, step_of(case))
    least = planner.smallest()
    assert least.peak_with_margin < planner.plain_peak_bytes
    expected = train(copy.deepcopy(case), steps=3)
    for budget in (max(halfway(planner), least.peak_with_margin), least.peak_with_margin):
        policy = ckconf.load_policy(planner.plan(budget).policy.to_dict())
        planned = copy.deepcopy(case)
        ckconf.apply(planned.model, policy, step=step_of(planned))
        assert_same(train(planned, steps=3), expected)
        assert allocator_peak(planned) <= budget
    return least.estimate.peak_bytes


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in AWKWARD]
)
def test_a_plan_fits_and_is_exact_whatever_the_data_flow(name):
    check_plans(AWKWARD[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5", "mixtral", "resnet50", "unet"])
def test_real_architectures_fit_and_reach_below_every_built_in_policy(name):
    case = zoo.build(name)
    least = check_plans(case)
    for policy in ("full", "selective", "sqrt", "nested"):
        assert least <= ckconf.estimate(case.model, step_of(case), policy).peak_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*own checkpointing")
def test_a_cache_and_the_models_own_checkpointing_do_not_mislead_it():
    cached = zoo.build("llama", use_cache=True)
    check_plans(cached)
    case = zoo.build("llama")
    budget = halfway(Planner(case.model, step_of(case)))
    expected = ckconf.plan(case.model, step_of(case), budget).rules
    case.model.gradient_checkpointing_enable()
    assert ckconf.plan(case.model, step_of(case), budget).rules == expected
    assert case.model.is_gradient_checkpointing


@pytest.mark.parametrize("budget", ["100%", "1GiB"])
def test_a_model_that_fits_recomputes_nothing(budget):
    case = stack([64] * 4)
    policy = ckconf.plan(case.model, step_of(case), budget)
    assert policy.rules == ()
    assert "fits as it is" in policy.description
    ckconf.apply(case.model, policy, step=step_of(case))
    assert runs_of(case.model[0].up, case) == 1


def test_a_loose_budget_repeats_no_matmul_and_a_tighter_one_never_costs_less():
    case = zoo.build("gpt", width=512, seq_len=512, layers=6)
    planner = Planner(case.model, step_of(case))
    assert planner.plan(int(0.9 * planner.plain_peak_bytes)).estimate.recomputed_flops == 0
    peaks, times = zip(*planner.curve(), strict=True)
    assert (peaks[0], times[0]) == (planner.plain_peak_bytes, 0)
    assert len(peaks) > 5
    assert list(peaks) == sorted(peaks, reverse=True)
    assert peaks[-1] == pytest.approx(planner.smallest().estimate.peak_bytes, rel=0.01)
    assert times[-1] > times[len(times) // 2] > times[1]


def test_the_policy_says_what_it_is_for_and_survives_a_file(tmp_path):
    case = stack([64] * 6)
    step = step_of(case, optimizer=torch.optim.AdamW, autocast=torch.bfloat16, accumulate=3)
    plain = ckconf.estimate(case.model, step).peak_bytes
    policy = ckconf.plan(case.model, step, "80%", reserve="10KiB")
    assert policy.validate == Validate(budget=int(0.8 * plain), reserve=10240)
    assert ckconf.estimate(case.model, step, policy).peak_bytes + 10240 < 0.8 * plain
    for word in ("Sequential on cpu", "256x16", "3 batches", "bfloat16", "AdamW", "margin"):
        assert word in policy.description
    (tmp_path / "plan.yaml").write_text(policy.to_yaml())
    assert ckconf.load_policy(tmp_path / "plan.yaml") == policy


def test_out_of_reach_names_the_least_peak_which_can_then_be_had():
    case = stack([64] * 4)
    with pytest.raises(ckconf.BudgetError, match=r"least peak .* held by .*activations") as refusal:
        ckconf.plan(case.model, step_of(case), "1%")
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    with pytest.warns(ckconf.CkconfWarning, match="less than the margin"):
        policy = ckconf.plan(case.model, step_of(case), least)
    assert ckconf.estimate(case.model, step_of(case), policy).peak_bytes == least
    with pytest.raises(ckconf.BudgetError):
        ckconf.plan(case.model, step_of(case), least - 1)


def test_a_peak_in_the_optimizer_is_named():
    case = stack([4096] * 2)._replace(batch=tuple(torch.randn(2, 1, WIDTH)))
    with pytest.raises(ckconf.BudgetError, match="in optimizer"):
        ckconf.plan(case.model, step_of(case, optimizer=torch.optim.AdamW), "90%")


def test_a_model_with_no_chain_is_planned_or_refused():
    case = stack([])._replace(model=nn.Linear(WIDTH, WIDTH))
    for solver in ("optimal", "chen"):
        assert ckconf.plan(case.model, step_of(case), "100%", solver=solver).rules == ()
        with pytest.raises(ckconf.BudgetError):
            ckconf.plan(case.model, step_of(case), "90%", solver=solver)
    assert Planner(case.model, step_of(case)).curve() == []


@pytest.mark.parametrize(
    "case", [stack([])._replace(model=Block(hidden=256)), stack([64] * 4)._replace(loss=penalised_loss)]
)
def test_where_little_can_be_done_the_least_peak_is_no_worse_than_the_plain_one(case):
    planner = Planner(case.model, step_of(case))
    least = planner.smallest()
    assert least.estimate.peak_bytes <= planner.plain_peak_bytes
    assert ckconf.verify(case.model, step_of(case), least.policy).ok


def test_planning_leaves_the_model_its_policy_and_the_random_state_alone():
    case = stack([64] * 4, dropout=0.1)
    expected = ckconf.plan(case.model, step_of(case), "70%")
    ckconf.apply(case.model, "full")
    state, weights = torch.get_rng_state(), copy.deepcopy(case.model.state_dict())
    assert ckconf.plan(case.model, step_of(case), "70%") == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(case.model.state_dict(), weights)
    assert all(parameter.grad is None for parameter in case.model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in case.model.modules())
    assert runs_of(case.model[0].up, case) == 2


@pytest.mark.parametrize("parallel", [None, "ddp", "fsdp"])
@pytest.mark.usefixtures("no_blas_workspace")
def test_a_meta_model_is_planned_for_gpus(parallel):
    case = stack([64] * 6, dropout=0.1)
    options = {"target": "cuda", "world_size": 4 if parallel else 1, "parallel": parallel}
    policy = ckconf.plan(copy.deepcopy(case.model).to("meta"), step_of(case), "60%", **options)
    assert policy == ckconf.plan(case.model, step_of(case), "60%", **options)
    planned, plain = (ckconf.estimate(case.model, step_of(case), p, **options) for p in (policy, Policy()))
    assert 0.5 < planned.peak_bytes / plain.peak_bytes < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(("offload", "target"), [("disk", "cpu"), ("cpu", "cuda")])
def test_offload_is_used_only_where_needed_and_then_reaches_lower(offload, target):
    case = stack([16] * 24)._replace(batch=tuple(torch.randn(2, 8192, WIDTH)))
    without = Planner(case.model, step_of(case), target=target).smallest()
    assert all(rule.offload == "none" for rule in without.policy.rules)
    budget = without.estimate.peak_bytes - 1
    with warnings.catch_warnings(action="ignore"):
        policy = ckconf.plan(case.model, step_of(case), budget, target=target, tiling=False)
    assert "Nothing fits without offloading" in policy.description
    assert any(rule.offload == offload for rule in policy.rules)
    assert ckconf.estimate(case.model, step_of(case), policy, target=target).peak_bytes <= budget


@pytest.mark.slow
def test_a_gpu_never_repeats_the_choice_of_experts():
    case = zoo.build("mixtral")
    planner = Planner(case.model, step_of(case), target="cuda")
    rules = planner.plan(halfway(planner)).policy.rules
    assert rules
    for rule in rules:
        if rule.match.role == "block":
            assert "aten::topk" in {op for entry in rule.keep for op in entry.ops}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "12"}, "budget: 12 has no unit"),
        ({"budget": 0.5}, "budget: .* write '50%'"),
        ({"budget": -1}, "budget: .* negative"),
        ({"budget": None}, "budget: 'None' is not a size"),
        ({"budget": "50%", "reserve": "much"}, "reserve: 'much' is not a size"),
        ({"budget": "50%", "solver": "milp"}, "solver: 'milp' is not one of"),
        ({"budget": "50%", "offload": "nvme"}, "offload: 'nvme' is not one of"),
        ({"budget": "50%", "offload": "cpu"}, "on a CPU, `cpu` moves nothing"),
        ({"budget": "50%", "offload": "disk", "solver": "chen"}, "only recomputes"),
        ({"budget": "1MiB", "reserve": "2MiB"}, "less the reserve of 2.00 MiB"),
    ],
)
def test_bad_arguments_are_named(options, message):
    case = stack([64] * 2)
    with pytest.raises(ckconf.CkconfError, match=message):
        ckconf.plan(case.model, step_of(case), **options)


def test_attention_that_calls_none_of_its_layers_can_be_nested():
    case = AWKWARD["torch encoder"]()
    stage = Planner(case.model, step_of(case)).chain.stages[0]
    assert [part.name for part in stage.outline.parts] == ["self_attn"]


def test_a_step_that_calls_a_metric_is_planned_for():
    torchmetrics = pytest.importorskip("torchmetrics")
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 3)
    model = nn.ModuleDict({"net": layers, "metric": torchmetrics.MeanMetric()})

    def loss(model, batch):
        value = model.net(batch).square().mean()
        model.metric(value.detach())
        return value

    step = ckconf.Step(torch.randn(8, 32, 16), loss)
    budget = int(0.8 * ckconf.measure(model, step).peak_bytes)
    assert ckconf.measure(model, step, ckconf.plan(model, step, budget=budget)).peak_bytes <= budget
    assert model.metric.update_count == 0
