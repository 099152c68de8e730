import copy
import pickle

import pytest
from omegaconf import OmegaConf

from ckconf import PolicyError, load_policy
from ckconf.policy import Keep, Match, Policy, Rule, Select, Validate, format_size, parse_percent, parse_size

CLEAN = r"""version: 1
description: Für alle.
rules:
  tail:
    match: {name: 'model\.layers\.\d+', trainable: true}
    select: {indices: [3]}
    mode: selective
    keep: [attention]
    offload: none
    group: sqrt
validate:
  budget: 20GB
  min_saving: 30%
"""
MEANT = Policy(
    description="Für alle.",
    rules=(
        Rule(
            name="tail",
            match=Match(name=r"model\.layers\.\d+", trainable=True),
            select=Select(indices=(3,)),
            mode="selective",
            keep=(Keep(ops=("attention",)),),
            group="sqrt",
        ),
    ),
    validate=Validate(budget=20_000_000_000, min_saving=0.3),
)


def rule(keys):
    return f"rules:\n  main:\n    match: {{role: block}}\n    {keys}\n"


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("", ""),
        ("\n", "\r\n"),
        ("\n", "  \n\n"),
        ("version: 1", "\ufeffversion: 1"),
        ("version: 1", "---\nversion: '1'"),
        ("version: 1\n", "# @package ckpt\n"),
        ("30%\n", "30 %\n---\n"),
        ("selective", "Selective"),
        ("sqrt", "SQRT"),
        ("20GB", "20 gb"),
        ("20GB", "20_000 MB"),
        ("20GB", "2e10"),
        ("offload: none", "offload: no"),
        ("offload: none", "offload: False"),
        ("offload: none", "offload: None"),
        ("offload: none", "offload:"),
        ("[attention]", "Attention"),
        ("[attention]", "{ops: attention}"),
        ("[3]", "3"),
        ("[3]", "['03']"),
        ("true", "Yes"),
        ("mode: selective", "<<: {mode: selective, group: 2}"),
    ],
)
def test_a_file_as_typed_equals_the_clean_one(load, clean, typed):
    assert load(CLEAN.replace(clean, typed).encode()) == MEANT


def test_utf16_as_powershell_writes_it(load):
    assert load(CLEAN.encode("utf-16")) == MEANT


def test_every_way_to_give_a_policy_agrees(write):
    path = write("conf/ckpt/team.yml", CLEAN)
    config = OmegaConf.create({"ckpt": OmegaConf.load(path), "by_name": "team"})
    ways = [
        path,
        str(path),
        "team",
        "team.yml",
        config.ckpt,
        config.by_name,
        {**config.ckpt},
        MEANT.to_dict(),
    ]
    assert [load_policy(way) for way in ways] == [MEANT] * len(ways)


