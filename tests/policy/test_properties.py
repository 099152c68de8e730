import fnmatch
import json
import random
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ckconf import PolicyError, load_policy
from ckconf.cards import CARDS
from ckconf.policy import (
    FAMILIES,
    Keep,
    Match,
    Policy,
    Rule,
    Select,
    Validate,
    conf_dir,
    fullmatch,
    glob_to_regex,
)
from ckconf.policy.json_schema import SCHEMA_FILE, json_schema_text
from ckconf.policy.layer import FILE
from ckconf.policy.schema import KEEP, MATCH, RULE, SELECT, VALIDATE

SCHEMA = jsonschema.Draft7Validator(json.loads(SCHEMA_FILE.read_text()))
BUILT_IN = sorted((conf_dir() / "ckpt").iterdir())

# Text that YAML would take for something else.
awkward = st.sampled_from(
    ["no", "null", "~", "0.10", "4:8", "<<", "a: b", "#", "it's", "offload", " x ", "="]
)
characters = st.characters(exclude_categories=["Cc", "Cs"], include_characters="\n\t\u2028")
texts = (awkward | st.text(characters, max_size=12)).filter(lambda text: "${" not in text)
names = texts.filter(lambda name: name.strip() and name.isprintable() and not name.startswith("_"))
patterns = awkward | st.sampled_from(["", r"h\.\d{1,2}", "[a-c]+|(x, y)", ".*Layer", r"it's\b"])
counts = st.integers(1, 99)
per = st.sampled_from([None, "parent"])

matches = st.one_of(
    st.builds(Match, name=patterns, type=st.none() | patterns),
    st.builds(Match, role=st.sampled_from(["block", "mlp"]), trainable=st.none() | st.booleans()),
    st.builds(Match, trainable=st.booleans()),
)
selects = st.one_of(
    st.none(),
    st.builds(Select, first=counts, per=per),
    st.builds(Select, last=counts, per=per),
    st.builds(Select, every=counts, offset=st.integers(0, 5)),
    st.builds(Select, indices=st.lists(st.integers(-9, 9), min_size=1, max_size=3).map(tuple)),
    st.builds(Select, fraction=st.floats(1e-9, 1)),
)
ops = st.lists(st.sampled_from([*FAMILIES, "aten::topk"]), min_size=1, max_size=2).map(tuple)
keeps = st.lists(st.builds(Keep, ops=ops, inside=st.none() | patterns, every=st.none() | counts), max_size=3)
any_mode = {
    "name": names,
    "match": matches,
    "select": selects,
    "offload": st.sampled_from(["none", "cpu", "disk"]),
    "nested": st.booleans(),
    "optional": st.booleans(),
}
replayed = any_mode | {"group": st.none() | counts | st.just("sqrt"), "drop_output": st.booleans()}
rules = st.one_of(
    st.builds(Rule, mode=st.sampled_from(["none", "reentrant"]), **any_mode),
    st.builds(Rule, mode=st.sampled_from(["tiled", "chunked_loss"]), rows=st.none() | counts, **any_mode),
    st.builds(Rule, **replayed),
    st.builds(Rule, mode=st.just("selective"), keep=st.none() | keeps.map(tuple), **replayed),
)
sizes = st.integers(0, 2**50) | st.integers(0, 999).map(lambda n: n * 2**28)
shares = st.none() | st.floats(1e-9, 1) | st.just(0.0)
policies = st.builds(
    Policy,
    rules=st.lists(rules, max_size=3, unique_by=lambda rule: rule.name).map(tuple),
    description=texts,
    validate=st.builds(
        Validate,
        fits=st.none() | st.sampled_from(list(CARDS)) | sizes.filter(bool),
        budget=st.none() | sizes,
        reserve=sizes,
        min_saving=shares,
        tolerance=shares,
    ),
)


