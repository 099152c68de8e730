"""A trace and a budget -> the fastest Policy that fits.

`recording` traces the plain step, and `chain` cuts it into module calls. `keep_search` finds the `keep` lists
worth having, and `options` prices every strategy of every call by its `simulation`. `solver` chooses among
them, `writing` turns the choice into rules, and `planning` has `estimate` confirm those. `tiling` has the
rules with tiles.
"""

from ckconf.planner.budget import plan
from ckconf.planner.planning import Planner

__all__ = ["Planner", "plan"]
