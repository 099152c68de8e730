import pytest

from ckconf import PolicyError, load_policy
from ckconf.policy import Keep, Match, Rule, Select, Validate, load_layers

BASE = """
    description: The base.
    rules:
      blocks: {match: {role: block, trainable: true}, mode: selective, keep: conv, group: 2, offload: cpu}
      head: {match: {name: head}}
    validate: {budget: 8GiB, reserve: 1GiB}
"""
BLOCKS = Match(role="block")


@pytest.fixture(autouse=True)
def base(in_empty_directory, write):
    write("conf/ckpt/base.yaml", BASE)


def test_rules_merge_by_name_and_keep_their_place(load):
    policy = load("{defaults: base, rules: {new: {match: {role: mlp}}, blocks: {match: {role: block}}}}")
    assert [rule.name for rule in policy.rules] == ["blocks", "head", "new"]
    assert policy.rules[0] == Rule(
        name="blocks", match=BLOCKS, mode="selective", keep=(Keep(ops=("conv",)),), group=2, offload="cpu"
    )


@pytest.mark.parametrize(("mode", "group"), [("full", 2), ("null", 2), ("reentrant", None), ("none", None)])
def test_a_change_of_mode_drops_inherited_keys_that_do_not_apply(load, mode, group):
    blocks = load(f"{{defaults: base, rules: {{blocks: {{mode: {mode}}}}}}}").rules[0]
    assert (blocks.keep, blocks.group, blocks.offload) == (None, group, "cpu")


def test_a_change_of_mode_does_not_drop_the_files_own_keys(refusal):
    assert "'keep' does not apply" in refusal("{defaults: base, rules: {blocks: {mode: full, keep: conv}}}")


def test_null_removes_a_rule_or_resets_a_key(load):
    policy = load("{defaults: base, rules: {head: null, blocks: {offload: null}}, validate: {budget: null}}")
    assert [(rule.name, rule.offload) for rule in policy.rules] == [("blocks", "none")]
    assert policy.validate == Validate(reserve=2**30)
    policy = load("{defaults: base, rules: null, validate: null}")
    assert (policy.rules, policy.validate) == ((), Validate())


def test_a_misspelt_rule_is_no_silent_no_op(refusal):
    assert "Did you mean 'head'?" in refusal("{defaults: base, rules: {haed: null}}")
    assert "Did you mean the rule 'blocks'?" in refusal("{defaults: base, rules: {block: {offload: disk}}}")


def test_a_mapping_that_hydra_composed_may_keep_its_nulls():
    assert load_policy({"rules": {"gone": None}}).rules == ()


def test_built_in_policies_combine(load):
    (blocks,) = load("defaults: [selective, every_other, disk, _self_]").rules
    assert blocks == Rule(
        name="blocks", match=BLOCKS, mode="selective", select=Select(every=2), offload="disk"
    )


def test_a_description_is_inherited_only_with_the_rules_that_it_describes(load):
    assert load("{defaults: base, validate: {budget: 1GiB}}").description == "The base."
    assert load("{defaults: base, rules: {head: null}}").description == ""


def test_origin_names_the_file_that_set_each_key(write):
    write("team.yaml", "{defaults: [base, disk], validate: {budget: 4GiB}}")
    policy = load_layers([("", "team.yaml"), ("overrides", {"rules": {"blocks": {"group": 4}}})])
    assert policy.source == "team.yaml"
    assert {key: policy.origin("blocks", key) for key in ("mode", "offload", "group", "nested")} == {
        "mode": "conf/ckpt/base.yaml",
        "offload": "builtin:disk.yaml",
        "group": "overrides",
        "nested": "default",
    }
    assert [policy.origin(None, key) for key in ("budget", "reserve")] == ["team.yaml", "conf/ckpt/base.yaml"]


def test_the_merged_policy_stands_alone(load, write, tmp_path):
    policy = load("{defaults: [base, sqrt], rules: {head: {offload: disk}}}")
    (tmp_path / "conf/ckpt/base.yaml").unlink()
    assert load_policy(write("saved.yaml", policy.to_yaml())) == policy


def test_paths_are_relative_to_the_file(write):
    write("a/parts/cpu.yml", "rules: {blocks: {offload: cpu}}")
    write("a/b/near.yaml", "rules: {blocks: {group: 3}}")
    (blocks,) = load_policy(write("a/b/top.yaml", "defaults: [full, ../parts/cpu.yml, near]")).rules
    assert (blocks.offload, blocks.group) == ("cpu", 3)


def test_a_fault_in_an_extended_file_names_that_file(refusal, write):
    write("conf/ckpt/bad.yaml", "rules: {}\nvalidate: {budget: 3}")
    assert refusal("defaults: [bad, bad]").count("conf/ckpt/bad.yaml:2: ") == 1


def test_cycles_are_errors(refusal, write):
    write("conf/ckpt/a.yaml", "defaults: b")
    write("conf/ckpt/b.yaml", "defaults: a")
    assert "a cycle: team.yaml -> conf/ckpt/a.yaml -> conf/ckpt/b.yaml -> conf/ckpt/a.yaml" in refusal(
        "defaults: a"
    )
    assert "a cycle" in refusal("defaults: team")
    assert "a cycle" in refusal("defaults: ./team.yaml")


def test_each_layer_of_the_search_path_can_extend_the_next_under_one_name(write, install_pack):
    install_pack("acme", {"full": "{defaults: full, rules: {blocks: {group: 2}}}"})
    write("conf/ckpt/full.yaml", "{defaults: full, rules: {blocks: {offload: cpu}}}")
    write("extra/full.yaml", "{defaults: full, rules: {blocks: {nested: true}}}")
    policy = load_policy("full", search_dirs=["extra"])
    assert [policy.origin("blocks", key) for key in ("nested", "offload", "group", "mode")] == [
        "extra/full.yaml",
        "conf/ckpt/full.yaml",
        "acme:full.yaml",
        "builtin:full.yaml",
    ]
    assert load_policy("builtin:full").rules == (Rule(name="blocks", match=BLOCKS),)


def test_a_pack_does_not_pick_up_the_users_files(write, install_pack):
    install_pack("acme", {"fast": "defaults: [base, disk]", "base": "defaults: selective"})
    write("conf/ckpt/disk.yaml", "defaults: acme:fast")
    assert load_policy("disk").rules == (Rule(name="blocks", match=BLOCKS, mode="selective", offload="disk"),)


def test_an_ambiguous_name_is_refused(write, install_pack):
    install_pack("acme", {"fast": "defaults: full"})
    install_pack("zenith", {"fast": "defaults: sqrt"})
    with pytest.raises(PolicyError, match="acme:fast or zenith:fast"):
        load_policy("fast")
    assert load_policy("zenith:fast") == load_policy("sqrt")
    write("conf/ckpt/base.yml", BASE)
    with pytest.raises(PolicyError, match=r"both conf/ckpt/base\.yaml and conf/ckpt/base\.yml"):
        load_policy("base")


def test_a_broken_pack_breaks_only_itself(install_pack):
    install_pack("acme", {"fast": "defaults: full"}, target="acme_pack:make_policies")
    assert load_policy("full").source == "builtin:full.yaml"
    with pytest.raises(PolicyError, match="must name the package that holds the files"):
        load_policy("acme:fast")
    with pytest.raises(PolicyError, match="no pack named 'zenith'"):
        load_policy("zenith:fast")
