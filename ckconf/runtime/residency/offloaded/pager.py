"""Which offloaded weights are on the device: those in use, those used last, and those expected next."""

import copy
import statistics
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ckconf._torch.autograd import in_backward
from ckconf._torch.estimating import running_node_number
from ckconf.devices.link import Stream
from ckconf.errors import CkconfError
from ckconf.graph.ops import OpFacts
from ckconf.runtime.offload import host
from ckconf.runtime.offload.finalizer import finalizer, raise_interrupt
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.residency.offloaded.homes import Home, Store, Unreal
from ckconf.runtime.residency.offloaded.order import Order
from ckconf.runtime.tensors import unseen

_LOOKAHEAD = 128  # weights
_WEIGHTS_IN_NO_BLOCK, _LARGEST_SHARE, _LARGEST_WINDOW = 4, 1 / 4, 2 << 30


class Weight:
    """The parts that move together: a parameter, and its scales if it is quantized."""

    def __init__(self) -> None:
        self._parts: list[weakref.ref[Part]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        return Weight()

    @property
    def parts(self) -> list["Part"]:
        return [
            part for reference in self._parts if (part := reference()) is not None and part.weight is self
        ]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def add(self, part: "Part") -> None:
        part.weight = self
        self._parts = [weakref.ref(each) for each in dict.fromkeys([*self.parts, part])]


class Part:
    """One offloaded storage. It lives as long as any tensor lies in it."""

    weight: Weight
    alive: ClassVar["weakref.WeakSet[Part]"] = weakref.WeakSet()

    def __init__(self, home: Home, device: torch.device, pager: "Pager", weight: Weight) -> None:
        Part.alive.add(self)
        self._finalizer = finalizer(home.release)
        self.home, self.device, self.pager, self.nbytes = home, device, pager, home.storage.nbytes()
        self.is_fake = isinstance(home, Unreal)
        self.data: Tensor | None = None  # the bytes on the device
        # The storages of the tensors that lie in it, and of those that are to keep its present values.
        self.shells: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.snapshots: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.is_changed = False
        self.host: Pager | None = None  # for a weight that an optimizer updates on the host
        self._writer: Stream | None = None
        self.join(pager, weight)

    def join(self, pager: "Pager", weight: Weight) -> None:
        if self.data is not None:  # its window would lose track of it
            with unseen(self.is_fake):
                self.release()
        self.pager.parts.discard(self)
        self.pager, self.host = pager, None
        pager.parts.add(self)
        pager.forget_window()
        weight.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        pager = copy.deepcopy(self.pager, memo)
        return self.copied(pager, copy.deepcopy(self.weight, memo), self.pager.nbytes - pager.nbytes)

    def copied(self, pager: "Pager", weight: Weight, expected: int = 0) -> "Part":
        """The same bytes in a home of their own."""
        with unseen(self.is_fake), torch.inference_mode(False):
            source = self.on_host()
            if self.home.is_direct and pager.store.kind == "cpu":
                source = source.clone()
            home = pager.store.home_for(source, self.device, expected)
        self.home.page_out()
        return Part(home, self.device, pager, weight)

    def fetch(self) -> Tensor:
        if self.data is None:
            self.data = self.home.fetch()
        return self.data

    def ready(self) -> Tensor:
        """The bytes on the device, for work that is queued next."""
        data = self.fetch()
        try:
            self.home.wait(data)
        except CkconfError:
            self.data = None
            raise
        return data

    def spare_snapshots(self) -> None:
        """Call before the bytes change."""
        if shells := list(self.snapshots):
            spare = self.copied(self.pager, Weight())
            for shell in shells:
                shell.part = spare  # type: ignore[attr-defined]
            self.snapshots.clear()

    def note_write(self) -> None:
        """Call after `ready`, before an op writes to the bytes."""
        self.home.before_write()
        link = None if self.is_fake else host.link_for(self.device)
        self.is_changed, self._writer = True, link and link.compute_stream()

    def before_host_write(self) -> None:
        with self.pager.lock:
            self.release()
            self.home.settle()
            self.home.settle_reads()
            self.home.before_write()

    def on_host(self) -> Tensor:
        """The home's bytes, up to date. A write to them must be followed by `release`."""
        with self.pager.lock:
            self.save()
            self.home.settle()
            return self.home.bytes()

    def release(self) -> None:
        with self.pager.lock:
            self.save()
            self.data = None  # first, since the home may cancel a fetch and keeps the memory until it has
            self.home.release()

    def save(self) -> None:
        """Start to write back what an op has changed."""
        if self.is_changed and self.data is not None:
            self.home.save(self.data, self._writer)
        self.is_changed = False


class Pager:
    """Pages one model's weights from one kind of store. A copy of it starts empty.

    Besides the weights of the running op, the device has at most `window` bytes of those used last, and those
    expected next up to the one that fills another `window`. With a block in each, backward finds the weights
    that the block's recomputation has just used, while the next block's arrive.
    """

    is_host = False  # see `Host`

    def __init__(self, kind: Kind, directory: Path | None = None) -> None:
        self.store = Store(kind, directory)
        self.replacements = 0  # of its parameters by others
        self.trained_at_first: set[int] = set()  # ids of the parameters that stayed for that reason
        self._blocks: dict[int, list[Weight]] = {}
        self.parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self.lock = threading.RLock()  # each GPU's backward has a thread of its own
        self._order: Order[Weight] = Order()
        self._in_use: list[Weight] = []
        self._recent: dict[
            Weight, tuple[int, int]
        ] = {}  # oldest first, with the pass that used it and its size
        self._on_device: dict[Weight, None] = {}
        self._lent: list[Tensor] = []
        self._borrower: object = None

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.store.kind, "directory": self.store.directory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pager.__init__(self, **state)

    @property
    def nbytes(self) -> int:
        """Of all that it has offloaded."""
        return sum(part.nbytes for part in self.parts)

    @cached_property
    def window(self) -> int:
        """The largest block's bytes, within bounds, as a rule may name one layer or the whole model."""
        sizes = [weight.nbytes for weight in {part.weight for part in self.parts}]
        blocks = [sum(weight.nbytes for weight in block) for block in self._blocks.values() if len(block) > 1]
        block = max(blocks, default=_WEIGHTS_IN_NO_BLOCK * statistics.median_low(sizes or [0]))
        return self.bounded(block, sum(sizes))

    @staticmethod
    def bounded(block: int, total: int) -> int:
        return int(min(block, _LARGEST_SHARE * total, _LARGEST_WINDOW))

    def forget_window(self) -> None:
        vars(self).pop("window", None)

    def note_block(self, key: int, weights: list[Weight]) -> None:
        self._blocks[key] = weights
        self.forget_window()

    def use(self, parts: Sequence[Part]) -> list[Tensor]:
        """The bytes of these parts on the device, for one op."""
        raise_interrupt()
        with self.lock:
            if self._lent and not _is_same(self._borrower, _running_now()):
                self._lent = []
            weights = list(dict.fromkeys(part.weight for part in parts))
            if weights != self._in_use:
                self._in_use = []
                self._move_window(weights)
                self._in_use = weights
            return [part.ready() for part in parts]

    def after_op(self, parts: Sequence[Part]) -> None:
        """The op that `use` was called for has been queued."""

    def run(self, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """Run an op on the host, or decline."""
        return NotImplemented

    def lend(self, part: Part) -> Tensor | None:
        """For a kernel that takes an address: bytes that stay until the module's call or the node is over.

        None outside those, where no kernel of the model's is asking.
        """
        if (borrower := _running_now()) is None:
            return None
        with self.lock:
            (data,) = self.use([part])
            self._borrower = borrower
            self._lent += [data] * all(each is not data for each in self._lent)
            return data

    def release_all(self) -> None:
        with self.lock:
            self._in_use, self._recent, self._lent = [], {}, []
            self._release_all_but({})

    def _move_window(self, weights: list[Weight]) -> None:
        order, recent = self._order, self._recent
        order.turn(is_backward=in_backward())
        for weight in weights:
            # A tile, or the backward of a recomputed block, comes back to a weight. That is no new visit.
            used_in, nbytes = recent.pop(weight, (-1, 0))
            if used_in != order.passes:
                order.visit(weight)
                nbytes = weight.nbytes
            if nbytes <= self.window:
                recent[weight] = order.passes, nbytes
        excess = sum(nbytes for _, nbytes in recent.values()) - self.window
        while excess > 0:
            excess -= recent.pop(next(iter(recent)))[1]
        wanted, room = dict.fromkeys(weights), self.window
        for weight in islice(order.upcoming(), _LOOKAHEAD):
            if room <= 0:
                break
            wanted[weight] = None
            room -= weight.nbytes
        self._release_all_but(wanted | recent)
        for weight in wanted:
            if weight not in self._on_device:
                self._on_device[weight] = None
                for part in weight.parts:
                    part.fetch()

    def _release_all_but(self, kept: dict[Weight, Any]) -> None:
        for weight in [each for each in self._on_device if each not in kept]:
            for part in weight.parts:
                part.release()
            del self._on_device[weight]


class _Running(threading.local):
    call: list[object] | None = None  # a new list for each call, with its wrapper


_running = _Running()


@contextmanager
def running(wrapper: object, *, caches_casts: bool = True) -> Iterator[None]:
    """Around each call of a module whose weights are offloaded.

    autocast's cache would keep a copy of every trained weight on the device until the forward is over.
    """
    outer, caches = _running.call, torch.is_autocast_cache_enabled()
    try:
        _running.call = [wrapper]
        torch.set_autocast_cache_enabled(caches and caches_casts)
        yield
    finally:
        _running.call = outer
        torch.set_autocast_cache_enabled(caches)


def _is_same(one: object, other: object) -> bool:
    return one == other if isinstance(one, int) else one is other


def is_any_running() -> bool:
    """Whether this thread is in a backward, or in the call of a module whose weights are offloaded."""
    return _running_now() is not None


def is_running(wrapper: object) -> bool:
    return _running.call is not None and _running.call[0] is wrapper


def _running_now() -> object:
    return running_node_number() if _running.call is None else _running.call
