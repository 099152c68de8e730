"""Has a compiled graph add up the terms of a sum as they come, as uncompiled code does.

The compiler would fuse the whole sum into one kernel, and hold every term until then: the result of each
parallel branch, or a gradient for each use of a weight.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ckconf._torch.graphs import forward_nodes
from ckconf._torch.inductor import eager_op_of
from ckconf._torch.opaque import own_ops
from ckconf.graph.ops import facts_of

_MOST_FUSED = 3  # terms, as from attention's queries, keys and values


def sum_in_steps(joint: GraphModule) -> None:
    forward = dict.fromkeys(forward_nodes(joint))
    backward = [node for node in joint.graph.nodes if node.op == "call_function" and node not in forward]
    apart: list[Node] = []
    for partials in _sums_among(forward).values():
        if (terms := len(partials) + 2) > _MOST_FUSED:
            # Each branch would compute the sum's gradient for itself, and hold its operands until then.
            apart += partials + [node for node in backward if _is_shared_by(node, terms)]
    for total, partials in _sums_among(backward).items():
        # A weight's gradient is a result of the graph, and may be larger than all that the graph reads.
        if len(partials) + 2 > _MOST_FUSED or joint.graph.output_node() in total.users:
            apart += partials
    for node in dict.fromkeys(apart):
        copy = _give_copy(node, list(node.users), after=node)
        # One kernel would serve all the branches, and make all their gradients at once.
        by_op: dict[Any, list[Node]] = {}
        for user in sorted(user for user in copy.users if not _is_heavy(user)):
            by_op.setdefault(eager_op_of(user)[1], []).append(user)
        for serial, users in enumerate(by_op.values() if len(by_op) > _MOST_FUSED else (), 1):
            _give_copy(copy, users, after=users[0].prev, serial=serial)


def _give_copy(node: Node, users: list[Node], *, after: Node, serial: int = 0) -> Node:
    with node.graph.inserting_after(after):
        copy = node.graph.call_function(own_ops().copy.default, (node, serial))
    copy.meta = node.meta | {"val": torch.empty_like(node.meta["val"])}
    for user in users:
        user.replace_input_with(node, copy)
    return copy


def _is_shared_by(node: Node, branches: int) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and len(node.users) >= branches


def _sums_among(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each sum, the partial sums that a term from a further heavy op is added to."""
    # For each node, the heavy ops whose results a kernel would read if all light ops before it were fused.
    reads: dict[Node, frozenset[Node]] = {}
    steps: dict[Node, list[Node]] = {}
    for node in nodes:
        operands = [each for each in node.all_input_nodes if each in reads]
        reads[node] = (
            frozenset([node]) if _is_heavy(node) else frozenset().union(*map(reads.__getitem__, operands))
        )
        if node.target is torch.ops.aten.add.Tensor:
            steps[node] = []
            for each in operands:
                if each in steps and len(each.users) == 1:
                    # Adding a bias makes no partial sum.
                    is_sum = sum(bool(reads.get(term)) for term in each.all_input_nodes) > 1
                    is_partial = is_sum and reads[each] < reads[node]
                    steps[node] += steps.pop(each) + [each] * is_partial
    return steps


def _is_heavy(node: Node) -> bool:
    """Whether it is a kernel of its own. So is a backward op that the compiler has not broken up."""
    if not hasattr(node.target, "namespace"):
        return False
    facts = facts_of(node.target)
    is_foreign = node.target.namespace not in ("aten", "prims", "inductor")
    return facts.family is not None or is_foreign or facts.name.endswith("_backward")
