"""Rules that several peers have in common."""

from dataclasses import replace
from typing import Any

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.schema import Keep, Match, Rule, Select


def blocks(**keys: Any) -> Rule:
    return Rule(name="blocks", match=Match(role="block"), **keys)


def chunked_head() -> Rule:
    """Optional, since a config may ask for a fused loss for a model that has no such head."""
    return Rule(name="head", match=Match(role="head"), mode="chunked_loss", optional=True)


def offloading(config: PeerConfig, rule: Rule | None, key: str) -> Rule:
    """For a trainer that offloads all that autograd saves."""
    config.notes.append(f"{key}: only what the blocks hold is offloaded, not what lies outside them.")
    return replace(rule or blocks(mode="none"), offload="cpu")


def with_keys(rules: list[Rule], *wanted: Rule, **keys: Any) -> list[Rule]:
    """Gives the keys to the rules that have the names of those `wanted`, and adds any that is missing."""
    names, present = {rule.name for rule in wanted}, {rule.name for rule in rules}
    rules = [*(rule for rule in wanted if rule.name not in present), *rules]
    return [replace(rule, **keys) if rule.name in names else rule for rule in rules]


def each_nth_block(n: int, **keys: Any) -> Rule:
    """Blocks n-1, 2n-1, ...: those whose number, counted from 1, n divides. 0 means all, as 1 does."""
    return blocks(select=Select(every=n, offset=n - 1) if n > 1 else None, **keys)


def per_op_blocks(config: PeerConfig) -> Rule:
    """torchtitan's per-op recipe, which OLMo-core has too."""
    config.notes.append(
        "the per-op recipe counts only aten::mm, and also keeps float8's scale reductions; here every matmul "
        "counts, and those reductions run again."
    )
    keep = (Keep(ops=("attention", "collective")), Keep(ops=("matmul",), every=2))
    return blocks(mode="selective", keep=keep)


def drop_compiler_budget(config: PeerConfig, mode_key: str, budget_key: str) -> None:
    for key in (mode_key, budget_key):
        config.drop(key, "there torch.compile chooses the ops; 'ckconf plan budget=SIZE' does that job here")
