"""Compiling a function with torch's compiler, under a partition that ckconf chooses."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from ckconf._torch.failures import is_out_of_memory
from ckconf._torch.inductor import eager_op_of, like_eager
from ckconf._torch.missing import COMPILED, explained, private_or

MOST_GRAPHS = 8  # of one `Compilation`

_DYNAMO = {
    "recompile_limit": MOST_GRAPHS,
    "skip_nnmodule_hook_guards": False,  # else a module with a hook would share the graph of one without
    "optimize_ddp": False,  # which would cut the graph in pieces
    "suppress_errors": False,
    "use_numpy_random_stream": True,  # it stops at NumPy's draws, and does not swap in torch's
}
_AUTOGRAD = {
    "force_non_lazy_backward_lowering": True,  # in backward it would be too late to run eagerly
    "enable_autograd_cache": False,  # its key knows nothing of the partition
    "activation_memory_budget": 1.0,
    "backward_pass_autocast": "off",  # as trainers call it
}
_DONATED = "torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs"
_STEP_IN_A_PATH = re.compile(r"\w+")
_MISSED = "ckconf found no graph"
_numbers = itertools.count()
_thread = threading.local()

dispatch_modes_forbid_compiling: Callable[[], bool] = private_or(
    "torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals", lambda: False
)


class NotCompiled(Exception):
    """Nothing of the call has run. The text says why, and completes "it runs uncompiled, as ..."."""


class Observer(Protocol):
    def compiling(self, traced: GraphModule) -> None:
        """A new graph has been traced, and is about to be compiled."""

    def choose(self, joint: GraphModule) -> None:
        """Marks the nodes of forward and backward as one graph."""

    def check(self, forward: GraphModule, outputs: int) -> None:
        """Is shown forward's graph, whose results after the first `outputs` are saved for backward."""

    def run(self, graph: "CompiledGraph", inputs: Sequence[Any]) -> Any:
        """Calls `graph.run(*inputs)`."""


class CompiledGraph:
    run: Callable[..., Any]
    # For each gradient that its node in autograd's graph returns, the cotangents that go into it.
    sources: Sequence[frozenset[int]] = ()


def _traced(module: Any, forward: Any, finish: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _MISSED
    output = forward(module, *args, **kwargs)
    return output if finish is None else finish(output)


class Compilation:
    """The graphs that like modules share. After a failure it serves those that it has, and makes no more."""

    def __init__(self, *, dynamic: bool | None = None) -> None:
        # The compiler keeps its graphs by code object, and the lengths that it has seen by name.
        code = _traced.__code__.replace(co_name=f"region_{next(_numbers)}")
        self._function = FunctionType(code, _traced.__globals__)
        self._compiled = torch.compile(self._function, backend=_backend, fullgraph=True, dynamic=dynamic)
        self._failure = "the compiler is switched off"

    def __call__(
        self, observer: Observer, module: Any, forward: Any, args: Any, kwargs: Any, finish: Any = None
    ) -> Any:
        """`finish(forward(module, *args, **kwargs))` as one graph. Raises `NotCompiled`."""
        _thread.observer, _thread.has_begun = observer, False
        try:
            with _settings():
                output = self._compiled(module, forward, finish, args, kwargs)
        except Exception as error:
            if _thread.has_begun or is_out_of_memory(error):
                raise
            self._failure, output = _cause(error), _MISSED
            with explained(COMPILED):
                self._compiled = torch._dynamo.run(self._function)
        finally:
            _thread.observer = None
        if output is _MISSED:
            raise NotCompiled(self._failure)
        return output


@contextmanager
def _settings() -> Iterator[None]:
    """Graphs are tried oldest first, so that a replay gets the one that its first run had."""
    with explained(COMPILED):
        set_order, patched = torch._C._dynamo.eval_frame._set_lru_cache, torch._dynamo.config.patch(_DYNAMO)
    before = set_order(False)
    try:
        with patched:
            yield
    finally:
        set_order(before is not False)  # older releases return None


def _cause(error: BaseException) -> str:
    if "RecompileLimit" in type(error).__name__:
        return (
            f"its calls need more than {MOST_GRAPHS} graphs. Its code may read a number that differs in each "
            "call or layer, as it does to fill a cache of keys and values: pass `use_cache=False`"
        )
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, NotCompiled):
        return str(inner)
    first_line = next(iter(str(inner).strip().splitlines()), "")[:200].rstrip(".")
    return f"the compiler stopped with {type(inner).__name__}: {first_line}"


