"""Has the backward of a user's compiled graph recompute from the values that its forward read.

The compiler saves a graph's input by reference, even a buffer that the same graph goes on to update.
"""

import weakref
from functools import cache, wraps
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ckconf._torch.compiler import runs_while_tracing
from ckconf._torch.graphs import forward_nodes
from ckconf._torch.missing import COMPILED, explained

aten = torch.ops.aten

# By the tracing context of each graph that has a region. Other graphs are left as they are.
_small_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@runs_while_tracing
def save_copies_of_changing_inputs(small_bytes: int) -> None:
    """The graph being traced will copy the inputs that it changes, and small ones with no gradient."""
    with explained(COMPILED):
        _intercept_partitions()
        _small_bytes[torch._guards.TracingContext.get()] = small_bytes


@cache
@explained(COMPILED)
def _intercept_partitions() -> None:
    """The backend is the user's. Whichever partitioner it has ends by calling this function."""
    from torch._functorch import partitioners

    split = partitioners._extract_fwd_bwd_modules

    @wraps(split)
    def splitting(joint: GraphModule, saved_values: list[Node], *args: Any, **kwargs: Any) -> Any:
        if (context := torch._guards.TracingContext.try_get()) in _small_bytes:
            # First, as torch wants some kinds last. It drops those that backward does not read.
            saved_values[:0] = _read_through_copies(joint, _changing_inputs(joint, _small_bytes[context]))
        return split(joint, saved_values, *args, **kwargs)

    partitioners._extract_fwd_bwd_modules = splitting  # type: ignore[assignment]


@explained(COMPILED)
def _changing_inputs(joint: GraphModule, small_bytes: int) -> list[Node]:
    from torch._functorch._aot_autograd.descriptors import GradAOTOutput, InputMutationAOTOutput

    results = joint.graph.output_node().meta.get("desc", ())
    trained = [each.grad_of for each in results if isinstance(each, GradAOTOutput)]
    written_after = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    written = {node.args[0] for node in joint.graph.find_nodes(op="call_function", target=aten.copy_.default)}
    tensors = {
        node: value
        for node in joint.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.layout is torch.strided
    }
    # Python's floats arrive as tensors on the CPU, where an accelerator's graph should have no kernel.
    devices = {value.device for node, value in tensors.items() if node.meta.get("desc") in trained}

    def may_change(node: Node, value: torch.Tensor) -> bool:
        if node in written or node.meta.get("desc") in written_after:
            return True
        is_small = isinstance(count := value.numel(), int) and count * value.itemsize <= small_bytes
        is_state = value.device in devices and node.meta.get("desc") not in trained
        return is_small and is_state and value.is_contiguous()

    return [node for node, value in tensors.items() if may_change(node, value)]


def _read_through_copies(joint: GraphModule, inputs: list[Node]) -> list[Node]:
    """Backward's own ops go on reading the input itself, as they do uncompiled."""
    forward, copies = set(forward_nodes(joint)), []
    for node in inputs:
        if readers := [user for user in node.users if user in forward and not _writes(user)]:
            with joint.graph.inserting_before(min(readers)):
                copy = joint.graph.call_function(aten.clone.default, (node,))
            copy.meta = {"val": torch.empty_like(node.meta["val"]), "partitioner_tag": "is_forward"}
            for reader in readers:
                reader.replace_input_with(node, copy)
            copies.append(copy)
    return copies


def _writes(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))
