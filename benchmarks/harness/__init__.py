"""The one way in which training under a policy is compared with training without.

`rules` has every mode and key in one table. `observing` records what a step leaves behind, and `comparing`
judges such records step by step. `holders` and `steering` make layers whose forward depends on state that
changes.

The hazards in tests/hazards and the random runs of `benchmarks.changing_runs` all go through these, so a
row that is added to the table meets every one of them. Only ckconf's public API is used, and pytest is not.
"""

from benchmarks.harness.comparing import Verdict, assert_same, differences, judge
from benchmarks.harness.observing import copied, observe, observe_step, observing, seed
from benchmarks.harness.rules import RULES, Places, Rule

__all__ = [
    "RULES",
    "Places",
    "Rule",
    "Verdict",
    "assert_same",
    "copied",
    "differences",
    "judge",
    "observe",
    "observe_step",
    "observing",
    "seed",
]
