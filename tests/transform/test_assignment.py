import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckconf
from ckconf.transform import assign, fold_names
from tests import zoo

BLOCK = {"role": "block"}


def decide(model, **rules):
    return assign(model, ckconf.load_policy({"rules": rules}))


def regions(model, **rules):
    return {spec.path: spec for spec in decide(model, **rules).specs.values()}


def layers(*numbers, part=""):
    return [f"layers.{number}{part}" for number in numbers]


def stacks(*depths):
    return nn.Sequential(*(nn.Sequential(*zoo.GPT(depth, 4).layers) for depth in depths))


def refusal(model, **rules):
    with pytest.raises(ckconf.PolicyError) as caught:
        decide(model, **rules)
    return str(caught.value)


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ({"name": r"layers\.1"}, layers(1)),
        ({"name": "norm"}, ["norm"]),
        ({"type": "Block"}, layers(0, 1)),
        ({"type": r"tests\.zoo\.Block"}, layers(0, 1)),
        ({"type": r"torch\.nn\.Embedding"}, ["embed"]),
        ({"type": r"torch\.nn\.modules\.sparse\.Embedding"}, ["embed"]),
        ({"type": "_DropoutNd"}, layers(0, 1, part=".mlp.3")),
        ({"role": "norm", "name": ".*2"}, layers(0, 1, part=".norm2")),
        ({"role": "block", "trainable": True}, layers(1)),
        ({"role": "block", "trainable": False}, layers(0)),
        ({"name": "layers.*"}, layers(0, 1)),
        ({"type": "GPT"}, [""]),
    ],
)
def test_match(match, expected):
    model = zoo.GPT(2)
    model.layers[0].requires_grad_(False)
    assert list(regions(model, rule={"match": match})) == expected


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"first": 2}, [0, 1]),
        ({"first": 9}, range(5)),
        ({"last": 2}, [3, 4]),
        ({"last": 9}, range(5)),
        ({"every": 2}, [0, 2, 4]),
        ({"every": 2, "offset": 1}, [1, 3]),
        ({"every": 1, "offset": 3}, [3, 4]),
        ({"indices": [3, 0, -1, 4]}, [0, 3, 4]),
        ({"fraction": 0.5}, [0, 1, 2]),
        ({"fraction": 1.0}, range(5)),
    ],
)
def test_select(select, expected):
    assert list(regions(zoo.GPT(5), rule={"match": BLOCK, "select": select})) == layers(*expected)


def test_a_fraction_is_not_rounded_up_by_floating_point_error():
    assert len(regions(zoo.GPT(25, 4), rule={"match": BLOCK, "select": {"fraction": 0.28}})) == 7


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("block", ["0.1", "1.0"]),
        ("mlp", ["0.1.mlp", "1.0.mlp"]),
        ("norm", ["0.0.norm2", "0.1.norm2", "1.0.norm2"]),
    ],
)
def test_per_parent_counts_afresh_in_each_stack(role, expected):
    rule = {"match": {"role": role}, "select": {"last": 1, "per": "parent"}}
    assert list(regions(stacks(2, 1), rule=rule)) == expected


def test_an_index_past_the_end_is_an_error_unless_optional():
    rule = {"match": BLOCK, "select": {"indices": [0, 7]}}
    assert re.search("rule 'picky'.*has 7.*only 4 matches", refusal(zoo.GPT(), picky=rule))
    assert list(regions(zoo.GPT(), picky=rule | {"optional": True})) == layers(0)


def test_selecting_nothing_is_an_error():
    message = refusal(zoo.GPT(), late={"match": BLOCK, "select": {"every": 2, "offset": 4}})
    assert "rule 'late' matches 4 modules (layers.{0-3}), and `select` leaves none" in message


