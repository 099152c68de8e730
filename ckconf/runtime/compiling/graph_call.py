"""One call of a compiled graph: the compiling that it may begin with, and its node in autograd's graph."""

import sys
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ckconf._torch.autograd import graph_is_retained
from ckconf._torch.graphs import CompiledGraph, NotCompiled, custom_functions_in
from ckconf._torch.ops import tree_leaves
from ckconf.graph.keep import KeepFilter
from ckconf.runtime.call import Forward
from ckconf.runtime.compiling import marking
from ckconf.runtime.compiling.sums import sum_in_steps
from ckconf.runtime.modes.tiling.gradients import needs_whole_graph
from ckconf.runtime.region import Region


class GraphCall:
    """`partition` is the mode whose tensors the graph holds. Under `none` the compiler chooses them."""

    def __init__(self, region: Region, partition: str) -> None:
        self.region, self._partition = region, partition
        self._began, self._is_compiling = time.monotonic(), False
        self._own_functions = 0

    def call(
        self,
        module: nn.Module,
        forward: Forward,
        args: Any,
        kwargs: Any,
        *,
        finish: Callable[[Any], Any] | None = None,
        dynamic: bool | None = None,
    ) -> Any:
        """Raises `NotCompiled` before anything has run. `finish` applies one `autograd.Function`."""
        is_plain = isinstance(forward, partial) and forward.args == (module,) and not forward.keywords
        if not is_plain and any(entry.inside for entry in self.region.spec.keep):
            raise NotCompiled("another `forward` hides from the compiler which submodules `keep` names")
        self._own_functions = finish is not None
        purpose: Hashable = self._partition, self.region.spec.keep, finish
        compilation = self.region.graphs.of(module, purpose, dynamic=dynamic)
        unbound = forward.func if isinstance(forward, partial) and is_plain else partial(_without, forward)
        return compilation(self, module, unbound, args, kwargs, finish)

    def call_function(self, function: Forward, args: Any, *, purpose: Hashable) -> Any:
        """Likewise, for a function that the region's mode has made."""
        module = self.region.module
        return self.region.graphs.of(module, purpose)(self, module, partial(_without, function), args, {})

    def compiling(self, traced: GraphModule) -> None:
        if custom_functions_in(traced) > self._own_functions:
            raise NotCompiled("it has a backward in Python, whose state a graph would read too early")
        marking.refuse_views_that_feed_others(traced)
        self._is_compiling = True
        _say(f"compiling {self.region.label}, for it and the modules like it")

    def choose(self, joint: GraphModule) -> None:
        marking.refuse_results_that_feed_others(joint)
        sum_in_steps(joint)
        if self._partition == "selective":
            marking.mark_for_selective(joint, keep := KeepFilter(self.region.spec.keep, is_compiled=True))
            self.region.note_kept(keep.used())
        elif self._partition == "none":
            marking.mark_for_the_compilers_choice(joint)
        else:
            marking.mark_for_full(joint)

    def check(self, forward: GraphModule, outputs: int) -> None:
        marking.refuse_saving_changed_inputs(forward, outputs)

    def run(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Any:
        if self._is_compiling:
            graphs, seconds = self.region.graphs, time.monotonic() - self._began
            graphs.count, graphs.seconds = graphs.count + 1, graphs.seconds + seconds
            _say(f"compiled {self.region.label} in {seconds:.0f} s")
        earlier = {each.grad_fn for each in inputs if isinstance(each, Tensor)}
        results = graph.run(*inputs)
        nodes = {each.grad_fn for each in tree_leaves(results) if isinstance(each, Tensor)}
        if (node := _node_of_graph(nodes, earlier)) is not None:
            _Backward(self.region, node, graph.sources)
        return results


def _without(forward: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _say(line: str) -> None:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank()):
        print(f"ckconf: {line}", file=sys.stderr, flush=True)


def _node_of_graph(nodes: set[Any], earlier: set[Any]) -> Any:
    """A result that views another, or an input that was written to, has a node of its own in between."""
    pending = list(nodes - earlier - {None})
    while pending:
        node = pending.pop(0)
        if node.name() == "CompiledFunctionBackward":
            return node
        pending += {following for following, _ in node.next_functions} - earlier - {None}
    return None


class _Backward:
    """Keeps a graph's one node from differing from the many that it replaces.

    The graph takes zeros for the cotangent of an unused result. That is put right for the calls that have
    run, and the region's later calls are not compiled.
    """

    def __init__(self, region: Region, node: Any, sources: Sequence[frozenset[int]]) -> None:
        self._region, self._sources = region, sources
        self._wanted, self._unused = frozenset[int]().union(*sources), frozenset[int]()
        self._is_spent = False
        node.register_prehook(self._before)
        if len(self._wanted) > 1:
            devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            self._is_scaled = torch.float16 in map(torch.get_autocast_dtype, devices)
            node.register_hook(self._after)

    def _before(self, cotangents: Sequence[Tensor | None]) -> None:
        if any(needs_whole_graph(each) for each in cotangents if each is not None):
            raise self._refusal(
                "a compiled backward can serve neither create_graph=True nor batched gradients"
            )
        if self._is_spent:
            raise self._refusal("a compiled call has one backward for all of its results, and that has run")
        self._unused = frozenset(number for number in self._wanted if cotangents[number] is None)
        self._is_spent = bool(self._unused) and not graph_is_retained()

    def _after(self, gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...] | None:
        if not self._unused:
            return None
        self._region.habits.has_unused_results = True
        # Zeros would have the optimizer move a weight.
        pairs = zip(self._sources, gradients, strict=True)
        left = tuple(None if sources and sources <= self._unused else each for sources, each in pairs)
        # In float16 they overflow as a matter of course, and a loss scaler skips the step.
        suspects = (each for each in left if each is not None and each.dtype != torch.float16)
        if not self._is_scaled and any(each.isnan().any() for each in suspects):
            raise self._refusal(
                "a compiled backward gave NaN, as it can through a result that the loss does not use",
                "Detach that result, take `compile` off the rule",
            )
        return left

    def _refusal(self, cause: str, way_out: str = "Take `compile` off the rule") -> Exception:
        return self._region.refusal(cause, way_out)
