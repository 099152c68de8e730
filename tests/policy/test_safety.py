import pytest
from omegaconf import OmegaConf

from ckconf import PolicyError, load_policy
from ckconf.policy import fullmatch

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
LONG_TEXT_BOMB = f"a: &a {'x' * 2000}\nb: [{'*a, ' * 2000}]"


def named(pattern):
    return f"rules: {{main: {{match: {{name: '{pattern}'}}}}}}"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("_target_: pathlib.Path.touch", "'_target_' is refused"),
        ("rules: {_target_: pathlib.Path.touch}", "'_target_' is refused"),
        ("rules: {main: {match: {_target_: pathlib.Path.touch}}}", "'_target_' is refused"),
        ("hydra: {callbacks: {}}", "'hydra' is refused"),
        ("# a comment\n# @package _global_\nrules: {}", "'# @package _global_' is refused"),
        ("description: ${oc.env:HOME}", "interpolation in '${oc.env:HOME}' is refused"),
        ("validate:\n  budget: ${train.budget}", "interpolation"),
        ("defaults: ['${oc.env:HOME}']", "interpolation"),
        ("rules: {'${oc.env:HOME}': {match: {role: block}}}", "interpolation"),
        ("description: !!python/object/apply:os.mkdir [made]", "'!!python/object/apply:os.mkdir' is refused"),
        ("rules: !include other.yaml", "'!include' is refused"),
        ("defaults: [{override /model: resnet}]", "'override /model: resnet' is refused"),
        ("defaults: [full@_global_]", "'full@_global_' is refused"),
        ("defaults: [/model/gpt]", "'/model/gpt' is refused"),
        ('description: "\\e[2J"', r"control character '\x1b'"),
    ],
)
def test_what_could_act_is_refused_by_name(refusal, tmp_path, text, name):
    assert name in refusal(text)
    assert [path.name for path in tmp_path.iterdir()] == ["team.yaml"]


def test_a_dictconfig_is_read_unresolved(monkeypatch):
    monkeypatch.setenv("POLICY_TEST_VALUE", "selective")
    config = OmegaConf.create({"rules": {"blocks": {"mode": "${oc.env:POLICY_TEST_VALUE}"}}})
    for policy in (config, {"defaults": "full", "rules": config.rules}):
        with pytest.raises(PolicyError, match="interpolation"):
            load_policy(policy)


def test_defaults_read_only_yaml_files(write, refusal):
    write("notes.txt", "private: text")
    assert "private" not in refusal("defaults: ./notes.txt")
    with pytest.raises(PolicyError, match="no file"):
        load_policy({"defaults": "./notes.txt"})


def test_a_message_holds_no_terminal_escape(refusal):
    assert refusal('"\\e[2J": 1').isprintable()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param(ALIAS_BOMB, "20000 values", id="aliases"),
        pytest.param(LONG_TEXT_BOMB, "256 KiB", id="aliased text"),
        pytest.param("#" * 300_000, "256 KiB", id="size"),
        pytest.param("[" * 100_000, "16 levels", id="depth"),
        pytest.param("rules: &self {main: *self}", "no finished anchor", id="recursive alias"),
        pytest.param(f"defaults: [{'none, ' * 65}]", "64 files", id="files"),
        pytest.param(named("a" * 5000), "4096 characters", id="regex length"),
        pytest.param(named("((a{999}){999}){999}"), "limit of 50000", id="regex repeats"),
        pytest.param(named("(" * 24 + "a" + ")+" * 24), "limit of 50000", id="nested regex repeats"),
        pytest.param(named("(" * 2000 + ")" * 2000), "not a regex", id="regex depth"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(200)), "Stopped after 100 faults", id="faults"),
    ],
)
def test_a_limit_is_stated(refusal, text, limit):
    assert limit in refusal(text)


def test_a_mapping_that_holds_itself_is_refused():
    mapping = {}
    mapping["rules"] = mapping
    with pytest.raises(PolicyError, match="16 levels"):
        load_policy(mapping)


def test_a_regex_that_backtracks_without_end_is_stopped():
    with pytest.raises(PolicyError, match="backtracks"):
        fullmatch(r"(.|\w)*(.|\w)*\d\d", "model.layers.mlp.down_proj" * 4)
