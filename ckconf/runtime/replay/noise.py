"""Tells a kernel's noise from a real change, by how far replays of the same call differ from each other.

Atomic additions round differently in each run. If the first run is no further from the replays than they
are from each other, it is one more sample of the same noise.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import torch

from ckconf.runtime.replay.fingerprint import Fingerprint, Pair, are_comparable, on_host

MOST_REPLAYS = 5
_MARGIN = 4  # over the widest gap between two replays
_AMPLIFICATION = 16  # of noise that was measured some ops earlier
# Noise so rare that no replay shows it: one rounding, of an element this many times the typical size.
_OUTLIER = 16
# No order of summing moves a tensor by more than this many of its roundings, nor by more than this share.
_MOST_ROUNDINGS, _LOUDEST = 2**14, 0.25
_SINGLE = float(np.finfo(np.float32).eps)
_TF32 = 2.0**-10
_FEWEST_TO_SHOW_DRIFT = 24
_AGREEING_DIGITS = 0.7


class _Magnitudes:
    """One tensor's magnitudes in several runs, relative to the size of the chunks that they sum."""

    def __init__(self, fingerprints: Sequence[Fingerprint], data: Sequence[bytes]) -> None:
        chunks, columns = fingerprints[0].chunks, fingerprints[0].columns
        rows = np.array([np.frombuffer(each, np.float32, 2 * chunks + columns) for each in data], np.float64)
        finite = np.isfinite(rows).all(0)
        self.is_finite = bool(finite.all())
        rows = np.where(finite, rows, 0)  # rounding may tip a value into overflow, which loss scaling expects
        norms = rows[:, chunks : 2 * chunks].max(0)
        total = max(float(np.linalg.norm(norms)), np.finfo(np.float32).tiny)
        norms = np.maximum(norms, total / chunks**0.5)
        self.rows = rows / np.concatenate([norms, norms, np.full(columns, total / columns**0.5)])
        self.chunk_size = fingerprints[0].size / chunks
        self._own_error = 8 * _SINGLE * (1 + np.abs(self.rows).max(0))

    def step(self, start: int, end: int) -> np.ndarray:
        difference = self.rows[end] - self.rows[start]
        return np.where(np.abs(difference) > self._own_error, difference, 0)

    def distance(self, one: int, other: int) -> float:
        return float(np.abs(self.step(one, other)).max())

    def typical_distance(self, one: int, other: int) -> float:
        return float(np.sqrt(np.square(self.step(one, other)).mean()))

    def could_be_noise(self, rounding: float) -> bool:
        """Whether the first two replays differ as orders of summing do."""
        return self.typical_distance(1, 2) <= loudest_noise(rounding) and not self._drifts()

    def _drifts(self) -> bool:
        """Whether each run moves the values the same way as the last. A counter does, and noise does not."""
        products = self.step(0, 1) * self.step(1, 2)
        moved = np.count_nonzero(products)
        return bool(moved >= _FEWEST_TO_SHOW_DRIFT and np.count_nonzero(products > 0) >= 0.9 * moved)


def rounding_of(fingerprints: Sequence[Fingerprint | None]) -> float:
    return rounding_of_dtypes(each.dtype for each in fingerprints if each and each.chunks)


