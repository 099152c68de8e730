"""Random module trees under random policies train as they do with none."""

import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckconf
from benchmarks.harness import differences, observe, seed

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

WIDTH = 8
ROWS = 160  # past the size up to which tensors are simply copied, or left in memory


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random())
        return x * self.calls.cos() + self.history[-1] / len(self.history)


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, 2, dropout=dropout)

    def forward(self, x):
        x = x.view(8, -1, WIDTH)
        return self.inner(x, x, x, need_weights=False)[0].flatten(0, 1)


class Residual(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return x + self.body(x)


class Twice(Residual):
    def forward(self, x):
        return self.body(self.body(x))


class Gated(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return sum(part(x).tanh() * x for part in self.parts)


LEAVES = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "gelu": nn.GELU,
    "identity": nn.Identity,
    "dropout": lambda: nn.Dropout(0.3),
    "rrelu": nn.RReLU,
    "in_place": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2, inplace=True)),
    "norm_in_place": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)),
    "counter": Counter,
    "attention": lambda: Attention(0.0),
    "wide_norm": lambda: nn.Sequential(
        nn.Linear(WIDTH, 32), nn.RMSNorm(32), nn.LayerNorm(32), nn.Linear(32, WIDTH)
    ),
    "attention_dropout": lambda: Attention(0.2),
}
BRANCHES = {"chain": nn.Sequential, "gated": Gated, "residual": Residual, "twice": Twice}

trees = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda children: (
        st.tuples(st.sampled_from(["chain", "gated"]), st.lists(children, min_size=2, max_size=4))
        | st.tuples(st.sampled_from(["residual", "twice"]), st.lists(children, min_size=1, max_size=1))
    ),
    max_leaves=6,
)

dropping = {"drop_output": st.booleans(), "group": st.sampled_from([2, 3, "sqrt"])}
keeps = st.sampled_from(
    [["attention"], ["matmul"], [{"ops": "matmul", "every": 2}], ["aten::gelu", "aten::bernoulli_"]]
)
offloads = {"offload": st.sampled_from(["none", "cpu", "disk"])}
rules = st.one_of(
    st.fixed_dictionaries({"mode": st.just("full")}, optional=dropping | offloads),
    st.fixed_dictionaries({"mode": st.just("selective")}, optional=dropping | offloads | {"keep": keeps}),
    st.fixed_dictionaries({"mode": st.sampled_from(["reentrant", "none"])}, optional=offloads),
)


def build(tree):
    if isinstance(tree, str):
        return LEAVES[tree]()
    kind, children = tree
    return BRANCHES[kind](*map(build, children))


def model_of(forest):
    seed()
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *map(build, forest))


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(trees, min_size=1, max_size=3), st.lists(rules, min_size=1, max_size=3), st.data())
def test_no_policy_changes_training(forest, chosen, data):
    autocast, twice = data.draw(st.booleans()), data.draw(st.booleans())
    # Reentrant regions sum in another order, and bfloat16 would magnify that past any useful bound.
    reenters = any(rule["mode"] == "reentrant" for rule in chosen)

    def step(model):
        x = torch.randn(ROWS, WIDTH)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast and not reenters):
            loss = model(x).float().tanh().square().mean()
        if twice:
            loss.backward(retain_graph=True)
        loss.backward()
        return loss

    expected = observe(model_of(forest), step, steps=3)
    model = model_of(forest)
    names = [name for name, module in model.named_modules() if not isinstance(module, nn.ModuleList)]
    takers = data.draw(st.lists(st.integers(0, len(chosen)), min_size=len(names), max_size=len(names)))
    document = {}
    for number, rule in enumerate(chosen):
        if taken := [re.escape(name) for name, taker in zip(names, takers, strict=True) if taker == number]:
            document[f"rule{number}"] = {"match": {"name": f"({'|'.join(taken)})"}, "nested": True, **rule}
    ckconf.apply(model, {"rules": document})
    assert differences(expected, observe(model, step, steps=3), 1e-4 if reenters else 0.0) == []
