"""Shows that a module treats each row by itself, before it is run on tiles.

Three things must hold. On a few rows, every op works within a row. The same ops run at the real length.
And in the first calls, tiles of real rows give the untiled module's result and gradient.
"""

import gc
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.tiling import without_dispatch_modes
from ckconf.runtime.modes.tiling.call import ModuleCall, Untileable, stand_in
from ckconf.runtime.modes.tiling.dropout import GivenMasks, OtherDraws
from ckconf.runtime.modes.tiling.gradients import GradientSums, private_graph
from ckconf.runtime.modes.tiling.row_tracker import RowTracker
from ckconf.runtime.modes.tiling.rows import counted, row_count
from ckconf.runtime.modes.tiling.shape_trace import steps_on
from ckconf.runtime.modes.tiling.tiler import RowFunction, Tiler
from ckconf.runtime.region import Region
from ckconf.runtime.replay.randomness import SharedDraws

_PROBES = ((2, 3), (3, 4))  # samples and tokens
_SAMPLE, _SAMPLE_TILE = (2, 6), 4
_COMPARED_CALLS = 2
_MOST_SITUATIONS = 16  # an attribute on a schedule makes a new one at every step
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-3, 5e-2


@dataclass
class _Finding:
    function: RowFunction
    comparisons: int = 0
    most_rows: int = 0  # for which the ops were traced


_traced: weakref.WeakValueDictionary[Hashable, _Finding] = weakref.WeakValueDictionary()


def row_function(
    region: Region, findings: Any, call: ModuleCall, inputs: Sequence[Tensor], size: int
) -> RowFunction:
    """What the call does to a row, if `size` rows at a time give the same. Else raises `Untileable`."""
    call.check_inputs(inputs)
    situation = call.situation(inputs)
    finding = findings.get(situation)
    if isinstance(finding, tuple):
        raise finding[0](finding[1])
    try:
        if finding is None:
            if len(findings) >= _MOST_SITUATIONS:
                del findings[next(iter(findings))]
            finding = findings[situation] = _new_finding(call, inputs, situation)
        if row_count(inputs[0]) > finding.most_rows:
            _check_lengths(call, inputs, size)
            finding.most_rows = row_count(inputs[0])
        if finding.comparisons < _COMPARED_CALLS and call.has_values:
            with _unobserved(call):
                _compare(region, call, finding.function, inputs)
            finding.comparisons += 1
    except Untileable as error:
        findings[situation] = type(error), str(error)  # not the error, which holds its frames' tensors
        raise
    if finding.function.dropouts and not all(map(_is_in_row_order, inputs)):
        raise OtherDraws("its input is transposed, so dropout would draw other masks for tiles")
    if finding.function.dropouts and finding.function.device != inputs[0].device:
        raise OtherDraws("it moves its input to another device, and applies dropout")
    return finding.function


def _new_finding(call: ModuleCall, inputs: Sequence[Tensor], situation: Hashable) -> _Finding:
    """Each module that trains is studied. In an estimate, one stands for those that are built like it."""
    with _unobserved(call):
        if call.has_values:
            return _Finding(_study(call, inputs))
        key = situation, call.code()
        return _traced.get(key) or _traced.setdefault(key, _Finding(_study(call, inputs)))


