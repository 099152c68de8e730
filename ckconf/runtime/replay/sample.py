"""The check that every call gets: a few elements of each recomputed tensor, against the first run's.

A CPU's samples are compared bit for bit, at once. An accelerator's are copied to the host as backward ends,
and compared once they have arrived, so nothing waits for the device.
"""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.autograd import after_backward, in_backward
from ckconf._torch.tensors import address_of, has_storage, hidden_from_modes, storage_address_of
from ckconf._torch.tiling import running_backward
from ckconf.runtime.region import Region
from ckconf.runtime.replay import noise
from ckconf.runtime.replay.fingerprint import memory_order
from ckconf.runtime.tensors import is_gapless, is_shape_only, is_strided, plain_data, storage_of, was_freed

Sample = bytes | int | Tensor | None  # None matches anything

_WHOLE_BYTES = 1024  # up to which a CPU's sample has every element
_FEW_WORDS = 1 << 13  # up to which NumPy takes longer to call than it saves
_DEVICE_BYTES = 512  # the least that CUDA's allocator hands out
# All of memory as one buffer, so that reading a tensor takes no op. A buffer cannot begin at zero.
_START = 8
_BYTES: Any = memoryview((ctypes.c_char * 2**60).from_address(_START)).cast("B")
_WORDS = _BYTES.cast("Q")


def sample(tensor: Tensor, *, as_values: bool = False) -> Sample:
    """A CPU's is a hash, unless `as_values`."""
    if not is_strided(tensor) and not is_strided(tensor := plain_data(tensor)):
        return None
    if is_shape_only(tensor) or not has_storage(tensor) or not tensor.numel() or was_freed(tensor):
        return None
    width, is_cpu = tensor.element_size(), tensor.is_cpu
    if is_cpu and not as_values and is_gapless(tensor):
        return _hash_of(address_of(tensor) - _START, tensor.nbytes)
    sizes, strides = _lattice(tensor.shape, tensor.stride(), width, is_cpu)
    if is_cpu:
        steps = [stride * width for stride in strides]
        values = np.ndarray(sizes, f"V{width}", _BYTES, address_of(tensor) - _START, steps).tobytes()
        return values if as_values else hash(values)
    # What needs no gradient may be a kernel's scratch space, and only a second replay could tell.
    if not (tensor.is_floating_point() and (as_values or tensor.requires_grad or tensor.ndim < 2)):
        return None
    with hidden_from_modes():
        return tensor.detach().as_strided(sizes, strides).clone(memory_format=torch.contiguous_format)


def quick_sample(tensor: Tensor, storage: torch.UntypedStorage | None) -> Sample:
    """`sample`, in a fifth of the time for a CPU's tensor that fills its storage."""
    if storage is None or type(tensor) is not Tensor or not tensor.is_cpu:
        return sample(tensor)
    nbytes = storage.nbytes()
    is_whole = nbytes and nbytes == tensor.nbytes and (address := storage_address_of(tensor))
    return _hash_of(address - _START, nbytes) if is_whole else sample(tensor)


