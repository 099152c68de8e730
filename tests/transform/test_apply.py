import copy
import inspect
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import assert_same
from tests import zoo
from tests.transform.training import runs_of, train

POLICIES = ["full", "selective", "sqrt", "nested", "disk"]


def recomputed(case):
    return [runs_of(block.norm1, case) > 1 for block in case.model.layers]


def limited(**validate):
    return {"defaults": ["full"], "validate": validate}


def description(model):
    return [
        list(model.state_dict()),
        [name for name, _ in model.named_parameters()],
        [(name, type(each), str(inspect.signature(each.forward))) for name, each in model.named_modules()],
        repr(model),
    ]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_is_invisible(policy):
    model = zoo.GPT()
    before = description(model)
    ckconf.apply(model, policy)
    assert description(model) == before


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_copy_is_independent_and_keeps_the_policy(policy, duplicate):
    case, plain = zoo.build("gpt"), zoo.build("gpt")
    handle = ckconf.apply(case.model, policy)
    case.loss(case.model, case.batch).backward()
    case.model.zero_grad()
    twin = case._replace(model=duplicate(case.model))
    handle.remove()
    for parameter in case.model.parameters():
        nn.init.zeros_(parameter)
    assert_same(train(twin, 2), train(plain, 2))
    assert all(parameter.grad is None for parameter in case.model.parameters())
    assert all("forward" in vars(block) for block in twin.model.layers)
    assert policy == "selective" or all(recomputed(twin))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("gradients_off", [torch.no_grad, torch.inference_mode])
def test_with_gradients_off_only_the_forward_runs(policy, gradients_off):
    model, batch, _ = zoo.build("gpt")

    def ops():
        with gradients_off(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
            model(batch)
        return [event.name() for event in run.profiler.kineto_results.events()]

    plain = ops()
    ckconf.apply(model, policy)
    assert ops() == plain


def test_the_modules_own_hooks_stay_outside_the_region():
    case = zoo.build("gpt")
    ckconf.apply(case.model, "full")
    assert runs_of(case.model.layers[0], case) == 1


def test_remove_leaves_no_trace():
    case = zoo.build("gpt")
    before = [set(vars(each)) for each in case.model.modules()]
    handle = ckconf.apply(case.model, "nested")
    assert all(recomputed(case))
    handle.remove()
    handle.remove()
    assert [set(vars(each)) for each in case.model.modules()] == before
    assert "no longer on the model" in str(handle)


def test_a_second_apply_replaces_the_first_whose_handle_goes_stale():
    case = zoo.build("gpt")
    first = ckconf.apply(case.model, "full")
    second = ckconf.apply(case.model, "every_other")
    first.remove()
    assert recomputed(case) == [True, False, True, False]
    second.remove()
    assert not any(recomputed(case))


def test_remove_spares_what_a_later_apply_put_on_a_submodule():
    case = zoo.build("gpt")
    whole = ckconf.apply(case.model, "full")
    part = ckconf.apply(case.model.layers[1], {"rules": {"self": {"match": {"type": "Block"}}}})
    whole.remove()
    assert recomputed(case) == [False, True, False, False]
    part.remove()
    assert not any(recomputed(case))


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ({"rules": {"lost": {"match": {"name": "nowhere"}}}}, ckconf.PolicyError),
        ("no_such_policy", ckconf.PolicyError),
        (limited(budget="1KiB"), ckconf.BudgetError),
        (limited(min_saving="99%"), ckconf.BudgetError),
    ],
)
def test_a_failed_apply_leaves_the_earlier_policy(policy, error):
    case = zoo.build("gpt")
    handle = ckconf.apply(case.model, "every_other")
    with pytest.raises(error):
        ckconf.apply(case.model, policy, step=ckconf.Step(case.batch, case.loss))
    assert recomputed(case) == [True, False, True, False]
    handle.remove()
    assert not any(recomputed(case))


def test_limits_without_a_step_warn_before_anything_changes():
    case = zoo.build("gpt")
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(ckconf.CkconfWarning, match=r"unchecked.*budget"),
    ):
        ckconf.apply(case.model, limited(budget="1KiB"))
    assert not any(recomputed(case))


@pytest.mark.filterwarnings("error")
def test_limits_that_are_met_pass_in_silence():
    case = zoo.build("gpt")
    ckconf.apply(
        case.model, limited(budget="1GiB", min_saving="10%"), step=ckconf.Step(case.batch, case.loss)
    )
    assert all(recomputed(case))


