"""Patches that have Inductor, which writes the kernels, draw, round and hold what uncompiled code does."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from ckconf._torch.missing import COMPILED, explained
from ckconf._torch.opaque import fill_of, fills_with_their_strides, own_ops
from ckconf._torch.resampling import resampling_kept_whole

_SETTINGS = {
    "fallback_random": True,  # eager's random numbers
    # Else backward compares a rounded maximum with operands that are not rounded, and finds none equal.
    "emulate_precision_casts": True,
    "pattern_matcher": False,  # it would swap in attention kernels that draw other masks
    "layout_optimization": False,  # eager's strides, on which a mask and the next module depend
    "reorder_for_locality": False,  # which would move random ops too
    "triton.cudagraphs": False,
}
# Older releases skip a cast to 16 bits and back in a CPU's kernels, whatever `emulate_precision_casts` says.
_SKIPS_ROUNDING = "torch._inductor.codegen.cpp.CppKernel.cache_dtype_convert"


@contextmanager
def like_eager() -> Iterator[dict[str, Any]]:
    """Applies the patches, and yields the settings of Inductor that go with them."""
    with explained(COMPILED):
        from torch._inductor import custom_graph_pass

    getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass).register(
        _DrawsInOrder
    )
    with (
        patch(_SKIPS_ROUNDING, lambda *_: None, create=True),
        fills_with_their_strides(),
        _draws_given_their_strides(),
        _results_kept_apart(),
        _tensors_freed_on_time(),
        _intermediates_not_stored(),
        resampling_kept_whole(),
    ):
        yield _SETTINGS | {"_pre_fusion_custom_pass": _DrawsInOrder()}


def eager_op_of(node: Node) -> tuple[Any, Any]:
    """The op that the compiler has broken up into this node and others, and a number for its call."""
    return fill_of(node) or node.meta.get("original_aten", node.target), node.meta.get("seq_nr")


class _DrawsInOrder:
    """Inductor would move a random op that no other depends on, and so give each the other's numbers."""

    @explained(COMPILED)
    def __call__(self, nodes: list[Any]) -> list[Any]:
        from torch._inductor.dependencies import WeakDep

        draws = [node for node in nodes if _draws(getattr(node.node, "op_overload", None))]
        for earlier, later in itertools.pairwise(draws):
            names = (next(iter(each.get_buffer_names())) for each in (earlier, later))
            later.add_fake_dep(WeakDep(next(names), next(names), is_fake=True))
        if len(draws) > 1:
            draws[0].scheduler.compute_ancestors()
        return nodes

    def uuid(self) -> str:
        # All that torch's cache knows of this file's patches.
        return "ckconf: order, strides, rounding, frees, intermediates"


def _draws(op: Any) -> bool:
    is_repeated = getattr(op, "__name__", "") == "run_and_save_rng_state"
    return is_repeated or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