def _hash_of(start: int, nbytes: int) -> int:
    if nbytes <= _WHOLE_BYTES:
        return hash(_BYTES[start : start + nbytes].tobytes())
    count, step = nbytes // 8, _step_for(nbytes // 8)
    if start % 8 or count > _FEW_WORDS:
        return hash(np.frombuffer(_BYTES, np.uint64, count, start)[::step].tobytes())
    return hash(_WORDS[start // 8 : start // 8 + count : step].tobytes())


@lru_cache(maxsize=1024)
def _step_for(total: int) -> int:
    """It meets each row and each column of a matrix whose sides are within 8 times of each other."""
    return _prime_near(math.isqrt(total) // 4, is_below=True)


@lru_cache(maxsize=1024)
def _lattice(shape: Any, strides: Any, width: int, is_cpu: bool) -> tuple[list[int], list[int]]:
    """The sizes and strides of a sample."""
    sizes, strides = memory_order(shape, strides)
    total = math.prod(sizes)
    thinning = _step_for(total) if is_cpu else -(-total * width // _DEVICE_BYTES)
    for axis in reversed(range(len(sizes))):
        step = _prime_near(min(thinning, sizes[axis]), is_cpu)
        kept = -(-sizes[axis] // step)
        thinning = -(-thinning * kept // sizes[axis])
        sizes[axis], strides[axis] = kept, strides[axis] * step
    return sizes, strides


def _prime_near(number: int, is_below: bool) -> int:
    """Odd, so that it falls on every column of a width that is a power of two."""
    candidates = range(number, 0, -1) if is_below else range(number, 2 * number + 1)
    is_prime = lambda n: n % 2 and all(n % each for each in range(3, math.isqrt(n) + 1, 2))  # noqa: E731
    return next(filter(is_prime, candidates)) if number > 1 else 1


class _Pair(NamedTuple):
    check: "SampleCheck"
    place: int
    first: Any
    again: Any


class SampleCheck:
    """Compares one call's samples. `refusal` makes the error for the tensor at a place."""

    def __init__(self, region: Region, refusal: Callable[[int], Exception], allowance: float = 0.0) -> None:
        self.region, self.refusal, self.allowance = region, refusal, allowance

    def matches(self, place: int, first: Sample, tensor: Tensor) -> bool:
        """On an accelerator this is true for now, and a difference is refused by the next step."""
        if type(first) is int:
            return quick_sample(tensor, storage_of(tensor)) in (first, None)
        if first is None or (again := sample(tensor, as_values=True)) is None:
            return True
        if isinstance(first, Tensor) and isinstance(again, Tensor):
            _waiting.add(_Pair(self, place, first, again))
            return True
        if first == again or not (self.allowance and tensor.is_floating_point()):
            return first == again
        values = (torch.frombuffer(bytearray(each), dtype=tensor.dtype) for each in (first, again))  # type: ignore[arg-type]
        with hidden_from_modes():
            return noise.sample_distances(*values)[0] <= self.allowance

    def judge(self, pairs: Sequence[_Pair]) -> None:
        """Take an accelerator's samples, now on the host, in the order of the forward."""
        is_noisy = self.region.habits.is_noisy
        rounding = noise.rounding_of_dtypes(pair.first.dtype for pair in pairs)
        limit, statistic = max(self.allowance, noise.loudest_noise(rounding, is_known=is_noisy)), 0
        for pair in pairs:
            if pair.first.shape != pair.again.shape or pair.first.dtype != pair.again.dtype:
                raise self.refusal(pair.place)
            distances = noise.sample_distances(pair.first, pair.again)
            if distances[statistic] > limit:
                raise self.refusal(pair.place)
            if distances[0]:  # later tensors may amplify it, most of all in a few elements
                limit, statistic = max(limit, noise.loudest_noise(rounding)), 1
        if statistic and not (is_noisy or self.allowance):
            self.region.check_next_step()


class _Shipment:
    """The samples of one backward on one device, on their way to the host."""

    def __init__(self, device: torch.device, pairs: list[_Pair]) -> None:
        self.is_overdue = False
        self._pairs = [
            p._replace(first=(p.first.dtype, p.first.nbytes), again=(p.again.dtype, p.again.nbytes))
            for p in pairs
        ]
        samples = [*(pair.first for pair in pairs), *(pair.again for pair in pairs)]
        self._data = torch.cat([each.view(-1).view(torch.uint8) for each in samples]).to(
            "cpu", non_blocking=True
        )
        self.event = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()

    def judge(self) -> None:
        if len(self._data) % 2 == 0 and torch.equal(*self._data.view(2, -1)):
            return
        kinds = [*(pair.first for pair in self._pairs), *(pair.again for pair in self._pairs)]
        pieces = self._data.split([nbytes for _, nbytes in kinds])
        values = [piece.clone().view(dtype) for piece, (dtype, _) in zip(pieces, kinds, strict=True)]
        pairs = [
            p._replace(first=values[at], again=values[at + len(self._pairs)])
            for at, p in enumerate(self._pairs)
        ]
        pairs.sort(key=lambda pair: (id(pair.check), pair.place))
        for check, own in groupby(pairs, lambda pair: pair.check):
            check.judge(list(own))


class _Waiting:
    """The samples that have yet to be compared."""

    def __init__(self) -> None:
        self.shipments: list[_Shipment] = []
        self.pairs: list[_Pair] = []
        self._backward = -1

    def add(self, pair: _Pair) -> None:
        if in_backward():
            self.pairs.append(pair)
            if self._backward != (backward := running_backward()):
                self._backward = backward
                after_backward(self._ship)

    def _ship(self) -> None:
        pairs, self.pairs, self._backward = self.pairs, [], -1
        by_device = defaultdict(list)
        for pair in pairs:
            by_device[pair.first.device].append(pair)
        with hidden_from_modes():
            self.shipments += [_Shipment(device, own) for device, own in by_device.items()]
        self.settle(must=True)

    def settle(self, *, must: bool) -> None:
        """Judge those that have arrived. It waits only for a device that is a whole step behind."""
        for shipment in list(self.shipments):
            if shipment.event is not None and not shipment.event.query():
                if not (must and shipment.is_overdue):
                    shipment.is_overdue |= not must
                    continue
                shipment.event.synchronize()
            if shipment in self.shipments:  # DataParallel's threads come here together
                self.shipments.remove(shipment)
                with hidden_from_modes():
                    shipment.judge()


_waiting = _Waiting()


def settle_samples() -> None:
    """Call as a forward begins, to refuse what an accelerator has since shown about the last backward."""
    if _waiting.pairs and not in_backward():  # their backward has failed
        _waiting.pairs.clear()
    if _waiting.shipments:
        _waiting.settle(must=False)