def _is_in_row_order(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


@contextmanager
def _unobserved(call: ModuleCall) -> Iterator[None]:
    """The checks are no part of the step, for a mode that counts or records its ops."""
    with ExitStack() as stack:
        stack.enter_context(without_dispatch_modes() if call.has_values else counted(0))
        stack.enter_context(private_graph())
        stack.enter_context(torch.enable_grad())
        yield


def _leading(like: Tensor, sizes: tuple[int, int]) -> tuple[int, ...]:
    return (*[1] * like.ndim, *sizes)[1 - like.ndim :]


def _study(call: ModuleCall, inputs: Sequence[Tensor]) -> RowFunction:
    found = call.attributes()
    draws = SharedDraws()
    try:
        function, _ = _probe(call, inputs, _PROBES[0])
        set_once, settled = call.changes_since(found), call.attributes()
        # A first run may do what no later one does.
        first_steps = _probe(call, inputs, _PROBES[0])[1]
        function, steps = _probe(call, inputs, _PROBES[1])
    finally:
        for stream, state in (moved := draws.moved()):
            stream.set(state)
    if moved:
        raise OtherDraws("it draws from Python's or NumPy's random numbers, and each tile would")
    for _, name, _ in call.changes_since(settled):
        raise Untileable(f"its forward changes the attribute `{name}`, and each tile would")
    if first_steps != steps:
        raise Untileable("its ops depend on the number of tokens, or on how often it was called")
    for module, name, value in set_once:
        vars(module)[name] = value
    return function


def _probe(call: ModuleCall, inputs: Sequence[Tensor], sizes: Any) -> tuple[RowFunction, list[Hashable]]:
    leading = _leading(inputs[0], sizes)
    rows = [t.new_ones(*leading, t.shape[-1]).requires_grad_(t.is_floating_point()) for t in inputs]
    given = set(map(id, rows))
    rows = [tensor.clone() for tensor in rows]  # autograd would refuse a write to a leaf in its own words
    weights = {place: stand_in(weight) for place, weight in enumerate(call.weights) if weight.requires_grad}
    tracker, masks = RowTracker(rows), GivenMasks(row_count(rows[0]), None)
    try:
        output = call.run(rows, weights, masks, tracker)
    except (Untileable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Untileable(f"on a few rows it raised {type(error).__name__}: {error}") from error
    if not isinstance(output, Tensor) or output.shape[:-1] != leading:
        raise Untileable("its result is not one tensor with a row for each token")
    tracker.check_result(output)
    node = output.view_as(output).grad_fn  # in torch 2.11, a custom Function's node dies with its output
    layout = output.shape[-1], output.dtype, output.device
    del output, rows
    # With only the graph left, whatever is still alive is what backward reads.
    unread = {
        place: product for place, product in tracker.products.items() if place not in tracker.products_held
    }
    reached = _leaves_of(node)
    del node
    if reached - given - set(map(id, weights.values())):
        raise Untileable("it trains a tensor that is neither its input nor its own parameter")
    if tracker.holds_rows and (gc.collect(), tracker.holds_rows)[1]:
        raise Untileable("an attribute or a hook keeps one of its activations, and would get only a tile")
    trained = tuple(place for place, weight in weights.items() if id(weight) in reached)
    return RowFunction(*layout, trained, tuple(masks.met), unread), tracker.steps


def _leaves_of(node: Any) -> set[int]:
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _check_lengths(call: ModuleCall, inputs: Sequence[Tensor], size: int) -> None:
    first = inputs[0]
    shapes = {_leading(first, (1, min(size, row_count(first)))), tuple(first.shape[:-1])}
    expected = steps_on(call, inputs, _leading(first, _PROBES[0]))
    # One row is contiguous however it is sliced, and so may take other kernels.
    if any(steps_on(call, inputs, shape) != expected for shape in shapes if max(shape) > 1):
        raise Untileable("its ops depend on the number of tokens")


def _compare(region: Region, call: ModuleCall, function: RowFunction, inputs: Sequence[Tensor]) -> None:
    corner = tuple(map(slice, _leading(inputs[0], _SAMPLE)))
    sample = [t.detach()[corner].contiguous().requires_grad_(t.is_floating_point()) for t in inputs]
    weights = {place: stand_in(call.weights[place]) for place in function.trained}
    expected = call.run(sample, weights, GivenMasks(row_count(sample[0]), None))
    cotangent = (
        torch.arange(expected.numel(), device=expected.device).cos().to(expected.dtype).view_as(expected)
    )
    tiler = Tiler(region, call, function, _SAMPLE_TILE, sample, None, weights)
    pairs = {"results": (expected.detach(), tiler.forward())}
    if expected.requires_grad:
        (gradient,) = torch.autograd.grad(expected, sample[0], cotangent, materialize_grads=True)
        sums = GradientSums()
        with torch.no_grad():
            tiler.backward(cotangent, [True] + [False] * (len(sample) + len(weights)), sums)
        pairs["gradients"] = gradient, sums.get(0, torch.zeros_like(gradient))
    sizes = [tensor.dtype.itemsize for tensor in (expected, sample[0], *call.weights)]
    is_coarse = min(sizes) < 4 or torch.is_autocast_enabled(expected.device.type)
    for what, (whole, tiled) in pairs.items():
        error, norm = (
            torch.linalg.vector_norm(t.float()).item() for t in (whole.float() - tiled.float(), whole)
        )
        if error > (_HALF_PRECISION_ROUNDING if is_coarse else _ROUNDING) * norm:
            raise Untileable(f"tiles gave other {what} than the whole, on the same rows")
