"""The rules with tiles that a plan may use. They are those of the built-in `long_context`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from torch import nn

from ckconf.policy import Policy, Rule, load_policy
from ckconf.transform import assign


def rules_that_match(model: nn.Module, *names: str) -> tuple[Rule, ...]:
    """Those of the named rules that have a module to go on."""
    rules = [rule for rule in load_policy("builtin:long_context").rules if rule.name in names]
    assignment = assign(model, Policy(rules=tuple(replace(rule, optional=True) for rule in rules)))
    placed = {placement.rule.name for placement in assignment.placements}
    return tuple(replace(rule, optional=rule.name != "head") for rule in rules if rule.name in placed)


def tiled_blocks(model: nn.Module, offload: Literal["cpu", "disk"] | None) -> Iterator[tuple[Rule, ...]]:
    """Policies that recompute every block and tile its parts, roughly from the fastest to the slowest."""
    for blocks in rules_that_match(model, "blocks"):
        plain = replace(blocks, offload="none")
        few = rules_that_match(model, "mlp", "head")
        every = rules_that_match(model, "adapters", "norms", "mlp", "head")
        yield plain, *few
        yield plain, *every
        if offload is not None:
            yield replace(blocks, offload=offload), *every
        attention = (replace(rule, mode="full") for rule in rules_that_match(model, "attention"))
        yield replace(blocks, offload=offload or "none"), *attention, *every
        yield replace(plain, group="sqrt"), *every