def test_a_model_that_cannot_be_estimated_is_refused_only_if_a_limit_needs_it():
    case = zoo.build("gpt")

    def loss(model, batch):
        raise NotImplementedError("a kernel with no shape function")

    with pytest.raises(ckconf.CkconfError, match="measure"):
        ckconf.apply(case.model, limited(budget="1GiB"), step=ckconf.Step(case.batch, loss))
    with pytest.warns(ckconf.CkconfWarning, match="unchecked"):
        ckconf.apply(case.model, "full", step=ckconf.Step(case.batch, loss))
    assert all(recomputed(case))


def test_arguments_of_the_wrong_kind_get_a_message():
    with pytest.raises(ckconf.CkconfError, match=r"torch\.nn\.Module"):
        ckconf.apply(zoo.GPT, "full")
    with pytest.raises(ckconf.CkconfError, match=r"ckconf\.Step"):
        ckconf.apply(zoo.GPT(), "full", step=torch.ones(2))


def test_the_handle_explains_who_got_what():
    tail = {"match": {"role": "block"}, "select": {"last": 1}, "mode": "selective", "keep": ["attention"]}
    policy = {"defaults": ["full"], "rules": {"blocks": {"offload": "disk", "group": 3}, "tail": tail}}
    assert str(ckconf.apply(zoo.GPT(), policy)).splitlines() == [
        "policy: 4 regions",
        "  blocks: full, offload disk, groups of 3; 3 modules (Block)",
        "    layers.{0-2}",
        "  tail: selective, keep [attention]; 1 module (Block)",
        "    layers.3",
        "  No region has run yet with gradients on, unless compiled.",
    ]


def test_the_handle_names_regions_that_never_ran():
    case = zoo.build("gpt")
    case.model.spare = zoo.Block(32, 0.0)
    handle = ckconf.apply(case.model, "full")
    train(case)
    assert "rule 'blocks': spare never ran" in str(handle)


def test_with_a_step_a_region_that_would_never_run_is_reported_at_once():
    case = zoo.build("gpt")
    case.model.spare = zoo.Block(32, 0.0)
    with pytest.warns(ckconf.CkconfWarning, match="spare never ran"):
        ckconf.apply(case.model, "full", step=ckconf.Step(case.batch, case.loss))


def test_the_handle_repeats_what_regions_met_while_running():
    case = zoo.build("chain")
    handle = ckconf.apply(case.model, {"defaults": ["full"], "rules": {"blocks": {"mode": "reentrant"}}})
    with pytest.warns(ckconf.CkconfWarning) as caught:
        train(case)
    assert f"note: {caught[0].message}" in str(handle)


def turn_own_checkpointing_on(name, model):
    if name == "llama":
        model.gradient_checkpointing_enable()
        return model.model.layers[0].input_layernorm
    if name == "vit":
        model.set_grad_checkpointing()
        return model.blocks[0].norm1
    model.features.denseblock1.denselayer1.memory_efficient = True
    return model.features.denseblock1.denselayer1.norm1


@pytest.mark.parametrize("name", ["llama", "vit", pytest.param("densenet121", marks=pytest.mark.slow)])
def test_the_models_own_checkpointing_gives_way_until_the_policy_is_removed(name):
    case = zoo.build(name)
    inner = turn_own_checkpointing_on(name, case.model)
    with pytest.warns(ckconf.CkconfWarning, match="own checkpointing"):
        handle = ckconf.apply(case.model, "full")
    assert runs_of(inner, case) == 2
    handle.remove()
    assert runs_of(inner, case) == 2


def test_the_handle_notices_own_checkpointing_that_is_turned_on_later():
    model = zoo.build("llama").model
    handle = ckconf.apply(model, "full")
    turn_own_checkpointing_on("llama", model)
    assert "recomputed twice" in str(handle)


def test_a_policy_outlasts_the_forwards_that_transformers_resets_for_its_kernels():
    case = zoo.build("gpt")
    case.model._use_kernels = True
    handle = ckconf.apply(case.model, "full")
    del case.model.layers[1].forward
    assert all(recomputed(case))
    handle.remove()
    assert not any(recomputed(case))
    assert not case.model._forward_pre_hooks


def test_torchs_checkpoint_wrapper_is_reported():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = zoo.GPT()
    model.layers[2] = checkpoint_wrapper(model.layers[2])
    with pytest.warns(ckconf.CkconfWarning, match=r"checkpoint_wrapper is on layers\.2"):
        ckconf.apply(model, "full")


def test_every_exported_name_resolves():
    assert all(getattr(ckconf, name).__name__ == name for name in ckconf.__all__)
    assert not hasattr(ckconf, "aply")


@pytest.mark.slow
def test_loading_a_policy_does_not_import_torch():
    script = "import sys, ckconf; ckconf.load_policy('full'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
