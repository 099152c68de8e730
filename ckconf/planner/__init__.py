"""A step and a budget -> the fastest Policy that fits.

`recording` traces the plain step, and `chain` cuts it into stages, each one call of a module. A strategy is
what a rule does to a stage, and `keep_search` finds the selective ones. `options` lists the strategies for
each stage or run of stages, priced by `simulation` and `costs`. `solver` chooses among the options, `writing`
turns the choice into rules, and `planning` confirms those with `estimate`.
"""

from ckconf.planner.budget import plan
from ckconf.planner.planning import Planner

__all__ = ["Planner", "plan"]