@pytest.mark.parametrize("name", ["4:8", "0.10", "no", "010", "1e3"])
def test_yaml_does_not_guess_at_a_regex(load, name):
    assert load(f"rules:\n  main:\n    match:\n      name: {name}").rules[0].match.name == name


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("# only a comment\n", 1, "empty"),
        ("rules:\n\tmain: {}\n", 2, "tab"),
        ("```yaml\nrules: {}\n```", 1, "Markdown fence"),
        ("version:\xa01\nrules: {}\n", 2, "no-break space"),
        ("rules:\n\xa0\xa0main: {}\n", 2, "no-break space"),
        ("- full", 1, "found a list"),
        ("rules: {}\n---\nrules: {}", 3, "second YAML document"),
        ("rules: {main: {match: {role: block}}\n\n\nvalidate: {}", 1, "Close each {"),
        ("version: 2\nnew_key: 1", 1, "upgrade"),
        ("rule: {}", 1, "Did you mean 'rules'?"),
        ("budget: 2GiB", 1, "belongs under 'validate'"),
        ("rules:\n  - match: {role: block}", 1, "Give each rule a name"),
        ("rules:\n  match: {role: block}", 2, "Indent it under the rule's name"),
        ("rules:\n  main:\n", 2, "no such rule"),
        ("rules:\n  main: {mode: full}", 2, "'match' is missing"),
        ("rules:\n  main: {mode: ful}", 2, "'match' is missing"),
        ("rules:\n  main: {match: {}}", 2, "says nothing"),
        ("rules:\n  main: {match: {role:block}}", 2, "space after the colon"),
        ("rules:\n  main: {match: {name: '*.mlp'}}", 2, r"glob, but a regex belongs here. Try '.*\.mlp'"),
        ("rules:\n  main:\n    match:\n      name: *.mlp", 4, "glob"),
        ("rules:\n  main:\n    match:\n      type: *Layer", 4, "'.*Layer'"),
        ('rules:\n  main: {match: {name: "\\bmlp"}}', 2, r"backspace, which is what \b means"),
        ('rules:\n  main: {match: {name: "h.\\d"}}', 2, "single quotes"),
        ("rules:\n  main: {match: {name: \u2018mlp\u2019}}", 2, "curly quote"),
        ("rules:\n  main: {match: {name: 'h(1'}}", 2, "not a regex"),
        ("rules:\n  main: {match: {type: [A, B]}}", 2, "'A|B'"),
        (rule("mode: full\n    mode: none"), 5, "duplicate key 'mode', also on line 4"),
        (rule("mode: ful"), 4, "Did you mean 'full'?"),
        (rule("first: 2"), 4, "belongs under 'select'"),
        (rule("offload: yes"), 4, "none, cpu, disk"),
        (rule("keep: matmul"), 4, "does not apply to mode full"),
        (rule("group: 2\n    mode: reentrant"), 4, "does not apply to mode reentrant"),
        (rule("group: 0"), 4, "1 or more, or sqrt"),
        (rule("select: {first: 1, last: 1}"), 4, "first and last"),
        (rule("select: {last: 1, offset: 1}"), 4, "goes with 'every'"),
        (rule("select: {indices: '4:8'}"), 4, "whole number"),
        (rule("select: {fraction: 50}"), 4, "up to 1"),
        (rule("keep: matmul, conv\n    mode: selective"), 4, "Write a list"),
        (rule("keep: torch.ops.aten.mm.default\n    mode: selective"), 4, "'aten::mm'"),
        (rule("keep: {in: mlp}\n    mode: selective"), 4, "'ops' is missing"),
        ("validate: {budget: 20}", 1, "no unit"),
        ("validate: {budget: 20G}", 1, "20GiB or 20GB"),
        ("validate:\n  budget: 1,5 GB", 2, "comma"),
        ("validate: {budget: -1GB}", 1, "negative"),
        ("validate: {min_saving: 0.3}", 1, "Did you mean 30%?"),
        ("validate: {min_saving: 130%}", 1, "100% or less"),
    ],
)
def test_a_mistake_gets_one_message_with_file_line_and_cause(refusal, text, line, cause):
    (message,) = [fault for fault in refusal(text).splitlines() if cause in fault]
    assert message.startswith(f"team.yaml:{line}: ")


def test_one_mistake_causes_no_others(refusal):
    for text in ["rules: {main: {mtach: {role: block}}}", "defaults: ful\nrules: {blocks: {offload: cpu}}"]:
        assert len(refusal(text).splitlines()) == 1


def test_another_encoding_is_named(refusal):
    assert "UTF-8" in refusal(CLEAN.encode("cp1252"))


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (None, "not NoneType"),
        ("", "a name, a path or a mapping"),
        ("selectve", "Did you mean 'selective'?"),
        ("missing.yaml", "no file 'missing.yaml'"),
        (".", "is a folder"),
        ("rules:\n  a: {}", "YAML text"),
        ({"rules": {"a": {"match": {"type": int}}}}, "holds a type"),
        ({"validate": {"budget": 20}}, "no unit"),
    ],
)
def test_a_wrong_argument_is_a_policy_error(policy, cause):
    with pytest.raises(PolicyError) as caught:
        load_policy(policy)
    assert cause in str(caught.value)


def test_a_policy_can_be_copied_and_hashed():
    policy = load_policy("nested")
    for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert {policy} == {twin}
        assert twin.origin("mlp", "match") == "builtin:nested.yaml"


def test_units():
    sizes = ["1KiB", "1.5 GiB", "512 mb", ".5TB", "0", 20]
    assert list(map(parse_size, sizes)) == [1024, 3 * 2**29, 512 * 10**6, 5 * 10**11, 0, 20]
    assert parse_percent("7%") == 0.07
    assert list(map(format_size, [12, 1536, -100 * 2**20])) == ["12 B", "1.50 KiB", "-100.0 MiB"]
