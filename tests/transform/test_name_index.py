import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ckconf.policy import fullmatch, load_policy
from ckconf.transform import assign, matching
from ckconf.transform.name_index import NameIndex
from ckconf.transform.tree import Node

PIECES = ["a", "b", "1", ".", r"\.", "*", "+", "?", "{0}", "|", "(", ")", "[", "]", "^", r"\d", r"\(", "(?#)"]
NAMES = ["", "a", "b", "1", "aa", "ab", "a1", "a.b", "a.1", "b.a", "b.1.a", "11", "1.1", "a(", "a|"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_no_match_is_left_out(pattern):
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = re.compile(pattern)
    except re.error:
        return
    nodes = [Node(nn.Identity(), [name], None) for name in NAMES]
    found = [node.name for node in NameIndex(nodes).candidates(pattern)]
    assert list(filter(compiled.fullmatch, found)) == list(filter(compiled.fullmatch, NAMES))


@pytest.mark.parametrize("name", [r"layers\.{}", "layers.{}", r"^layers\.{}\.(0|1)$"])
def test_a_rule_for_each_block_is_tried_on_few_modules(name, monkeypatch):
    tries = []
    monkeypatch.setattr(matching, "fullmatch", lambda *pair: tries.append(pair) or fullmatch(*pair))
    model = nn.ModuleDict({"layers": nn.Sequential(*(nn.Sequential(nn.ReLU()) for _ in range(100)))})
    policy = load_policy({"rules": {f"rule{i}": {"match": {"name": name.format(i)}} for i in range(100)}})
    assert len(assign(model, policy).specs) == 100
    assert len(tries) < 400  # of 100 rules times 202 modules
