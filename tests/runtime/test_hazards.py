from functools import cache

import pytest

import ckconf
from tests.runtime.hazards import CASES
from tests.runtime.support import differences, observe, policy, seed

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
    "selective-dropped": {"mode": "selective", "keep": ["attention"], "drop_output": True, "group": 2},
}


def run(name, rule=None):
    seed()
    case = CASES[name]()
    if rule is not None:
        ckconf.apply(case.model, policy(case.target, nested=True, **rule))
    return observe(case.model, case.step)


plain = cache(run)


def is_refused(name, rule):
    calls_forward_again = rule.get("mode", "full") in ("full", "reentrant")
    return name == "func_grad_inside_forward" or (name == "thread_local_context" and calls_forward_again)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("name", CASES)
def test_training_is_unchanged_or_refused(name, rule):
    if is_refused(name, rule):
        with pytest.raises(ckconf.RecomputeError, match=r"block \(rule 'main'\).*`mode: none`"):
            run(name, rule)
    else:
        rounding = 1e-5 if rule.get("mode") == "reentrant" else 0.0
        assert differences(plain(name), run(name, rule), rounding) == []