def test_the_last_rule_decides_and_inherits_nothing():
    found = regions(
        zoo.GPT(),
        blocks={"match": BLOCK, "offload": "disk"},
        tail={"match": BLOCK, "select": {"last": 2}, "mode": "reentrant"},
        spared={"match": BLOCK, "select": {"last": 1}, "mode": "none"},
    )
    assert [(spec.rule, spec.mode, spec.offload) for spec in found.values()] == [
        ("blocks", "full", "disk"),
        ("blocks", "full", "disk"),
        ("tail", "reentrant", "none"),
    ]


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ({}, ["layers.0", "layers.1.mlp"]),
        ({"nested": True}, ["layers.0", "layers.0.mlp", "layers.1.mlp"]),
        ({"mode": "none"}, ["layers.0.mlp", "layers.1.mlp"]),
        ({"mode": "none", "offload": "cpu"}, ["layers.0", "layers.1.mlp"]),
    ],
)
def test_regions_hide_their_descendants_unless_nested(first, expected):
    rules = {"first": {"match": {"name": r"layers\.0"}, **first}, "mlp": {"match": {"role": "mlp"}}}
    assert list(regions(zoo.GPT(2), **rules)) == expected


def test_a_rule_hidden_entirely_by_an_earlier_one_is_an_error_naming_it():
    message = refusal(zoo.GPT(), blocks={"match": BLOCK}, inner={"match": {"role": "mlp"}})
    assert re.search("rule 'inner' is hidden entirely.*rule 'blocks'.*nested: true", message)


@pytest.mark.parametrize(("role", "cause"), [("block", "overridden by"), ("mlp", "hidden by the regions of")])
def test_a_rule_displaced_by_a_later_one_is_reported(role, cause):
    rules = {"early": {"match": {"role": role}}, "late": {"match": BLOCK}}
    with pytest.warns(ckconf.CkconfWarning, match=f"rule 'early' has no effect: it is {cause} rule 'late'"):
        handle = ckconf.apply(zoo.GPT(), {"rules": rules})
    assert f"{cause} rule 'late'" in str(handle)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("role", ["experts", "mlp"])
def test_an_optional_rule_may_come_to_nothing(role):
    rules = {"blocks": {"match": BLOCK}, "maybe": {"match": {"role": role}, "optional": True}}
    assert "note: rule 'maybe'" in str(ckconf.apply(zoo.GPT(), {"rules": rules}))


@pytest.mark.parametrize(
    ("match", "help_given"),
    [
        ({"name": "mlp"}, r"Try 'layers\.\d+\.mlp'"),
        ({"name": r"layer\.\d+\.atn"}, "nearest: layers.0.attn (SelfAttention)"),
        ({"name": r"module\.layers\.\d+"}, "less what DDP"),
        (
            {"name": "layers"},
            r"a container with no forward never matches. For its members, try name: 'layers\.\d+'",
        ),
        ({"type": "block"}, "nearest: Block (layers.{0-3})"),
        ({"type": "Attention"}, "nearest: SelfAttention"),
        ({"type": "Self*"}, "looks like a glob, but is read as a regex. Try 'Self.*'"),
        ({"role": "experts"}, "Roles found: block, attention, mlp, norm, activation"),
        ({"role": "mlp", "type": "Linear"}, "role: 'mlp' matches layers.{0-3}.mlp (Sequential)"),
        ({"trainable": False, "role": "block"}, "All keys of `match` must hold"),
    ],
)
def test_no_match_is_an_error_that_helps(match, help_given):
    message = refusal(zoo.GPT(), lost={"match": match})
    assert "rule 'lost' matches no module" in message
    assert help_given in message


def test_an_error_names_the_file_that_set_the_match(tmp_path):
    (tmp_path / "base.yaml").write_text("rules: {lost: {match: {name: nowhere}}}")
    (tmp_path / "team.yaml").write_text("defaults: [base.yaml]\nrules: {lost: {mode: reentrant}}")
    with pytest.raises(ckconf.PolicyError, match=r"base\.yaml: rule 'lost'"):
        ckconf.apply(zoo.GPT(), tmp_path / "team.yaml")


def test_a_regex_that_backtracks_without_end_is_stopped():
    model = nn.ModuleDict({"a" * 60: nn.Linear(2, 2)})
    assert re.search("rule 'slow'.*backtracks", refusal(model, slow={"match": {"name": "(a|aa)+[bc]"}}))