@settings(max_examples=60)
@given(policies)
def test_a_policy_survives_a_file_and_meets_the_json_schema(policy):
    Path("saved.yaml").write_text(policy.to_yaml(), encoding="utf-8")
    assert load_policy("saved.yaml") == policy
    assert yaml.safe_load(policy.to_yaml()) == policy.to_dict()
    SCHEMA.validate(policy.to_dict())


KEYS = [*FILE.keys, *RULE.keys]
WORDS = [*KEYS, *MATCH.keys, *SELECT.keys, *KEEP.keys, *VALIDATE.keys, *FAMILIES]
WORDS += ["blocks", "block", "selective", "none", "full", "sqrt", "2", "-1", "0.5", "8GiB", "30%", "yes"]
NOISE = [
    *WORDS,
    *"\t\n\r\0\x85 :,-?#&*!|>%@`'\"\\{}[]",
    "\n  ",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "---\n",
    '"\\U99999999"',
]


def loads_or_is_refused(policy):
    try:
        loaded = load_policy(policy)
    except PolicyError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        return False
    assert load_policy(loaded.to_dict()) == loaded
    return True


def test_damaged_files_give_only_a_policy_or_a_policy_error(rounds=500):
    rng = random.Random(0)
    samples = [load_policy(path).to_yaml().encode() for path in BUILT_IN]
    samples.append(
        b"defaults: [./x.yaml, a:b]\nrules:\n  r: &r {match: {name: 'a{2}(b|c)+'}, select: {indices: [1]}}\n"
        b"  s: {<<: *r, mode: selective, keep: [conv, {ops: [a::b], in: x}]}\nvalidate: {budget: 1.5GB}\n"
    )
    outcomes = set()
    for _ in range(rounds):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 5])] = rng.choice(
                [rng.choice(NOISE).encode()] * 9 + [rng.randbytes(1)]
            )
        Path("fuzz.yaml").write_bytes(data)
        outcomes.add(loads_or_is_refused("fuzz.yaml"))
    assert outcomes == {True, False}


leaves = (
    st.sampled_from(WORDS) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
)
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.sampled_from(KEYS), trees)
def test_any_value_under_any_key_gives_only_a_policy_or_a_policy_error(key, tree):
    loads_or_is_refused({key: tree})
    loads_or_is_refused({"defaults": "builtin:selective", "rules": {"blocks": {key: tree}}})


@given(st.lists(st.sampled_from(["a", "b", ".", "*", "?", "[ab]", "[!a]", "[a-c]", "[", "+"]), max_size=5))
def test_a_glob_and_its_regex_agree(pieces):
    glob = "".join(pieces)
    for name in ["", "a", "b", "c", "ab", "a.b", "a.b.c", "[", "a+", "[a"]:
        assert fullmatch(glob_to_regex(glob), name) == fnmatch.fnmatchcase(name, glob)


def test_the_shipped_json_schema_is_current():
    assert SCHEMA_FILE.read_text() == json_schema_text(), "run: python -m ckconf.policy.json_schema"
    SCHEMA.check_schema(SCHEMA.schema)
    for path in BUILT_IN:
        SCHEMA.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "keys",
    [{"mdoe": "full"}, {"mode": "ful"}, {"group": 0}, {"select": {"first": 1, "last": 1}}, {"keep": ["mm"]}],
)
def test_the_json_schema_and_the_loader_refuse_alike(keys):
    policy = {"rules": {"main": {"match": {"role": "block"}, "mode": "selective", **keys}}}
    assert not SCHEMA.is_valid(policy)
    assert not loads_or_is_refused(policy)


def test_the_reference_covers_every_key():
    reference = (Path(__file__).parents[2] / "docs/policy.md").read_text(encoding="utf-8")
    for record in (FILE, RULE, MATCH, SELECT, KEEP, VALIDATE):
        assert [
            key for key in record.keys if f"`{key}`" not in reference and f"{key}:" not in reference
        ] == []
