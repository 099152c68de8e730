"""One pass over a head's rows, tile by tile, for any number of results and of gradients."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ckconf._torch.autograd import in_backward
from ckconf._torch.ops import without_autocast
from ckconf._torch.tensors import version_of
from ckconf.runtime.modes.chunked_loss.expression import (
    OUTPUT,
    Apply,
    Operand,
    Overwriting,
    Paired,
    RowIds,
    Term,
)
from ckconf.runtime.modes.chunked_loss.fusing import Fused
from ckconf.runtime.modes.chunked_loss.head import Head, stale
from ckconf.runtime.modes.tiling.call import refusing_obstacles, without_autocast_cache
from ckconf.runtime.modes.tiling.gradients import GradientSums, private_graph, wide
from ckconf.runtime.modes.tiling.rows import take_rows, tiles
from ckconf.runtime.modes.tiling.tiler import Tiler
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.undo import Undo

Sums = Mapping[Head | Operand, GradientSums]


@dataclass(frozen=True)
class RowTask:
    """A node to evaluate on some rows. Both functions are given the ids of those in a tile."""

    node: Term
    rows: RowIds
    store: Callable[[np.ndarray, Sequence[Tensor]], None] | None = None
    cotangent: Callable[[np.ndarray], Tensor] | None = None  # of the node's first result


def run_pass(head: Head, jobs: Sequence[RowTask], sums: Sums) -> None:
    """Adds to `sums` the gradients of what it has an entry for. Jobs with a cotangent must come first."""
    run = _Pass(jobs, sums)
    ids = np.unique(np.concatenate([rows.sorted for rows in {job.rows for job in jobs}]))
    with private_graph(), refusing_obstacles(head.region):
        for places in tiles(len(ids), head.size, has_values=head.call.has_values):
            run.tile(head, ids[places])


class _Pass:
    def __init__(self, jobs: Sequence[RowTask], sums: Sums) -> None:
        self.jobs, self.sums = jobs, sums
        self.shared = _shared_nodes([job.node for job in jobs])
        self.leaves: dict[int, tuple[Tensor, Callable[[Tensor], None]]] = {}  # of the tile in hand
        self.checked: set[Operand] = set()
        self._projections: dict[Head, _Projection] = {}

    def projection(self, head: Head) -> "_Projection":
        if head not in self._projections:
            self._projections[head] = (_Linear if head.is_linear else _Projection)(head, self.sums.get(head))
        return self._projections[head]

    def tile(self, head: Head, ids: np.ndarray) -> None:
        with ReplayOf(head.region) if in_backward() else nullcontext():
            outputs, cotangents = self._forward(_Tile(self, head, ids))
        leaves, self.leaves = list(self.leaves.values()), {}
        if outputs and leaves:
            with without_autocast():
                found = list(
                    torch.autograd.grad(outputs, [t for t, _ in leaves], cotangents, allow_unused=True)
                )
            for _, receive in reversed(leaves):
                if (gradient := found.pop()) is not None:
                    receive(gradient)

    def _forward(self, tile: "_Tile") -> tuple[list[Tensor], list[Tensor]]:
        outputs, cotangents = [], []
        for job in self.jobs:
            if not len(ids := job.rows.between(tile.ids[0], tile.ids[-1])):
                continue
            with torch.set_grad_enabled(job.cotangent is not None):
                result = tile.value(job.node, ids)
            results = [result] if isinstance(result, Tensor) else list(result)
            if job.store is not None:
                job.store(ids, [each.detach().reshape(len(ids), -1) for each in results])
            if job.cotangent is not None and results[0].requires_grad:
                outputs.append(results[0])
                cotangents.append(job.cotangent(ids).to(results[0].dtype).view(results[0].shape))
        return outputs, cotangents


def _shared_nodes(nodes: list[Term]) -> set[Hashable]:
    """The keys of those that are used twice. Holding the others would only add to a tile's memory."""
    counts: Counter[Hashable] = Counter()
    while nodes:
        node = nodes.pop()
        counts[node.key] += 1
        if counts[node.key] == 1:
            nodes += [node.node] if isinstance(node, Paired) else node.operands
    return {key for key, count in counts.items() if count > 1}