@explained(COMPILED)
def _draws_given_their_strides() -> Any:
    """Inductor would lay out a random op's operand as suits it, and differently in forward and backward."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.lowering import constrain_to_fx_strides

    lower = GraphLowering.call_function

    def constrained(graph: Any, op: Any, args: Any, kwargs: Any) -> Any:
        is_repeated = getattr(op, "__name__", "").endswith("_rng_state")
        inner = next((each for each in args if is_repeated and _draws(each)), op)
        # Attention's masks follow no strides, and its bias must stay broadcast.
        if _draws(inner) and "attention" not in str(inner) and graph.current_node.target is op:
            args, _ = constrain_to_fx_strides(graph.current_node, *args)
        return lower(graph, op, args, kwargs)

    return patch.object(GraphLowering, "call_function", constrained)


@explained(COMPILED)
def _results_kept_apart() -> Any:
    """Inductor drops a `clone` or a `* 1.0`, and the result would then be another one, or a saved tensor.

    So each result's memory is copied by an op that it cannot drop, which stays only if it has dropped one.
    """
    from torch._inductor import compile_fx

    name, copy = "_recursive_joint_graph_passes", own_ops().copy.default
    simplify = getattr(compile_fx, name)

    def simplified(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        for maker in _makers_of_results(joint):
            with joint.graph.inserting_after(maker):
                node = joint.graph.call_function(copy, (maker,))
            node.meta = maker.meta | {"ckconf_copies": maker.name}
            maker.replace_all_uses_with(node, partial(operator.is_not, node))
        with patch.object(compile_fx, name, simplify):  # it calls itself for the graphs inside
            joint = simplify(joint, *args, **kwargs) or joint
        for node in joint.graph.find_nodes(op="call_function", target=copy):
            (source,) = node.all_input_nodes
            if node.meta.get("ckconf_copies") == source.name:
                node.replace_all_uses_with(source)
                joint.graph.erase_node(node)
        joint.recompile()
        return joint

    return patch.object(compile_fx, name, simplified)


def _makers_of_results(joint: GraphModule) -> list[Node]:
    """The nodes that allocate what forward returns, or returns views of."""
    first: dict[Any, Node] = {}
    makers: dict[Node, None] = {}
    results = set(joint.graph.output_node().all_input_nodes)
    for node in joint.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            maker = first.setdefault(value.untyped_storage(), node)
            if node in results and "backward" not in maker.meta.get("partitioner_tag", ""):
                makers[maker] = None
    return [maker for maker in makers if maker.op == "call_function"]


@contextmanager
def _tensors_freed_on_time() -> Iterator[None]:
    """Stops two ways in which the compiler holds a tensor for longer than uncompiled code does.

    - It fuses light ops that have a heavy one between them. Where one feeds the other element by element that
      saves a tensor, but otherwise the earlier one's operands wait, or the later one's results come early.
    - It joins a CPU's loops into one function, and frees nothing until the last has ended.
    """
    with explained(COMPILED):
        from torch._inductor.choices import InductorChoices
        from torch._inductor.codegen.cpp import CppScheduling

        can_fuse = InductorChoices.can_fuse

    def can_fuse_in_place(scheduler: Any, one: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
        if one.is_reduction() or not one.get_operation_names() & other.ancestors:
            first, last = min(one.min_order, other.min_order), max(one.max_order, other.max_order)
            if any(first < node.min_order < last and node.is_extern() for node in scheduler.nodes):
                return False
        return can_fuse(scheduler, one, other, *args, **kwargs)

    with (
        patch.object(InductorChoices, "can_fuse", staticmethod(can_fuse_in_place)),
        patch.object(CppScheduling, "ready_to_flush", lambda _: True),
    ):
        yield


@contextmanager
def _intermediates_not_stored() -> Iterator[None]:
    """Inductor stores a value, and does not compute it at each use, if it is costly or has many operands.

    - It would store values from inside an op that it has broken up, such as the exponentials of a softmax.
      Uncompiled code has no such tensor, and it is in float32 even if the op is not.
    - It would count a norm's statistics and weights as operands, though they take next to no memory.
    """
    with explained(COMPILED):
        from torch._inductor.ir import Pointwise, StorageBox
        from torch._inductor.utils import convert_shape_to_inductor
        from torch._inductor.virtualized import V

        rules = {
            name: getattr(StorageBox, name) for name in ("should_realize_on_reuse", "has_exceeded_max_reads")
        }

    def is_smaller(tensor: Any, elements: Any) -> bool:
        return V.graph.sizevars.statically_known_lt(tensor.get_numel(), elements)

    def large_operands(box: Any) -> int:
        return sum(not is_smaller(read, box.get_numel()) for read in box.get_reads())

    def narrowed(rule: Callable[..., bool]) -> Callable[..., bool]:
        def stores(box: Any, *args: Any, **kwargs: Any) -> bool:
            node = V.graph.current_node
            result = node.meta.get("val") if node else None
            if (
                not isinstance(box.data, Pointwise)
                or not isinstance(result, torch.Tensor)
                or is_smaller(box, *convert_shape_to_inductor([result.numel()]))  # it is being broadcast
            ):
                return rule(box, *args, **kwargs)
            if _is_inside_an_op(node):
                return False
            with patch.object(StorageBox, "num_reads", large_operands):
                return rule(box, *args, **kwargs)

        return stores

    patches: dict[str, Any] = {name: narrowed(rule) for name, rule in rules.items()}
    with patch.multiple(StorageBox, **patches):
        yield


def _is_inside_an_op(node: Node) -> bool:
    """Whether a later part of the same eager op uses it. By name, as older releases note a copy of the op."""
    call = eager_op_of(node)
    return str(node.target) != str(call[0]) and any(
        str(eager_op_of(user)) == str(call) for user in node.users
    )
