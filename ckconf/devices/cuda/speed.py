"""How long a card takes for a kernel or a copy, and its host to start one.

This is the one model of time: an estimate plays a whole step with it, and the planner prices its choices.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ckconf.cards import Card

# What decides a kernel's rates. `streaming` reads dense tensors of one shape and dtype, and `scattered` any
# others. `reducing` goes over rows or channels, and `grouped` is a convolution too narrow for tensor cores.
Pattern = Literal["matmul", "attention", "conv", "grouped", "reducing", "scattered", "streaming"]


class Work(NamedTuple):
    """What one kernel does."""

    pattern: Pattern
    nbytes: int  # read and written
    flops: int = 0
    is_wide: bool = False  # it multiplies in 32 bits


class Constants(NamedTuple):
    """As `python -m benchmarks.step_times --fit` gives them. All but the seconds are shares."""

    # Of a card's published rate on tensor cores. A GeForce's is throttled, and so is reached.
    tensor_a100: float = 0.746
    tensor_geforce: float = 1.02
    tensor_other: float = 0.534
    # Of its rate in float32.
    float_a100: float = 0.828
    float_h100: float = 0.706
    float_other: float = 0.804
    conv: float = 0.779  # of a matmul's rate
    # Of its memory's bandwidth
    streaming: float = 0.845
    scattered: float = 0.729
    reducing: float = 0.465
    grouped: float = 0.0924
    cached: float = 0.516  # of its traffic, that the cache spares a kernel whose bytes all fit there
    kernel_seconds: float = 7.63e-06  # on the card, for any kernel
    launch_seconds: float = 1.83e-05  # on the host: Python, torch's dispatch and the driver
    # Of a matmul's rate, as FlashAttention-2 has it (arXiv 2307.08691). The fit's runs had an older kernel.
    attention: float = 0.75


# These are not fitted.
_OF_HOST_LINK = 0.8  # what pinned copies reach
_DISK_BYTES = 3e9  # a second
HOST_MEMORY_BYTES = 30e9  # a second, for an optimizer on all of a desktop's cores
VIEW = 0.4  # of a launch, for an op that starts no kernel
# ckconf's own Python, in seconds, which takes as long beside a GPU as it does with none.
RECORDING = 90e-6  # a selective region's for an op that it will replay, and again to replay it
WATCHING = RECORDING / 8  # and for any other op
PACKING = 25e-6  # any region's for each saved tensor
REGION = 350e-6  # and for each call


@dataclass(frozen=True, kw_only=True, eq=False)
class Speed:
    """Rates are per second."""

    flops: dict[tuple[Pattern, bool], float]  # by the pattern and `is_wide`
    memory_bytes: dict[Pattern, float]
    link_bytes: dict[str, float]  # each way, by the kind of store
    cache_bytes: int
    cached: float
    kernel_seconds: float
    launch_seconds: float

    def seconds(self, work: Work) -> float:
        """Arithmetic and traffic overlap, but not wholly where they take about as long."""
        arithmetic = work.flops and work.flops / self.flops[work.pattern, work.is_wide]
        spared = self.cached * min(self.cache_bytes / max(work.nbytes, 1), 1)
        traffic = (1 - spared) * work.nbytes / self.memory_bytes[work.pattern]
        return self.kernel_seconds + math.hypot(arithmetic, traffic)


def speed_of(card: Card, fitted: Constants = Constants()) -> Speed:  # noqa: B008
    """Under this process's settings for TF32."""
    is_a100, is_geforce = card.capability == (8, 0), card.half_flops < 2.1 * card.float_flops
    tensor = fitted.tensor_a100 if is_a100 else fitted.tensor_geforce if is_geforce else fitted.tensor_other
    if card.capability <= (8, 0):
        single = fitted.float_a100
    else:
        single = fitted.float_h100 if card.capability[0] in (9, 10) else fitted.float_other
    half, wide = tensor * card.half_flops, single * card.float_flops

    def in_32_bits(precision: str) -> float:
        return half / 2 if precision == "tf32" and card.capability >= (8, 0) else wide

    matmul = in_32_bits(torch.backends.cuda.matmul.fp32_precision)
    conv = in_32_bits(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    shares: dict[Pattern, float] = dict.fromkeys(
        ("matmul", "attention", "conv", "streaming"), fitted.streaming
    )
    shares |= {"scattered": fitted.scattered, "reducing": fitted.reducing, "grouped": fitted.grouped}
    return Speed(
        flops={
            ("matmul", False): half,
            ("matmul", True): matmul,
            ("attention", False): fitted.attention * half,
            ("attention", True): fitted.attention * wide,
            ("conv", False): fitted.conv * half,
            ("conv", True): fitted.conv * conv,
            ("grouped", False): fitted.conv * wide,
            ("grouped", True): fitted.conv * wide,
        },
        memory_bytes={pattern: share * card.bandwidth for pattern, share in shares.items()},
        link_bytes={"cpu": _OF_HOST_LINK * card.host_link, "disk": _DISK_BYTES},
        cache_bytes=card.cache,
        cached=fitted.cached,
        kernel_seconds=fitted.kernel_seconds,
        launch_seconds=fitted.launch_seconds,
    )