class _Tile:
    """The values of nodes on some rows of one head."""

    def __init__(self, run: _Pass, head: Head, ids: np.ndarray) -> None:
        self.ids = ids
        self._pass, self._head = run, head
        self._known: dict[Hashable, Any] = {}

    def value(self, node: Any, ids: np.ndarray) -> Any:
        if not isinstance(node, Term):
            return node
        if node.key not in self._pass.shared:
            return self._compute(node, ids)
        if (key := (node.key, ids.tobytes())) not in self._known:
            self._known[key] = self._compute(node, ids)
        return self._known[key]

    def _compute(self, node: Term, ids: np.ndarray) -> Any:
        region = self._head.region
        if isinstance(node, Apply) and region.spec.compile and self._head.call.has_values:
            evaluate = Fused(node, self._pass.shared).run(region, partial(self.value, ids=ids))
            with Undo() as undo:
                node.settings.restore(undo)
                without_autocast_cache(undo)
                return evaluate()
        if isinstance(node, Apply):
            args = [self.value(each, ids) for each in node.args]
            kwargs = {name: self.value(each, ids) for name, each in node.kwargs.items()}
            if isinstance(node, Overwriting):  # a graph leaves its inputs as they are, so its estimate must
                kwargs["overwrite"] = self._is_private(node.args[0]) and not region.spec.compile
            with Undo() as undo:
                node.settings.restore(undo)
                without_autocast_cache(undo)
                return node.function(*args, **kwargs)
        if isinstance(node, Operand):
            return self._operand(node, ids)
        if isinstance(node, Paired):
            theirs = node.their_rows.ids.reshape(-1)[node.rows.places(ids)]
            return _Tile(self._pass, node.head, theirs).value(node.node, theirs)
        if len(ids) < len(self.ids):
            return take_rows(self.value(OUTPUT, self.ids), np.searchsorted(self.ids, ids))
        return self._pass.projection(self._head).rows(ids, self._pass.leaves)

    def _is_private(self, node: Term) -> bool:
        """Whether its value is a new tensor that has one user, and that autograd has not saved."""
        is_copy = isinstance(node, Apply) and node.function is Tensor.to
        return node.key not in self._pass.shared and (is_copy or (node is OUTPUT and self._head.is_linear))

    def _operand(self, node: Operand, ids: np.ndarray) -> Tensor:
        if node not in self._pass.checked:
            self._pass.checked.add(node)
            check = SampleCheck(self._head.region, partial(_stale_operand, self._head.region))
            if version_of(node.tensor) != node.version or not check.matches(0, node.sample, node.tensor):
                raise check.refusal(0)
        places = None if node.rows is None else node.rows.places(ids)
        tensor = node.tensor.detach() if places is None else take_rows(node.tensor.detach(), places)
        if (sums := self._pass.sums.get(node)) is not None and torch.is_grad_enabled():
            add = partial(sums.add, 0) if places is None else partial(sums.add_rows, 0, node.tensor, places)
            tensor = tensor.detach().requires_grad_()
            self._pass.leaves[id(tensor)] = tensor, add
        return tensor


def _stale_operand(region: Region, place: int) -> Exception:
    return stale(region, "a tensor that it was combined with")


class _Projection:
    """Computes rows of a head's output by calling the module."""

    def __init__(self, head: Head, sums: GradientSums | None) -> None:
        self.tiler: Tiler = head.tiler()
        self.sums = sums

    def rows(self, ids: np.ndarray, leaves: dict[int, Any]) -> Tensor:
        inputs = self.tiler.input_rows(ids)
        if self.sums is None or not torch.is_grad_enabled():
            with torch.no_grad():
                return self.tiler.run(inputs, ids)
        for number, leaf in self.tiler.leaves(inputs).items():
            leaves[id(leaf)] = leaf, partial(self.tiler.add_gradient, self.sums, number, ids)
        return self.tiler.run(inputs, ids)


class _Linear(_Projection):
    """For `nn.Linear`: casts its weight once, and adds to the weight's gradient in place."""

    def __init__(self, head: Head, sums: GradientSums | None) -> None:
        super().__init__(head, sums)
        self.weight, *bias = (each.detach().to(head.function.dtype) for each in self.tiler.weights)
        self.bias = bias[0] if bias else None

    def rows(self, ids: np.ndarray, leaves: dict[int, Any]) -> Tensor:
        rows = take_rows(self.tiler.inputs[0].detach(), ids).to(self.weight.dtype).detach()
        if self.sums is not None and torch.is_grad_enabled():
            leaves[id(rows)] = rows.requires_grad_(), None  # only so that the node runs
        return _LinearTile.apply(rows, self, ids)

    def add_gradients(self, rows: Tensor, ids: np.ndarray, gradient: Tensor) -> None:
        assert self.sums is not None
        trained = self.tiler.function.trained
        if 0 in trained:
            self.tiler.add_gradient(self.sums, 0, ids, torch.mm(gradient, self.weight))
        if 1 in trained:
            self.sums.add_product(1, gradient.t(), rows)
        if 2 in trained:
            self.sums.add(2, gradient.sum(0, dtype=wide(gradient.dtype)))


class _LinearTile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, linear: _Linear, ids: np.ndarray) -> Tensor:
        ctx.add_gradients = partial(linear.add_gradients, rows.detach(), ids)
        with without_autocast():
            return F.linear(rows, linear.weight, linear.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.add_gradients(gradient)
        return None, None, None