class _Partitioner:
    @explained(COMPILED)
    def __call__(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        _refuse_changed_draws(joint)
        _thread.graph.sources = _sources_of_gradients(joint, options["num_fwd_outputs"])
        _thread.observer.choose(joint)
        # If it fails, it would write the graph to the user's folder.
        with patch("torch._functorch.partitioners._get_unique_path", lambda *_: os.devnull, create=True):
            parts = min_cut_rematerialization_partition(joint, inputs, **options)
        _thread.observer.check(parts[0], options["num_fwd_outputs"])
        return parts

    def uuid(self) -> str:
        return "ckconf"  # the cache that is left on has the graphs as they are after the partition


@explained(COMPILED)
def _backend(traced: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx, custom_graph_pass

    custom_graph_pass.CustomPartitionerFn.register(_Partitioner)
    _refuse_frozen_draws()
    _thread.observer.compiling(traced)
    graph = _thread.graph = CompiledGraph()
    # A backward that overwrites what was saved cannot be retained. torch's own switch would have to stay off.
    with (
        torch._functorch.config.patch(_AUTOGRAD),
        patch(_DONATED, lambda *_: []),
        like_eager() as settings,
    ):
        patches = settings | {"custom_partitioner_fn": _Partitioner()}
        graph.run = compile_fx.compile_fx(traced, examples, config_patches=patches)  # type: ignore[assignment]
    return partial(_run_graph, graph)


def _run_graph(graph: CompiledGraph, *inputs: Any) -> Any:
    _thread.has_begun = True
    return _thread.observer.run(graph, inputs)


@explained(COMPILED)
def _refuse_frozen_draws() -> None:
    """The compiler would do once, as it traces, what the code does with one of Python's generators."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import RandomVariable

    effects = InstructionTranslator.current_tx().output.side_effects
    if any(
        type(each) is RandomVariable and effects.is_modified(each) for each in effects.id_to_variable.values()
    ):
        raise NotCompiled("it uses a generator of Python's in a way that a graph would repeat")


def _refuse_changed_draws(joint: GraphModule) -> None:
    """Older releases break RReLU up into ops that draw for every element, and not only the negative ones."""
    for node in joint.graph.nodes:
        if "rrelu" in str(eager_op_of(node)[0]) and "uniform" in str(node.target):
            raise NotCompiled("this release of torch would draw other slopes for RReLU")


@explained(COMPILED)
def cotangents_of(joint: GraphModule) -> dict[Node, int]:
    """Each with the number of its result."""
    from torch._functorch._aot_autograd.descriptors import TangentAOTInput

    results = joint.graph.output_node().meta["desc"]
    return {
        node: results.index(node.meta["desc"].output)
        for node in joint.graph.find_nodes(op="placeholder")
        if isinstance(node.meta["desc"], TangentAOTInput)
    }


def _sources_of_gradients(joint: GraphModule, outputs: int) -> list[frozenset[int]]:
    cotangents = cotangents_of(joint)
    sources = {node: frozenset([number]) for node, number in cotangents.items()}
    for node in joint.graph.nodes:
        sources.setdefault(node, frozenset().union(*(sources[each] for each in node.all_input_nodes)))
    results: Any = joint.graph.output_node().args[0]
    inputs = (node for node in joint.graph.find_nodes(op="placeholder") if node not in cotangents)
    return [
        sources.get(gradient, frozenset())
        for node, gradient in zip(inputs, results[outputs:], strict=False)
        if isinstance(node.meta.get("val"), torch.Tensor)
    ]


def custom_functions_in(traced: GraphModule) -> int:
    """The calls of a `torch.autograd.Function`, and the hooks on tensors."""
    names = (getattr(node.target, "__name__", node.target) for node in traced.graph.nodes)
    return sum(name in ("autograd_function_apply", "register_hook") for name in names)


def traced_results(traced: GraphModule) -> list[torch.Tensor]:
    """They have no values, but autograd has followed them."""
    values = (node.meta.get("example_value") for node in traced.graph.output_node().all_input_nodes)
    return [value for value in values if isinstance(value, torch.Tensor)]


def forward_nodes(joint: GraphModule) -> list[Node]:
    nodes = list(joint.graph.nodes)
    tagged = (place for place, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward")
    return [node for node in nodes[: max(tagged, default=-1) + 1] if node.op == "call_function"]


def modules_around(node: Node) -> set[str]:
    """The names of the submodules whose calls the node is in."""
    sources = (path.partition("L['module']")[2] for path, _ in node.meta.get("nn_module_stack", {}).values())
    return {
        ".".join(step for step in _STEP_IN_A_PATH.findall(source) if step != "_modules") for source in sources
    }


@explained(COMPILED)
def bytes_of(node: Node) -> int:
    """With the lengths of the call that is being compiled."""
    from torch._functorch.partitioners import _size_of

    return _size_of(node) if isinstance(node.meta.get("val"), torch.Tensor) else 0
