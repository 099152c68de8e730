"""Turns a stand-in into a real tensor by reducing its columns, and takes the gradient back to the head.

Passes over the head are few. The first reduction computes its gradient as it goes, where one number can scale
that afterwards. A pass also computes the statistics that the last call's loss went on to ask for. And in
backward, reductions wait for the head's node, which serves them all in one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.autograd import graph_is_retained
from ckconf._torch.compiler import never_compiled
from ckconf.runtime.modes.chunked_loss.expression import Operand, Term
from ckconf.runtime.modes.chunked_loss.head import Head
from ckconf.runtime.modes.chunked_loss.history import Invocation
from ckconf.runtime.modes.chunked_loss.logits import SECOND_BACKWARD, Meaning, note_whole
from ckconf.runtime.modes.chunked_loss.passes import RowTask, run_pass
from ckconf.runtime.modes.tiling.call import refusing_obstacles
from ckconf.runtime.modes.tiling.gradients import (
    GradientSums,
    needs_loss_scale,
    needs_whole_graph,
    placeholder,
    wide,
)
from ckconf.runtime.modes.tiling.rows import put_rows, take_rows


@dataclass
class Reduction:
    source: Meaning
    node: Term
    call: Invocation  # the user's own, for a whole gradient
    samples: Sequence[Tensor]  # the node's results on one row
    keeps_axis: bool = False
    # With a scale, the result is the sum over the rows times that, in `dtype`.
    scale: Tensor | None = None
    dtype: torch.dtype | None = None
    likely_next: Term | None = None  # a statistic that usually follows

    def run(self, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The results. `operands` are the tensors among the call's arguments."""
        head, node = self.source.head, self.node
        self._is_first = not head.reductions
        head.reductions += 1
        self._sinks: list[Head | Operand] = []
        if torch.is_grad_enabled() and self.samples[0].is_floating_point():
            self._sinks = list(node.trained | ({head} if node.reaches_head and head.is_trained else set()))
        self._early = {sink: GradientSums() for sink in self._sinks} if self._goes_early() else None
        self._operands = [sink for sink in self._sinks if isinstance(sink, Operand)]
        self._heads = [sink for sink in self._sinks if isinstance(sink, Head)]
        if not self._sinks:
            with torch.no_grad():
                return self.forward()
        inlets = [each.inlet() for each in self._heads]
        return _Reduce.apply(self, *operands, *(each.tensor for each in self._operands), *inlets)

    def forward(self) -> tuple[Tensor, ...]:
        rows, axis = self.source.rows, self.source.axis
        tail = [tuple(each.shape[1:]) or (1,) * self.keeps_axis for each in self.samples]
        results = [each.new_empty((*rows.ids.shape, *t)) for each, t in zip(self.samples, tail, strict=True)]
        self._shape = results[0].shape
        if len(rows):
            self._fill([each.view(len(rows), -1) for each in results])
        if self.scale is not None:
            return ((results[0].sum(dtype=self.scale.dtype) * self.scale).to(self.dtype),)
        is_moved = tail[0] and axis != rows.ids.ndim
        if not is_moved:
            return tuple(results)
        return tuple(each.movedim(-1, axis).clone(memory_format=torch.contiguous_format) for each in results)

    def backward(self, gradient: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the call's operands, of the expression's trained tensors, and of the inlets."""
        head, count = self.source.head, len(needed) - len(self._sinks)
        if needs_whole_graph(gradient) or any(each.is_watched for each in self.source.heads):
            head.has_second_order |= torch.is_grad_enabled()
            note_whole(head, "create_graph=True" if torch.is_grad_enabled() else "a hook on the output")
            return [*self.call.gradients(gradient, needed[:count]), *[None] * len(self._sinks)]
        head.uses.has_one_gradient &= self._is_first
        sums = {
            sink: sink.arrivals().sums if isinstance(sink, Head) else GradientSums() for sink in self._sinks
        }
        if not len(self.source.rows):
            for each in sums.values():
                each.is_reached = True
        elif self._early is not None:
            for sink, early in self._early.items():
                sums[sink].absorb(self._scaled(early, gradient))
        else:
            job = RowTask(
                self.node, self.source.rows, cotangent=partial(self._rows_of, self._by_row(gradient))
            )
            if self._sinks == [head] and not self.node.trained:
                head.arrivals().jobs.append(job)
            else:  # the other gradients cannot wait for this head's turn
                run_pass(head, [job], sums)
        of_operands = [sums[each].hand_over({0: each.tensor})[0] for each in self._operands]
        return [*[None] * count, *of_operands, *(each.ticket() for each in self._heads)]

    def _goes_early(self) -> bool:
        head = self.source.head
        if self.source.needs_loss_scale or needs_loss_scale(self.samples[0].dtype):
            return False  # that scale is not known yet
        # A custom backward may read state that has yet to be set.
        if not (self._sinks and self._is_first) or any(
            h.function.has_custom_backward for h in self.source.heads
        ):
            return False
        if not (self.likely_next is None if head.expected is None else head.expected.has_one_gradient):
            return False
        has_row_gradients = self._sinks == [head] and not (self.node.trained or head.trains_weights)
        return self.scale is not None or (has_row_gradients and self.samples[0].shape[1:] in ((), (1,)))

    def _fill(self, matrices: list[Tensor]) -> None:
        head, rows, signature = self.source.head, self.source.rows, self.node.signature
        if signature is not None and self.scale is None:
            head.uses.statistics[signature] = self.node
        if self._early is None and _is_known(head, signature, rows.sorted):
            for matrix, known in zip(matrices, head.statistics[signature][0], strict=True):
                matrix.copy_(take_rows(known, rows.ids.reshape(-1)))
            return

        def store(ids: np.ndarray, values: Sequence[Tensor]) -> None:
            for matrix, value in zip(matrices, values, strict=True):
                put_rows(matrix, rows.places(ids), value)

        seed = None
        if self._early is not None:
            one = matrices[0].new_ones(()) if self.scale is None else self.scale
            seed = partial(self._rows_of, one.expand(len(rows), 1))
        likely = [self.likely_next] if head.expected is None else list(head.expected.statistics.values())
        extras = [
            RowTask(node, rows, partial(_store_statistic, head, node.signature))
            for node in likely
            if node
            and node.signature not in (None, signature)
            and not _is_known(head, node.signature, rows.sorted)
        ]
        run_pass(head, [RowTask(self.node, rows, store, seed), *extras], self._early or {})

    def _by_row(self, gradient: Tensor) -> Tensor:
        count = len(self.source.rows)
        if self.scale is not None:
            return (gradient * self.scale).expand(count, 1)
        has_axis = len(self._shape) > self.source.rows.ids.ndim
        return (gradient.movedim(self.source.axis, -1) if has_axis else gradient).reshape(count, -1)

    def _rows_of(self, matrix: Tensor, ids: np.ndarray) -> Tensor:
        return take_rows(matrix, self.source.rows.places(ids))

    def _scaled(self, early: GradientSums, gradient: Tensor) -> GradientSums:
        head = self.source.head
        if self.scale is None and early:
            factors = gradient.new_zeros((*head.leading, 1), dtype=wide(gradient.dtype))
            put_rows(factors, self.source.rows.ids.reshape(-1), self._by_row(gradient).to(factors.dtype))
            gradient = factors
        if graph_is_retained():
            early = early.cloned()
        for each in early.values():
            # Ignored labels give exact zeros, even where a loss is divided by a count of none.
            is_zero = torch.linalg.vector_norm(each, torch.inf, -1, keepdim=bool(each.ndim)) == 0
            each.mul_(torch.where(is_zero, 0, gradient.to(each.device)))
        return early


def _is_known(head: Head, signature: Any, ids: np.ndarray) -> bool:
    return signature in head.statistics and bool(head.statistics[signature][1][ids].all())


def _store_statistic(head: Head, signature: Any, ids: np.ndarray, values: Sequence[Tensor]) -> None:
    if signature not in head.statistics:
        blanks = [value.new_zeros((head.count, value.shape[1])) for value in values]
        # Without values, most tiles are passed over, and each stands for the others.
        head.statistics[signature] = blanks, np.full(head.count, not head.call.has_values)
    matrices, known = head.statistics[signature]
    for matrix, value in zip(matrices, values, strict=True):
        put_rows(matrix, ids, value)
    known[ids] = True


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reduction: Reduction, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reduction = reduction
        return reduction.forward()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None, *of_indices: None) -> tuple[Tensor | None, ...]:
        reduction = ctx.reduction
        if not graph_is_retained():
            ctx.reduction = None
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if reduction is None:
            raise RuntimeError(SECOND_BACKWARD)
        return None, *reduction.backward(gradient, ctx.needs_input_grad[1:])


class HeadNode(torch.autograd.Function):
    """The head's place in the graph. Its weights get their gradients here, once.

    Its results are a placeholder for the output, and the inlet, by which the reductions reach it.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.head = head
        output = placeholder((*head.leading, head.function.width), head.function.dtype, head.device)
        return output, torch.empty(0, dtype=torch.float32, device=head.device)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None, ticket: Tensor | None) -> tuple[Tensor | None, ...]:
        head: Head | None = ctx.head
        if head is None:
            raise RuntimeError(SECOND_BACKWARD)
        if not graph_is_retained():
            ctx.head = None
        arrivals = head.take_arrivals(ticket)
        head.check_for_backward()
        with refusing_obstacles(head.region):
            if gradient is not None and needs_whole_graph(gradient):
                return None, *head.tiler().differentiable_gradients(list(head.trained.values()), gradient)
            if arrivals.jobs:
                run_pass(head, arrivals.jobs, {head: arrivals.sums})
                arrivals.jobs.clear()
            sums = arrivals.sums.cloned() if graph_is_retained() else arrivals.sums  # the ticket may return
            if gradient is not None:
                head.tiler().backward(gradient, sums)
        return None, *sums.hand_over(head.trained)
