"""Has a compiled backward add up a tensor's gradients as they come, as autograd does.

The compiler would fuse the whole sum into one kernel, and hold every term until then: a gradient for each use
of a weight.
"""

import torch
from torch.fx import GraphModule, Node

from ckconf._torch.graphs import forward_nodes
from ckconf._torch.opaque import own_ops
from ckconf.graph.ops import facts_of

_MOST_FUSED = 3  # terms, as from attention's queries, keys and values


def sum_in_steps(joint: GraphModule) -> None:
    graph, forward = joint.graph, set(forward_nodes(joint))
    # For each node, the heavy ops whose results a kernel would read if all light ops before it were fused.
    reads: dict[Node, frozenset[Node]] = {}
    # For each sum, the partial sums that a term from a further heavy op is added to.
    steps: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node in forward:
            continue
        operands = [each for each in node.all_input_nodes if each in reads]
        is_heavy = hasattr(node.target, "namespace") and facts_of(node.target).family is not None
        reads[node] = frozenset([node]) if is_heavy else frozenset().union(*map(reads.__getitem__, operands))
        if node.target is torch.ops.aten.add.Tensor:
            steps[node] = []
            for each in operands:
                if each in steps and len(each.users) == 1:
                    steps[node] += steps.pop(each) + ([each] if reads[each] < reads[node] else [])
    for total, partials in steps.items():
        # A weight's gradient is a result of the graph, and may be larger than all that the graph reads.
        if len(partials) + 2 > _MOST_FUSED or graph.output_node() in total.users:
            for partial in partials:
                (user,) = partial.users
                with graph.inserting_after(partial):
                    copy = graph.call_function(own_ops().copy.default, (partial,))
                copy.meta = partial.meta | {"val": torch.empty_like(partial.meta["val"])}
                user.replace_input_with(partial, copy)
