"""YAML -> Policy: the schema, the search path and merging. Nothing here imports torch."""

from ckconf.policy.loader import PolicyLike, load_layers, load_policy
from ckconf.policy.patterns import fullmatch, glob_to_regex
from ckconf.policy.schema import FAMILIES, Keep, Match, Policy, Rule, Select, Validate
from ckconf.policy.search import SearchPath, conf_dir
from ckconf.policy.units import format_size, parse_percent, parse_size

__all__ = [
    "FAMILIES",
    "Keep",
    "Match",
    "Policy",
    "PolicyLike",
    "Rule",
    "SearchPath",
    "Select",
    "Validate",
    "conf_dir",
    "format_size",
    "fullmatch",
    "glob_to_regex",
    "load_layers",
    "load_policy",
    "parse_percent",
    "parse_size",
]
