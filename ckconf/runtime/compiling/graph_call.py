"""One call of a compiled graph: the compiling that it may begin with, and its node in autograd's graph."""

import sys
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ckconf._torch.graphs import CompiledGraph, NotCompiled, custom_functions_in
from ckconf._torch.ops import tree_leaves
from ckconf.graph.keep import KeepFilter
from ckconf.runtime.call import Forward
from ckconf.runtime.compiling import marking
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
        self._is_compiling = True
        _say(f"compiling {self.region.label}, for it and the modules like it")

    def choose(self, joint: GraphModule) -> None:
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
            _Backward(self.region, node, graph, inputs, results)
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
    """Keeps a graph's one node from differing from the many that it replaces."""

    def __init__(
        self, region: Region, node: Any, graph: CompiledGraph, inputs: Sequence[Any], results: Sequence[Any]
    ) -> None:
        self._region = region
        self._unreached: set[int] = set()
        self._sources = {
            result.output_nr: sources
            for result, sources in zip(results, graph.sources, strict=True)
            if isinstance(result, Tensor) and result.grad_fn is node
        }
        with_graph = [each for each in results if isinstance(each, Tensor) and each.requires_grad]
        self._places = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        node.register_prehook(self._before)
        if len(with_graph) == len(self._sources) > 1 and len(self._places) == len(node.next_functions):
            node.register_hook(self._after)

    def _before(self, cotangents: Sequence[Tensor | None]) -> None:
        if any(needs_whole_graph(each) for each in cotangents if each is not None):
            raise self._region.refusal(
                "a compiled backward can serve neither create_graph=True nor batched gradients",
                "Take `compile` off the rule",
            )
        used = [sources for number, sources in self._sources.items() if cotangents[number] is not None]
        self._unreached = set().union(*self._sources.values()).difference(*used)

    def _after(self, gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        """What only an unused result stems from gets no gradient. Zeros would have the optimizer move it."""
        pairs = zip(self._places, gradients, strict=True)
        return tuple(None if place in self._unreached else gradient for place, gradient in pairs)