def test_bare_layers_as_blocks_are_reported():
    with pytest.warns(ckconf.CkconfWarning, match="no larger repeated unit"):
        ckconf.apply(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), "full")


@pytest.mark.parametrize("name", [r"layers\.0\.mlp", r"layers\.1\.mlp", r".*\.mlp"])
def test_a_shared_module_is_one_region_under_any_of_its_names(name):
    model = zoo.GPT(2)
    model.layers[1].mlp = model.layers[0].mlp
    assert list(regions(model, rule={"match": {"name": name}})) == ["layers.0.mlp"]


def test_a_shared_module_is_hidden_only_if_every_path_to_it_is():
    model = zoo.GPT(2)
    model.layers[1].mlp = model.layers[0].mlp
    found = regions(model, first={"match": {"name": r"layers\.0"}}, mlp={"match": {"role": "mlp"}})
    assert list(found) == ["layers.0", "layers.0.mlp"]


def test_a_module_that_refers_to_its_owner_is_walked_once():
    model = zoo.GPT(2)
    model.layers[0].owner = model
    assert list(regions(model, rule={"match": BLOCK})) == layers(0, 1)


@pytest.mark.parametrize(
    ("group", "runs"),
    [
        (2, [["0.0", "0.1"], ["0.2", "0.3"], ["1.0", "1.1"]]),
        ("sqrt", [["0.0", "0.1", "0.2"], ["0.3", "0.4"], ["1.0", "1.1"]]),
        (9, [["0.0", "0.1", "0.2", "0.3", "0.4"], ["1.0", "1.1"]]),
    ],
)
def test_groups_form_under_each_parent(group, runs):
    found = regions(stacks(5, 2), rule={"match": BLOCK, "group": group})
    places = {path: (s.group.name, s.group.position, s.group.size) for path, s in found.items() if s.group}
    assert places == {path: (run[0], place, len(run)) for run in runs for place, path in enumerate(run)}


def test_a_group_that_cannot_form_is_reported():
    [warning] = decide(zoo.GPT(), rule={"match": {"role": "mlp"}, "group": 2}).warnings
    assert "forms no group" in warning


@pytest.mark.parametrize(
    ("pattern", "inside"),
    [(r"mlp\.[02]", ("mlp.0", "mlp.2")), ("attn.*", ("attn",)), (".*", None)],
)
def test_keep_in_names_submodules_of_the_region(pattern, inside):
    rule = {"match": BLOCK, "mode": "selective", "keep": [{"ops": "matmul", "in": pattern, "every": 2}]}
    [kept] = regions(zoo.GPT(1), rule=rule)["layers.0"].keep
    assert (kept.ops, kept.inside, kept.every) == ({"matmul"}, inside, 2)


def test_keep_in_a_container_means_its_members():
    rule = {"match": {"type": "GPT"}, "mode": "selective", "keep": [{"ops": "matmul", "in": "layers"}]}
    assert regions(zoo.GPT(2), rule=rule)[""].keep[0].inside == ("layers.0", "layers.1")


def test_a_keep_entry_that_names_no_submodule_is_reported():
    rule = {"match": BLOCK, "mode": "selective", "keep": ["attention", {"ops": "matmul", "in": "qkv"}]}
    [warning] = decide(zoo.GPT(), rule=rule).warnings
    assert re.search(r"keeps nothing: \{ops: matmul, in: 'qkv'\}.*nearest: attn\.qkv", warning)


