"""How long things take on a target: a model of compute and memory traffic.

Only ratios matter to a plan, so one typical core stands for every CPU and a card's row for the card. A plan
for either is the same wherever it is made.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch

from ckconf.cards import Card
from ckconf.graph.ops import facts_of
from ckconf.memory.tracing.tracer import TracedOp

# These read no more of their source than they return.
_GATHERS = re.compile(r"embedding|index|index_select|gather|.*_like|new_.*")


@dataclass(frozen=True, kw_only=True, eq=False)
class Costs:
    """Rates are per second, and the rest is seconds."""

    flops_16_bit: float
    flops_32_bit: float
    memory_bytes: float
    offload_bytes: Mapping[str, float]
    offload_drag: float  # the share of a hidden transfer's time that it takes from the computation
    op: float  # to start any op
    recording: float  # a selective region's own work for each op, and again to replay it
    packing: float  # any region's for each saved tensor
    region: float  # and for each call
    is_gpu: bool = False  # the host runs ahead, so that its work can hide behind the kernels

    def for_forward(self, ops: int, seconds: float) -> "Costs":
        """These costs, less the host's work that a GPU hides in a forward of `ops` ops and `seconds`."""
        if not self.is_gpu or not ops:
            return self
        idle = max(seconds / ops - _HOST_OP, 0)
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
        facts = facts_of(call.op)
        if facts.ignorable or not call.outputs:
            return 0.0
        if facts.uninitialised:
            return self.op
        name = call.op.overloadpacket.__name__
        written = sum(map(_bytes_touched, call.outputs))
        read = written if _GATHERS.fullmatch(name) else sum(map(_bytes_touched, call.inputs))
        moved = read + written
        rate = self.flops_32_bit if (call.inputs or call.outputs)[0].element_size() > 2 else self.flops_16_bit
        arithmetic = call.kernel.flops / rate
        if self.is_gpu:
            return self.op + max(arithmetic, moved / self.memory_bytes)
        # One core overlaps little of its arithmetic with its traffic, and writes in place to cached lines.
        if facts.family == "conv":
            moved *= _CONV_PASSES
        elif facts.family == "attention":
            arithmetic /= _ATTENTION_EFFICIENCY
        elif facts.writes and not facts.allocates:
            moved = read
        return self.op + arithmetic + moved / self.memory_bytes + call.outputs[0].numel() * _per_element(name)

    def offloading(self, store: str, nbytes: int, forward_seconds: float) -> float:
        """The write hides behind the region's forward, and the read behind its backward, twice as long."""
        transfer = nbytes / self.offload_bytes[store]
        exposed = max(transfer - forward_seconds, 0) + max(transfer - 2 * forward_seconds, 0)
        return exposed + 2 * transfer * self.offload_drag

    def updating_on_the_host(self, weight_bytes: int, held_bytes: int, batches: int) -> float:
        """For each of a step's batches: its gradients leave, and it has a share of the update and its upload.

        `held_bytes` are the gradients and the state.
        """
        transfer = weight_bytes / self.offload_bytes["cpu"]
        update = 2 * (weight_bytes + held_bytes) / _HOST_MEMORY_BYTES
        return transfer * self.offload_drag + (update + transfer) / batches


def _bytes_touched(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


@cache
def _per_element(name: str) -> float:
    return next((seconds for pattern, seconds in _PER_ELEMENT.items() if re.search(pattern, name)), 0.0)


# One core of a server CPU, from op timings on the benchmark's six models.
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
_CPU = Costs(
    flops_16_bit=72e9,
    flops_32_bit=72e9,
    memory_bytes=17e9,
    offload_bytes={"disk": 1.5e9},
    offload_drag=0.25,
    op=4e-6,
    recording=90e-6,
    packing=25e-6,
    region=350e-6,
)


# The shares of a card's published rates that a training step sustains.
_OF_HALF_FLOPS, _OF_FLOAT_FLOPS, _OF_BANDWIDTH, _OF_HOST_LINK = 0.6, 0.75, 0.75, 0.65
_HOST_MEMORY_BYTES = 30e9  # a second, for an optimizer on all of a desktop's cores
_HOST_OP = 10e-6  # Python and torch's dispatch, for an op that ckconf does not touch
_LEAST_EXPOSED = 0.04  # a step waits for its loss, and the host then starts with no lead


@cache
def costs_for(card: Card | None) -> Costs:
    """A CPU's, or a card's. ckconf's own Python takes as long beside a GPU as it does with none."""
    if card is None:
        return _CPU
    return replace(
        _CPU,
        flops_16_bit=_OF_HALF_FLOPS * card.half_flops,
        flops_32_bit=_OF_FLOAT_FLOPS * card.float_flops,
        memory_bytes=_OF_BANDWIDTH * card.bandwidth,
        offload_bytes={"cpu": _OF_HOST_LINK * card.host_link, "disk": 3e9},
        offload_drag=0.02,
        op=3e-6,
        is_gpu=True,
    )