def rounding_of_dtypes(dtypes: Iterable[torch.dtype]) -> float:
    """The relative size of one rounding in the coarsest type among them."""
    return max([_SINGLE, *(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])


def loudest_noise(rounding: float, *, is_known: bool = True) -> float:
    """Noise that no full check has met is rare, and so moves a tensor by less than one rounding."""
    return min(_LOUDEST, _MOST_ROUNDINGS * rounding if is_known else max(rounding, _MOST_ROUNDINGS * _SINGLE))


def between_kernels(rounding: float) -> float:
    """How far apart two kernels for one op may be. With gradients off, some ops take another."""
    return float(rounding**_AGREEING_DIGITS)


def between_algorithms(module: torch.nn.Module, rounding: float) -> float:
    """How far a convolution's replay may be from its first run, though all replays agree.

    Under `cudnn.benchmark` each thread times the algorithms for itself, and backward has its own thread.
    Some of them round to TF32. Only a convolution has a weight with more than two axes.
    """
    is_timed = torch.backends.cudnn.benchmark and any(weight.ndim > 2 for weight in module.parameters())
    return max(rounding, _TF32) if is_timed else 0.0


def sample_distances(first: torch.Tensor, again: torch.Tensor) -> tuple[float, float]:
    """How far apart two samples are, as a share of their size: over all elements, and at the median."""
    if first.shape != again.shape:
        return np.inf, np.inf
    values = np.array([first.flatten().tolist(), again.flatten().tolist()])
    values = values[:, np.isfinite(values).all(0)]  # rounding may tip a value into overflow
    gaps, sizes = np.abs(values[0] - values[1]), np.abs(values).max(0, initial=0)
    if not gaps.any():
        return 0.0, 0.0
    return float(np.linalg.norm(gaps) / np.linalg.norm(sizes)), float(np.median(gaps) / sizes.mean())


def allowance(spread: float, rounding: float) -> float:
    """How far a first run may be from its replay, if two replays are `spread` apart."""
    return _MARGIN * spread if spread <= loudest_noise(rounding) else 0.0


def distances(pairs: Sequence[Pair]) -> list[float]:
    """How far apart each pair is, as a share of its size. Infinite if it differs and that cannot be told."""
    found = [0.0] * len(pairs)
    for place, fingerprints, data in _differing_columns(pairs):
        is_measurable = fingerprints[0].chunks and are_comparable(*fingerprints)
        found[place] = _Magnitudes(fingerprints, data).typical_distance(0, 1) if is_measurable else np.inf
    return found


def inherited_noise(pairs: Sequence[Pair], rounding: float) -> float:
    """What to allow in tensors that follow from these pairs, which are known to differ by noise alone."""
    noise = max((each for each in distances(pairs) if each < np.inf), default=0.0)
    return noise and min(_AMPLIFICATION * noise, loudest_noise(rounding))


def first_change(
    tensors: Sequence[Sequence[Fingerprint | None]], rounding: float, noise: float = 0.0
) -> int | None:
    """The place of the first tensor that differs by more than noise, if any does.

    Each of `tensors` has the first run's fingerprint, and then the replays'. They are in the order of the
    forward, so that noise in one accounts for noise in the next. `noise` is what the inputs brought in.
    """
    for place, fingerprints, data in _differing_columns(tensors):
        first = fingerprints[0]
        if first.is_cpu or not all(are_comparable(first, each) for each in fingerprints):
            return place
        if not first.chunks:  # indices and masks, which noise can flip
            if noise:
                continue
            return place
        samples, replays = _Magnitudes(fingerprints, data), range(1, len(data))
        spread = max((samples.distance(*pair) for pair in combinations(replays, 2)), default=0.0)
        if noise:
            allowed = _MARGIN * max(noise, spread) + 2 * rounding
        elif len(set(data[1:])) == 1 and not samples.is_finite:
            return place  # the replays agree, and an overflow hides how far they are from the first run
        elif spread and not samples.could_be_noise(rounding):
            return place
        else:
            allowed = _MARGIN * spread + rounding * min(1, _OUTLIER / samples.chunk_size**0.5)
        if min(samples.distance(0, replay) for replay in replays) > allowed:
            return place
        noise = max(noise, spread, _SINGLE)
    return None


def _differing_columns(
    tensors: Sequence[Sequence[Fingerprint | None]],
) -> list[tuple[int, list[Fingerprint], list[bytes]]]:
    """Each tensor that every run has a fingerprint of and that is not the same in all, read to the host."""
    whole = [(place, list(filter(None, runs))) for place, runs in enumerate(tensors) if all(runs)]
    data = iter(on_host([each for _, runs in whole for each in runs]))
    columns = [(place, runs, [next(data) for _ in runs]) for place, runs in whole]
    return [column for column in columns if len(set(column[2])) > 1]
