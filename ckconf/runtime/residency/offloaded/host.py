"""The pager of what the host computes on: gradients, optimizer state, and an update's temporaries."""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.autograd import after_backward, in_backward
from ckconf._torch.tensors import is_fake
from ckconf._torch.tiling import running_backward
from ckconf.errors import CkconfError
from ckconf.graph.ops import OpFacts
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload import host
from ckconf.runtime.offload.finalizer import raise_interrupt
from ckconf.runtime.offload.stores import fakes_are_cuda
from ckconf.runtime.residency.offloaded import host_ops
from ckconf.runtime.residency.offloaded.homes import Home, Pageable, Store, Unreal
from ckconf.runtime.residency.offloaded.pager import Pager, Part, Weight
from ckconf.runtime.residency.offloaded.room import OPTIMIZER
from ckconf.runtime.residency.offloaded.stepping import is_stepping
from ckconf.runtime.residency.offloaded.tensor import Offloaded, has_no_data, offloaded_tensor, part_of
from ckconf.runtime.tensors import unseen

WORKING_OPTIMIZER = "Use `torch.optim.AdamW(..., fused=True)` (`adamw_torch_fused` in transformers)"


def is_off_host(tensor: Tensor) -> bool:
    """Whether the tensor's device has memory of its own, or stands for one that has."""
    return host.link_for(tensor.device) is not None or (fakes_are_cuda.get() and has_no_data(tensor))


class HostStore(Store):
    """Only gradients cross the link in every step, so only they are pinned."""

    def __init__(self) -> None:
        super().__init__("cpu", None, OPTIMIZER)
        self.peak_bytes = self._nbytes = 0
        self._staged: Counter[int] = Counter()

    def home_for(self, source: Tensor, device: torch.device, expected: int) -> Home:
        if is_fake(source):
            return self.counted(Unreal(source))
        return self.counted(Pageable(source.to("cpu", copy=True).untyped_storage(), device))

    def counted(self, home: Home) -> Home:
        self._count(nbytes := home.storage.nbytes())
        weakref.finalize(home, self._count, -nbytes).atexit = False
        return home

    def note_staging(self, sizes: list[int]) -> None:
        """torch's pool keeps those buffers."""
        self._count(sum((Counter(sizes) - self._staged).elements()))
        self._staged |= Counter(sizes)

    def _count(self, nbytes: int) -> None:
        self._nbytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._nbytes)


class Host(Pager):
    """One model's. Between backwards, a part of it is on the device only for the op that needs it there.

    In backward, a part that was written stays until another `window` of bytes has set out after it. The
    compute stream then waits for its copy, which is long over unless the link is the slower.
    """

    is_host = True
    store: HostStore

    def __init__(self) -> None:
        super().__init__("cpu")
        self.store = HostStore()
        self.gradient_bytes = self.unpinned_bytes = self._block_bytes = 0  # of its parameters' gradients
        self.latest_slot: weakref.ref[Any] | None = None  # in this backward
        self._leaving: dict[Weight, int] = {}  # oldest first, with their sizes
        self._backward = -1  # the one that will end with `release_all`

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": "cpu"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Host.__init__(self)

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.bounded(self._block_bytes, self.gradient_bytes)

    def note_gradients(self, sizes: list[int]) -> None:
        """The window is to hold those of a block. A head is none."""
        self._block_bytes = max(self._block_bytes, sum(sizes) if len(sizes) > 1 else 0)

    def use(self, parts: Sequence[Part]) -> list[Tensor]:
        raise_interrupt()
        with self.lock:
            self._on_device |= dict.fromkeys(part.weight for part in parts)
            return [part.ready() for part in parts]

    def fetch_early(self, part: Part) -> None:
        with self.lock:
            self._end_with_backward()
            self._on_device[part.weight] = None
            part.fetch()

    def after_op(self, parts: Sequence[Part]) -> None:
        with self.lock:
            for part in parts:
                if in_backward() and part.is_changed:
                    self._send(part)
                elif part.weight not in self._leaving:
                    self._release(part.weight)

    def lend(self, part: Part) -> Tensor | None:
        if is_stepping():
            raise CkconfError(
                "offload_optimizer: cpu keeps gradients and optimizer state on the host, where this "
                f"optimizer's own GPU kernel cannot reach them. {WORKING_OPTIMIZER}, or take the key off."
            )
        if (data := super().lend(part)) is not None:
            part.note_write()  # a kernel of a gradient hook's may write there, and is yet to be queued
            self._end_with_backward()
        return data

    def release_all(self) -> None:
        with self.lock, unseen(any(part.is_fake for weight in self._on_device for part in weight.parts)):
            self._leaving, self._backward, self.latest_slot = {}, -1, None
            super().release_all()

    def run(self, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        if not host_ops.is_elementwise(facts):
            return NotImplemented
        operands = host_ops.tensors_among(args, kwargs)
        if not host_ops.suits_host(facts, args, kwargs, operands):
            return NotImplemented
        self.store.note_staging(host_ops.staged_sizes(facts, operands))
        like = next(each for each in operands if isinstance(each, Offloaded))
        if isinstance(home := part_of(like).home, Unreal):
            home.note_host_pass(host_ops.bytes_passed(facts, args, kwargs, operands))
        return host_ops.run_on_host(facts, args, kwargs, operands, partial(self._adopt, part_of(like)))

    def _adopt(self, like: Part, result: Tensor) -> Tensor:
        layout, storage = Layout.of(result), result.untyped_storage()
        if isinstance(like.home, Unreal):
            with unseen(True):
                home: Home = like.home.of_size(storage.nbytes())
        elif result.ndim == 0 or not result.numel():
            with unseen(False):
                return result.to(like.device)
        else:
            home = Pageable(storage, like.device)
        return offloaded_tensor(Part(self.store.counted(home), like.device, self, Weight()), layout)

    def _send(self, part: Part) -> None:
        self._end_with_backward()
        self._on_device[part.weight] = None
        part.save()
        self._leaving.pop(part.weight, None)
        self._leaving[part.weight] = part.nbytes
        behind = sum(self._leaving.values())
        for weight, nbytes in list(self._leaving.items())[:-1]:
            if (behind := behind - nbytes) < self.window:
                break
            self._release(weight)

    def _release(self, weight: Weight) -> None:
        for part in weight.parts:
            part.release()
        self._leaving.pop(weight, None)
        self._on_device.pop(weight, None)

    def _end_with_backward(self) -> None:
        if in_backward() and self._backward != running_backward():
            after_backward(self.release_all)
            self._backward = running_backward()
