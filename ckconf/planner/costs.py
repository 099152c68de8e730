"""What a plan's choices cost in time.

A card's kernels and copies take as long as in an estimate, by `devices.cuda.speed`. One typical core stands
for every CPU, since only ratios matter to a plan. So a plan is the same wherever it is made.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from ckconf.cards import Card
from ckconf.devices.cuda import speed
from ckconf.devices.cuda.speed import Speed, speed_of
from ckconf.graph.ops import facts_of
from ckconf.memory.tracing.tracer import TracedOp
from ckconf.memory.tracing.work import bytes_touched

# These read no more of their source than they return.
_GATHERS = re.compile(r"embedding|index|index_select|gather|.*_like|new_.*")


@dataclass(frozen=True, kw_only=True, eq=False)
class Costs:
    """Rates are per second, and the rest is seconds."""

    memory_bytes: float
    offload_bytes: Mapping[str, float]
    offload_drag: float  # the share of a hidden transfer's time that it takes from the computation
    recording: float = speed.RECORDING
    packing: float = speed.PACKING
    region: float = speed.REGION
    card: Speed | None = None

    @property
    def is_gpu(self) -> bool:
        """The host runs ahead, so that its work can hide behind the kernels."""
        return self.card is not None

    def for_forward(self, ops: int, seconds: float) -> "Costs":
        """These costs, less the host's work that a GPU hides in a forward of `ops` ops and `seconds`."""
        if self.card is None or not ops:
            return self
        idle = max(seconds / ops - self.card.launch_seconds, 0)
        felt = max(1 - idle / self.recording, _LEAST_EXPOSED)
        return replace(
            self, recording=felt * self.recording, packing=felt * self.packing, region=felt * self.region
        )

    def shortcut_seconds(self, call: TracedOp) -> float | None:
        """The time to repeat a CPU's batch norm from its statistics. None for any other op."""
        if self.is_gpu or not facts_of(call.op).is_batch_norm:
            return None
        return self.seconds(call) / 3

    def seconds(self, call: TracedOp) -> float:
        if self.card is not None:
            return sum(map(self.card.seconds, call.kernel.work))
        facts = facts_of(call.op)
        if facts.ignorable or not call.outputs:
            return 0.0
        if facts.uninitialised:
            return _CPU_OP
        name = call.op.overloadpacket.__name__
        written = sum(map(bytes_touched, call.outputs))
        read = written if _GATHERS.fullmatch(name) else sum(map(bytes_touched, call.inputs))
        moved = read + written
        arithmetic = call.kernel.flops / _CPU_FLOPS
        # One core overlaps little of its arithmetic with its traffic, and writes in place to cached lines.
        if facts.family == "conv":
            moved *= _CONV_PASSES
        elif facts.family == "attention":
            arithmetic /= _ATTENTION_EFFICIENCY
        elif facts.writes and not facts.allocates:
            moved = read
        return _CPU_OP + arithmetic + moved / self.memory_bytes + call.outputs[0].numel() * _per_element(name)

    def offloading(self, store: str, nbytes: int, forward_seconds: float) -> float:
        """The write hides behind the region's forward, and the read behind its backward, twice as long.

        The forward's time is known only roughly, and a copy that barely hides may not. So this is a mean.
        """
        transfer = nbytes / self.offload_bytes[store]
        forwards = (forward_seconds * factor for factor in (1 - _TIME_ERROR, 1, 1 + _TIME_ERROR))
        exposed = fmean(max(transfer - each, 0) + max(transfer - 2 * each, 0) for each in forwards)
        return exposed + 2 * transfer * self.offload_drag

    def updating_on_the_host(self, weight_bytes: int, held_bytes: int, batches: int) -> float:
        """For each of a step's batches: its gradients leave, and it has a share of the update and its upload.

        `held_bytes` are the gradients and the state.
        """
        transfer = weight_bytes / self.offload_bytes["cpu"]
        update = 2 * (weight_bytes + held_bytes) / speed.HOST_MEMORY_BYTES
        return transfer * self.offload_drag + (update + transfer) / batches


@cache
def _per_element(name: str) -> float:
    return next((seconds for pattern, seconds in _PER_ELEMENT.items() if re.search(pattern, name)), 0.0)


# One core of a server CPU, from op timings on the benchmark's six models.
_CPU_FLOPS, _CPU_OP = 72e9, 4e-6  # a second, and the seconds to start any op
_CONV_PASSES = 3  # oneDNN reorders operands and results
_ATTENTION_EFFICIENCY = 0.6  # of the fused kernel, against a matmul
_PER_ELEMENT = {  # seconds, by a regex for the op's name
    r"bernoulli|dropout|^rand|uniform|normal_": 8e-9,
    r"max_pool": 40e-9,
    r"tanh|softmax|mish": 3e-9,
    r"batch_norm|avg_pool|upsample": 2.5e-9,
    r"silu|gelu|sigmoid|^(elu|erf|exp|log|sin|cos)": 0.9e-9,
    r"^(cat|clone|copy_|_to_copy)$|(layer|group)_norm": 0.4e-9,
}
_CPU = Costs(memory_bytes=17e9, offload_bytes={"disk": 1.5e9}, offload_drag=0.25)

_TIME_ERROR = 0.3  # about the worst against published step times
_LEAST_EXPOSED = 0.04  # a step waits for its loss, and the host then starts with no lead


def costs_for(card: Card | None) -> Costs:
    """A CPU's, or a card's."""
    if card is None:
        return _CPU
    rates = speed_of(card)
    streaming = rates.memory_bytes["streaming"]
    return Costs(memory_bytes=streaming, offload_bytes=rates.link_bytes, offload_drag=0.02, card=rates)