def test_names_leave_out_what_wrappers_add():
    model = zoo.GPT(2)
    inner = model.layers[1]
    model.layers[1] = torch.compile(inner, backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assignment = decide(wrapped, rule={"match": {"name": r"layers\.\d+"}, "group": 2})
    assert [spec.path for spec in assignment.specs.values()] == layers(0, 1)
    assert assignment.specs[inner].group.position == 1


def test_a_submodule_that_is_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    assert list(regions(model, rule={"match": {"name": "module"}})) == ["module"]


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig"])
def test_names_are_the_same_under_peft(method):
    peft = pytest.importorskip("peft")
    options = {"r": 2} if method == "LoraConfig" else {"num_virtual_tokens": 2}
    model = zoo.build("llama").model
    rule = {"match": {"name": r"model\.layers\.\d+\.self_attn\.q_proj"}}
    before = list(regions(model, rule=rule))
    adapted = peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", **options))
    assert list(regions(adapted, rule=rule)) == before


@pytest.mark.slow
def test_ddp_and_fsdp_change_no_name_type_or_role():
    from torch.distributed.fsdp import fully_shard

    rules = {
        "blocks": {"match": {"name": r"layers\.\d+", "type": "Block", "role": "block"}, "nested": True},
        "mlp": {"match": {"role": "mlp"}},
    }
    expected = str(decide(zoo.GPT(), **rules))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert str(decide(nn.parallel.DistributedDataParallel(zoo.GPT()), **rules)) == expected
        model = zoo.GPT()
        for unit in (*model.layers, model):
            fully_shard(unit)
        assert str(decide(model, **rules)) == expected
    finally:
        torch.distributed.destroy_process_group()


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans(), st.sampled_from(["full", "none"])), max_size=4)
)
def test_who_gets_what_follows_the_four_steps(choices):
    patterns = {"a": r"layers\.\d", "b": r"layers\.0(\.mlp)?", "c": r".*\.mlp(\.0)?"}
    model = zoo.GPT(2, 4)
    rules = {
        f"r{number}": {"match": {"name": patterns[key]}, "nested": nested, "mode": mode, "optional": True}
        for number, (key, nested, mode) in enumerate(choices)
    }
    last = {
        path: name
        for name, rule in rules.items()
        for path, _ in model.named_modules()
        if re.fullmatch(rule["match"]["name"], path)
    }
    wrapped = {path: name for path, name in last.items() if rules[name]["mode"] == "full"}
    hiding = tuple(f"{path}." for path, name in wrapped.items() if not rules[name]["nested"])
    expected = {path: name for path, name in wrapped.items() if not path.startswith(hiding)}
    assert {path: spec.rule for path, spec in regions(model, **rules).items()} == expected


def test_deciding_takes_work_in_proportion_to_the_modules():
    def calls(depth):
        model, count = zoo.GPT(depth, 4), 0
        keep = [{"ops": "matmul", "in": "mlp"}]

        def tally(*event):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            blocks = {"match": BLOCK, "nested": True, "group": "sqrt", "mode": "selective", "keep": keep}
            str(decide(model, blocks=blocks, mlp={"match": {"role": "mlp", "trainable": True}}))
        finally:
            sys.setprofile(None)
        return count

    calls(1)
    assert calls(100) < 11 * calls(10)


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        (layers(*range(12)), ["layers.{0-11}"]),
        (layers(0, 1, 2, 5, part=".mlp"), ["layers.{0-2,5}.mlp"]),
        (layers(*range(0, 80, 2)), ["layers.{0,2,...,78}"]),
        (["s1.0", "s1.1", "s2.0", "s3.0", "s3.1", "head"], ["s{1,3}.{0-1}", "s2.0", "head"]),
        ([""], ["(the model)"]),
    ],
)
def test_folding(names, folded):
    assert fold_names(names) == folded


def unfold(pattern):
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    runs = [[int(end) for end in run.split("-")] for run in braces[1].split(",")]
    numbers = [number for run in runs for number in range(run[0], run[-1] + 1)]
    return [
        name for n in numbers for name in unfold(f"{pattern[: braces.start()]}{n}{pattern[braces.end() :]}")
    ]


@settings(max_examples=50)
@given(
    st.sets(st.lists(st.sampled_from(["a", "0", "1", "3", "b2", "01"]), min_size=1, max_size=3).map(".".join))
)
def test_folding_loses_and_adds_no_name(names):
    assert sorted(name for pattern in fold_names(names) for name in unfold(pattern)) == sorted(names)
