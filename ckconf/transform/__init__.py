"""Policy and model -> which module gets what -> wrappers on, wrappers off."""

from ckconf.transform.assignment import Assignment, RuleSummary, Ruling
from ckconf.transform.decide import assign
from ckconf.transform.folding import fold_names, summarize_names
from ckconf.transform.handle import Handle, applied, fallback_notes, idle_notes, install, run_notes
from ckconf.transform.roles import find_blocks, find_roles
from ckconf.transform.tree import canonical_names, is_compiled

__all__ = [
    "Assignment",
    "Handle",
    "RuleSummary",
    "Ruling",
    "applied",
    "assign",
    "canonical_names",
    "fallback_notes",
    "find_blocks",
    "find_roles",
    "fold_names",
    "idle_notes",
    "install",
    "is_compiled",
    "run_notes",
    "summarize_names",
]
