"""The check that every call gets: a few elements of each recomputed tensor, against the first run's.

A CPU's samples are compared bit for bit, at once. An accelerator's are copied to the host as backward ends,
and compared once they have arrived, so nothing waits for the device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckconf._torch.autograd import after_backward, in_backward
from ckconf._torch.tensors import hidden_from_modes
from ckconf._torch.tiling import running_backward
from ckconf.runtime.region import Region
from ckconf.runtime.replay import noise
from ckconf.runtime.replay.sample import Sample, quick_sample, sample
from ckconf.runtime.tensors import storage_of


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
            # The two kinds differ for an expanded view that has as many bytes as its storage.
            return quick_sample(tensor, storage_of(tensor)) in (first, None) or sample(tensor) in (first,)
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
        rounding = noise.rounding_of_dtypes(pair.first.dtype for pair in pairs)
        is_noisy = self.region.habits.is_noisy or bool(noise.between_algorithms(self.region.module, rounding))
        limit, statistic = max(self.allowance, noise.loudest_noise(rounding, is_known=is_noisy)), 0
        for pair in pairs:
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
        self._places = [pair[:2] for pair in pairs]
        samples = [*(pair.first for pair in pairs), *(pair.again for pair in pairs)]
        self._kinds = [(each.dtype, each.nbytes) for each in samples]
        data = torch.cat([each.view(-1).view(torch.uint8) for each in samples])
        self._data = data.to("cpu", non_blocking=True)
        self.event = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()

    def judge(self) -> None:
        if len(self._data) % 2 == 0 and torch.equal(*self._data.view(2, -1)):
            return
        pieces, count = self._data.split([nbytes for _, nbytes in self._kinds]), len(self._places)
        values = [piece.clone().view(dtype) for piece, (dtype, _) in zip(pieces, self._kinds, strict=True)]
        pairs = [_Pair(*place, values[at], values[at + count]) for at, place in enumerate(self._places)]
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
