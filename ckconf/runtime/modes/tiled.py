"""`mode: tiled`: run a module on a few rows at a time, hold only its input, and recompute tile by tile."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.autograd import graph_is_retained, outside_batched_backward
from ckconf._torch.compiler import never_compiled
from ckconf._torch.failures import is_out_of_memory
from ckconf.devices import backend_of
from ckconf.errors import RecomputeError
from ckconf.runtime.call import Call
from ckconf.runtime.compiling.call import run_compiled
from ckconf.runtime.gradient_order import GradientOrder
from ckconf.runtime.modes.full import HIDDEN_STATE, Full, refusing_failures
from ckconf.runtime.modes.tiling.call import (
    MixesRows,
    RowCall,
    Untileable,
    refusing_obstacles,
    width_and_rows,
)
from ckconf.runtime.modes.tiling.dropout import draw_masks
from ckconf.runtime.modes.tiling.gradients import Fill, GradientSums, needs_whole_graph, placeholder
from ckconf.runtime.modes.tiling.independence import Findings, Study
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.sizes import module_tile_rows
from ckconf.runtime.modes.tiling.tiler import Tiler
from ckconf.runtime.modes.tiling.trace import RowFunction
from ckconf.runtime.ranks import has_other_ranks
from ckconf.runtime.region import Region
from ckconf.runtime.replay.guard import Guard, WriteCheck
from ckconf.runtime.replay.randomness import rewind
from ckconf.runtime.replay.sample import Sample, sample
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.replay.walk import LazyParameters
from ckconf.runtime.residency import held_for_tiles
from ckconf.runtime.saved.holding import Keeper
from ckconf.runtime.undo import Undo

_independent: Findings = {}  # for all regions, since a model's layers are alike


class Tiled(Full):
    """A call that fits in one tile is a call under `full`, unless there are other ranks."""

    rounds = "values"
    acts_without_gradients = True
    makes_tiles = True
    lost_when_compiled = "`tiled` (it runs as `full`)"

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._study = Study(_independent)
        self._may_refuse = not region.spec.optional  # until it has shown that the rule fits the module

    def run(self, call: Call) -> Any:
        order = GradientOrder(call)
        return order.impose(self._run(call, order))

    def _run(self, call: Call, order: GradientOrder) -> Any:
        width, rows = width_and_rows(call) or (0, 0)
        size = self.region.spec.rows or module_tile_rows(width, rows)
        if not rows or (rows <= size and not torch.is_grad_enabled()):
            return call.run()
        # Ranks must take the same path whatever their lengths: a replay under `full` may gather weights.
        is_tiled = rows > size or has_other_ranks()
        if is_tiled or self._may_refuse:
            with self.lock_for(call), held_for_tiles(call.module):
                output = self._run_tiles(call, order, size if is_tiled else None)
            if output is not None:
                return output
        if is_tiled:
            return call.run()
        return run_compiled(self, call, super().run) if self.region.spec.compile else super().run(call)

    def _run_tiles(self, call: Call, order: GradientOrder, size: int | None) -> Tensor | None:
        """None if the call has yet to run. With no `size`, it only finds whether the rule is mistaken."""
        try:
            row_call = RowCall(self.region, call)
            function = self._study.row_function(row_call)
            self._may_refuse = False
            if size is not None:
                order.follow(row_call.tensors(function.arrivals))
                return _TiledCall(row_call, function, size).run(call.keeper)
        except LazyParameters:
            pass
        except Untileable as error:
            if isinstance(error, MixesRows) and self._may_refuse and torch.is_grad_enabled():
                raise RecomputeError(
                    f"{self.region.label} cannot be tiled: {error}. Use `mode: full` for it, or "
                    "`optional: true` to tile only the rule's modules that can be.",
                    region=self.region.spec.path,
                ) from None
            self.region.notify(f"runs untiled: {error}")
            self.region.forget_call()
        return None


class _TiledCall:
    """All that backward needs of one call."""

    def __init__(self, call: RowCall, function: RowFunction, size: int) -> None:
        # A lone row would be doubled, and a custom backward need not give zeros for the copy.
        rows = row_count(call.snapshot.input_tensors[0])
        while function.has_custom_backward and rows > size and (rows - 1) % size == 0:
            size += 1
        self._call, self._function, self._size = call, function, size
        self._samples: list[Sample] = []  # of what the first tile saves
        self._is_sampled = False
        self._draws: tuple[Any, Any] | None = None

    def run(self, keeper: Keeper) -> Tensor:
        function, snapshot = self._function, self._call.snapshot
        inputs, weights = snapshot.input_tensors, snapshot.state_tensors
        trained = self._call.tensors(function.trained)
        if function.dropouts and self._call.has_values:
            stream = backend_of(inputs[0].device).random_state()
            self._draws = stream, stream.get()
        if not function.trained:
            return self._first_run(inputs, weights)
        # As in `h += mlp(h)`. An outer region would make the input again, and a CPU's is shared lazily.
        if not (function.saves_input or keeper.counts):
            if not snapshot.has_values:
                snapshot.foresee_copies(keeper, inputs)
            elif snapshot.check and snapshot.check.is_warm_up:
                for guard in snapshot.inputs:
                    guard.prepare(WriteCheck.COPY)
        # The inputs are held before any tile runs, so a replay of the block around it can stop there.
        snapshot.hold_inputs(keeper)
        snapshot.finish()
        guards = dict(zip(map(id, inputs + weights), snapshot.inputs + snapshot.state, strict=True))
        layout = (*inputs[0].shape[:-1], function.width), function.dtype, function.device
        with torch.autograd.graph.saved_tensors_hooks(partial(_guard_of, guards), Guard.contents):
            place = _Recompute.apply(self, layout, *trained)
        guards.clear()
        return Fill.apply(place, partial(self._first_run, inputs, weights))

    def _first_run(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        on_save = (lambda tensor: self._samples.append(sample(tensor))) if self._call.has_values else None
        # With the weights themselves, so that code which looks one up shows if it misses the stand-ins.
        tiler = self._tiler(inputs, weights)
        try:
            output = tiler.forward(on_save)
        except Exception as error:
            if self._draws is not None:
                self._draws[0].set(self._draws[1])
            if is_out_of_memory(error) or isinstance(error, Untileable):
                raise
            raise Untileable(f"on a tile it raised {type(error).__name__}: {error}") from error
        self._is_sampled = self._call.has_values and tiler.alike is None  # compiled code saves other tensors
        for attributes, name, value in self._function.assignments:
            attributes[name] = value
        return output

    def gradients(self, ctx: Any, cotangent: Tensor) -> list[Tensor | None]:
        snapshot, trained = self._call.snapshot, ctx.saved_tensors
        fetched = dict(zip(self._function.trained, trained, strict=True))
        inputs = [fetched[at] if at in fetched else g.contents() for at, g in enumerate(snapshot.inputs)]
        with held_for_tiles(self._call.module), Undo() as undo:
            snapshot.bring_weights(undo)
            return self._gradients(inputs, fetched, cotangent)

    def _gradients(
        self, inputs: list[Tensor], fetched: dict[int, Tensor], cotangent: Tensor
    ) -> list[Tensor | None]:
        call, snapshot, trained = self._call, self._call.snapshot, list(fetched.values())
        weights = call.stand_ins(
            [
                guard.restore() if guard.itself is None or place in self._function.read else guard.itself
                for place, guard in enumerate(snapshot.state)
            ]
        )
        if self._function.saves_input:
            call.check_sources()
        with Undo() as undo, outside_batched_backward():
            if self._draws is not None:
                rewind(*self._draws, undo)
            tiler = self._tiler(inputs, weights)
        check, places, sums = (
            SampleCheck(call.region, partial(_other_values, call.region)),
            count(),
            GradientSums(),
        )

        def compare(tensor: Tensor) -> None:
            if (place := next(places)) >= len(self._samples) or not check.matches(
                place, self._samples[place], tensor
            ):
                raise check.refusal(place)

        with refusing_failures(call.region), refusing_obstacles(call.region):
            tiler.check_custom_backward()
            if needs_whole_graph(cotangent):
                return tiler.differentiable_gradients(trained, cotangent)
            tiler.backward(cotangent, sums, compare if self._is_sampled else None)
        if snapshot.check is not None:
            snapshot.check.note_backward()
        return sums.hand_over(fetched)

    def _tiler(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tiler:
        masks = draw_masks(self._function.dropouts, inputs[0])
        return Tiler(self._call, self._function, self._size, inputs, masks, weights)


def _guard_of(guards: dict[int, Guard], tensor: Tensor) -> Guard:
    return guards[id(tensor)]


def _other_values(region: Region, place: int) -> Exception:
    return region.refusal(
        f"saved tensor {place + 1} of a tile had other values when it was run again", HIDDEN_STATE
    )


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiled: _TiledCall, layout: Any, *trained: Tensor) -> Tensor:
        ctx.tiled = tiled
        ctx.save_for_backward(*trained)
        ctx.set_materialize_grads(False)
        return placeholder(*layout)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        tiled = ctx.tiled or ctx.saved_tensors  # which raises in a second backward
        ctx.tiled = tiled if graph_is_retained() else None
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *tiled.gradients(ctx, cotangent)
