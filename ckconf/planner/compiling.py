"""Planning with `compile=True`: what fused ops cost, and which of a plan's rules get the key."""

from dataclasses import dataclass, replace

from torch import nn

from ckconf.graph.ops import facts_of
from ckconf.memory.tracing.tracer import TracedOp
from ckconf.planner.costs import Costs
from ckconf.policy import Match, Policy, Rule
from ckconf.policy.schema import TILING_MODES
from ckconf.transform import assign, find_blocks

_OPS_IN_A_KERNEL = 3  # a guess at the light ops that share one pass over memory
_OTHER_BLOCKS = Rule(name="compiled", match=Match(role="block"), mode="none", compile=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _FusedCosts(Costs):
    def seconds(self, call: TracedOp) -> float:
        facts = facts_of(call.op)
        return super().seconds(call) / (1 if facts.family or facts.random else _OPS_IN_A_KERNEL)


def fused(costs: Costs) -> Costs:
    """A graph follows no op in Python. `recording` is a divisor, so it stays above zero."""
    return _FusedCosts(**vars(replace(costs, recording=costs.recording / 100)))


def with_compile(model: nn.Module, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """The key goes on tiles, and on each block whose rule a graph can carry out."""
    rules = tuple(replace(rule, compile=_can_compile(rule)) for rule in rules)
    ruled = {each.module for each in assign(model, Policy(rules=rules)).placements}
    inside = {each for module in ruled for each in module.modules()}
    is_idle = all(block in inside for block in find_blocks(model).values())
    return rules if is_idle else (_OTHER_BLOCKS, *rules)


def _can_compile(rule: Rule) -> bool:
    drops_outputs = rule.group is not None or rule.drop_output
    return (
        (rule.match.role == "block" or rule.mode in TILING_MODES)
        and not (rule.nested and rule.mode not in TILING_MODES)
        and not (rule.mode == "selective" and drops_outputs)
        and rule.offload_weights == "none"
    )
