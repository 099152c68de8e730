"""Marks each node of a traced forward as held for backward or computed again, as a rule says."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ckconf._torch.autograd import nodes_since
from ckconf._torch.estimating import is_view
from ckconf._torch.graphs import (
    NotCompiled,
    bytes_of,
    cotangents_of,
    forward_nodes,
    modules_around,
    traced_results,
)
from ckconf._torch.inductor import eager_op_of
from ckconf._torch.opaque import own_ops
from ckconf.graph.graph import Graph, Op, Save, Storage
from ckconf.graph.keep import KeepFilter
from ckconf.graph.ops import OpFacts, facts_of
from ckconf.graph.partition import partition

aten = torch.ops.aten

_KNOWN_OPS = ("aten::", "prims::", "inductor::", "ckconf::", "higher_order::flex_attention")
_FEEDS = "one of its results feeds another, and a graph would hide that gradient"


def mark_for_the_compilers_choice(joint: GraphModule) -> None:
    for node in _readers_of_changed_inputs(joint):
        _mark(node, is_held=True)


def mark_for_full(joint: GraphModule) -> None:
    _draw_masks_apart(joint)
    _mark_all(joint, _readers_of_changed_inputs(joint))


def mark_for_selective(joint: GraphModule, keep: KeepFilter) -> None:
    _draw_masks_apart(joint)
    kept = set(_kept(joint, keep)) | _readers_of_changed_inputs(joint)
    nodes = forward_nodes(joint)
    made = [node for node in nodes if _owner(node) is node and bytes_of(node)]
    numbers = {node: number for number, node in enumerate(made)}
    storages = [Storage(bytes_of(node), "private") for node in made]
    for node in joint.graph.find_nodes(op="placeholder"):
        numbers[node] = len(storages)
        storages.append(Storage(bytes_of(node), "imported"))

    # Each result of an op with several counts as an op of its own.
    events: list[Op | Save] = []
    for node in made:
        owners = map(_owner, _maker(node).all_input_nodes)
        reads = tuple(dict.fromkeys(numbers[each] for each in owners if each in numbers))
        events.append(Op(_facts(node), reads=reads, makes=(numbers[node],)))
    saved = map(_owner, _read_by_backward(joint))
    events += (Save(numbers[node], "") for node in saved if node in numbers)
    places = {numbers[node] for node in made if node in kept or _maker(node) in kept}
    parts = partition(Graph(tuple(events), tuple(storages), (), ()), places)
    again = {value.storage for recipe in parts.recipes for value in recipe.outputs}
    _mark_all(joint, {node for node in made if numbers[node] not in again})


def refuse_saving_changed_inputs(forward: GraphModule, outputs: int) -> None:
    """Backward would read what forward has written since."""
    results: Any = forward.graph.output_node().args[0]
    if not _changed_inputs(forward).isdisjoint(map(_owner, results[outputs:])):
        raise NotCompiled("its backward needs a tensor that its forward changes in place")


def refuse_results_that_feed_others(joint: GraphModule) -> None:
    """Autograd would not see the gradient that passes from one to the other inside the graph."""
    outputs: Any = joint.graph.output_node().args[0]
    results, fed = {_owner(outputs[number]) for number in cotangents_of(joint).values()}, set()
    for node in forward_nodes(joint):
        if not _is_length(node) and any(each in results or each in fed for each in node.all_input_nodes):
            fed.add(node)
    if results & fed:
        raise NotCompiled(_FEEDS)


def refuse_views_that_feed_others(traced: GraphModule) -> None:
    """Likewise. The compiler makes such a result anew after the graph has run, so it has no cotangent."""
    results = [each for each in traced_results(traced) if each.grad_fn is not None]
    behind = {following for node in nodes_since(0, results) for following, _ in node.next_functions}
    if any(is_view(each) and each.grad_fn in behind for each in results):
        raise NotCompiled(_FEEDS)


def _mark_all(joint: GraphModule, held: Collection[Node]) -> None:
    """Only what backward needs is marked. The compiler would save the operands of anything else that is."""
    pending, seen = list(_read_by_backward(joint)), set()
    while pending:
        node = pending.pop()
        if node in seen or node.op != "call_function" or _is_length(node):
            continue
        seen.add(node)
        maker = _maker(node)
        results = [user for user in maker.users if user.target is operator.getitem] or [maker]
        if maker in held or all(each in held for each in results) or _is_copy_to_write_to(maker):
            _mark(maker, is_held=True)
        elif _is_op(maker) and not _facts(node).name.startswith(_KNOWN_OPS):
            raise NotCompiled(
                f"the rule runs {_facts(node).name} again, which may draw random numbers unseen"
            )
        elif node not in held:
            _mark(node, is_held=False)
            pending += node.all_input_nodes


def _read_by_backward(joint: GraphModule) -> list[Node]:
    forward = dict.fromkeys(forward_nodes(joint))
    outside = (node for node in joint.graph.nodes if node not in forward and node.op != "output")
    read = {each for node in outside if not _is_length(node) for each in node.all_input_nodes}
    return [node for node in forward if node in read]


def _mark(node: Node, *, is_held: bool) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if is_held else CheckpointPolicy.PREFER_RECOMPUTE


def _kept(joint: GraphModule, keep: KeepFilter) -> Iterator[Node]:
    """The results of the ops that `keep` covers, without what is only a step towards one."""
    for op, nodes in _eager_ops(joint):
        facts, running, last = facts_of(op), modules_around(nodes[0]), nodes[-1]
        if facts.ignorable:
            continue
        if keep.keeps(facts, running):
            inside = set(nodes)
            for node in nodes:
                later = (user for user in node.users if user.meta.get("partitioner_tag") != "is_backward")
                if node is last or not inside.issuperset(later) or facts_of(node.target).family:
                    yield _owner(node)


def _eager_ops(joint: GraphModule) -> list[tuple[Any, list[Node]]]:
    """The ops that an uncompiled forward would call, each with the nodes that it has become."""
    found: list[tuple[Any, list[Node]]] = []
    latest = None
    for node in filter(_is_op, forward_nodes(joint)):
        op, number = eager_op_of(node)
        # By name, as older releases note a copy of the op. One that is still whole has no other nodes.
        is_whole = str(node.target) == str(op)
        if is_whole or (str(op), number) != latest:
            found.append((op, []))
        found[-1][1].append(node)
        latest = None if is_whole else (str(op), number)
    return found


def _draw_masks_apart(joint: GraphModule) -> None:
    """As a CPU's dropout does uncompiled, so that its mask can be held or drawn again without its input."""
    graph = joint.graph

    def add(op: Any, value: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(op, args, kwargs)
        node.meta = dropout.meta | {"val": value, "original_aten": op}
        node.meta.pop("tensor_meta", None)
        return node

    for serial, dropout in enumerate(
        graph.find_nodes(op="call_function", target=aten.native_dropout.default)
    ):
        (source, chance, is_training), (result, mask) = dropout.args, dropout.meta["val"]
        is_plain = is_training is True and isinstance(chance, float) and chance < 1
        if not (is_plain and mask.device.type == "cpu" and source.meta["val"].is_contiguous()):
            continue
        with graph.inserting_before(dropout):
            sizes = enumerate(mask.shape)
            shape = [
                size if type(size) is int else add(aten.sym_size.int, size, source, at) for at, size in sizes
            ]
            # Not torch's `bernoulli`: older releases may fuse the mask's readers ahead of the draw.
            fill: Any = str(aten.bernoulli_.float), -1 - serial, shape, [], None, [1 - chance]
            drawn = add(own_ops().draw.default, mask, *fill, dtype=torch.bool, device=mask.device)
            scaled = add(
                aten.mul.Tensor, result, add(aten.mul.Tensor, result, source, drawn), 1 / (1 - chance)
            )
        for user in list(dropout.users):
            user.replace_all_uses_with(drawn if user.args[1] else scaled)
            graph.erase_node(user)
        graph.erase_node(dropout)


def _changed_inputs(graph: GraphModule) -> set[Node]:
    return {
        _owner(node.args[0]) for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    }


def _readers_of_changed_inputs(joint: GraphModule) -> set[Node]:
    changed = _changed_inputs(joint)
    return {
        node
        for node in filter(_is_op, forward_nodes(joint))
        if not (_facts(node).ignorable or _facts(node).writes)
        and not changed.isdisjoint(map(_owner, node.all_input_nodes))
    }


def _is_copy_to_write_to(node: Node) -> bool:
    """The compiler's own, of an input that needs a gradient. The input is written after the graph has run."""
    is_copy = node.target is aten.clone.default and node.all_input_nodes[0].op == "placeholder"
    return is_copy and not node.stack_trace


def _is_op(node: Node) -> bool:
    """As against picking a result, or arithmetic on lengths."""
    return node.op == "call_function" and hasattr(node.target, "namespace")


def _is_length(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _maker(node: Node) -> Any:
    return node.args[0] if node.target is operator.getitem else node


def _facts(node: Node) -> OpFacts:
    return facts_of(_maker(node).target)


def _owner(node: Any) -> Any:
    """The node whose memory this one views, or else itself."""
    while isinstance(node, Node) and _is_op(_maker(node)) and _facts(node).ignorable:
        if _is_length(node) or not _maker(node).all_input_nodes:
            break
        node = _maker(node).all_input_nodes[0]
    return node
