import random
from functools import cache

import numpy as np
import pytest
import torch

import ckconf
from benchmarks.architectures import build
from tests.runtime import rarer_hazards  # it adds to CASES
from tests.runtime.hazards import CASES, Net, data, mlp
from tests.runtime.support import as_on_an_accelerator, differences, observe, policy, seed

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

RULES = {
    "full": {},
    "selective": {"mode": "selective"},
    "selective-attention": {"mode": "selective", "keep": ["attention"]},
    "reentrant": {"mode": "reentrant"},
    "full-disk": {"offload": "disk"},
    "selective-disk": {"mode": "selective", "offload": "disk"},
    "reentrant-disk": {"mode": "reentrant", "offload": "disk"},
    "none-disk": {"mode": "none", "offload": "disk"},
    "full-dropped": {"drop_output": True, "group": 2},
    "selective-dropped": {"mode": "selective", "keep": ["aten::bernoulli_"], "drop_output": True, "group": 2},
}


def run(name, rule=None):
    seed()
    case = CASES[name]()
    if rule is not None:
        ckconf.apply(case.model, policy(case.target, nested=True, **rule))
    return observe(case.model, case.step)


plain = cache(run)


REFUSED = {
    "func_grad_inside_forward": {"full", "selective", "reentrant", "none"},
    "thread_local_context": {"full", "reentrant"},
    "backward_inside_forward": {"full", "reentrant"},
    "state_updated_with_gradients_on": {"reentrant"},
}
QUICK = ("full", "selective-attention", "reentrant")


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(rule, id=key, marks=[] if key in QUICK else pytest.mark.slow)
        for key, rule in RULES.items()
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_training_is_unchanged_or_refused(name, rule):
    if rule.get("mode", "full") in REFUSED.get(name, ()):
        with pytest.raises(ckconf.RecomputeError, match=r"block \(rule 'main'\).*`mode: none`"):
            run(name, rule)
    else:
        rounding = 1e-5 if rule.get("mode") == "reentrant" else 0.0
        assert differences(plain(name), run(name, rule), rounding) == []


# An accelerator has no copy-on-write, so these writes are seen only by a later check.
WRITTEN_LATE = {"large_buffer_first_written_late"}


@pytest.mark.parametrize(
    "key",
    ["full", *(pytest.param(key, marks=pytest.mark.slow) for key in ("reentrant", "selective-dropped"))],
)
@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED.keys() - WRITTEN_LATE))
def test_with_an_accelerators_checks(name, key):
    expected = plain(name)
    with as_on_an_accelerator():
        assert differences(expected, run(name, RULES[key]), 1e-5 * (key == "reentrant")) == []


@pytest.mark.parametrize("name", WRITTEN_LATE)
def test_an_accelerator_refuses_a_late_write_through_data(name):
    with as_on_an_accelerator(), pytest.raises(ckconf.RecomputeError, match="keys was changed in place"):
        run(name, RULES["full"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inner", "outer"),
    [("selective-dropped", "full"), ("full-dropped", "selective-disk"), ("reentrant-disk", "selective")],
)
@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED.keys()))
def test_with_every_layer_a_region_inside_another(name, inner, outer):
    expected = plain(name)
    seed()
    case = CASES[name]()
    layers = {"match": {"name": r"(stem|head|block\..+)"}, "nested": True, **RULES[inner]}
    blocks = {"match": {"name": case.target}, "nested": True, **RULES[outer]}
    ckconf.apply(case.model, {"rules": {"layers": layers, "main": blocks}})
    assert differences(expected, observe(case.model, case.step), 1e-5 * ("reentrant" in inner)) == []


def test_verify_takes_jagged_tensors():
    class Ragged(Net):
        def forward(self, rows):
            self.latest = self.block(self.stem(rows))
            return self.latest.values().square().mean()

    batch = torch.nested.nested_tensor_from_jagged(data().detach(), torch.tensor([0, 2, 6]))
    verification = ckconf.verify(Ragged(mlp()), ckconf.Step(batch, Ragged.__call__), policy("block"))
    assert verification.ok, str(verification)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize("name", [r".*layers\.\d", r".*\d\.(attention|feed_forward)"])
def test_reformer_which_reseeds_itself_and_has_a_backward_of_its_own(name, mode):
    model, batch, loss = build("ReformerModelWithLMHead")
    verification = ckconf.verify(model, ckconf.Step(batch, loss), policy(name, mode=mode))
    assert verification.ok, str(verification)


def test_verify_does_not_hide_a_fresh_seed_inside_a_region():
    reseeds = rarer_hazards.Does(lambda self, x: (torch.seed(), x * torch.rand(()))[1])
    arguments = Net(mlp(reseeds)), ckconf.Step(data(), Net.__call__)
    assert ckconf.verify(*arguments, policy("block", mode="selective")).ok
    assert "had other values" in ckconf.verify(*arguments, policy("block")).failure


def test_verify_follows_every_kind_of_generator():
    def draw(self, x):
        tensors, numbers, arrays = self.sources
        return x * torch.rand((), generator=tensors) * numbers.random() * arrays.random()

    noise = rarer_hazards.Does(draw, sources=(torch.Generator(), random.Random(1), np.random.default_rng(2)))
    verification = ckconf.verify(Net(mlp(noise)), ckconf.Step(data(), Net.__call__), policy("block"))
    assert verification.ok, str(verification)
