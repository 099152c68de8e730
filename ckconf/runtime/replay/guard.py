"""Gives a recomputation each tensor as the first run found it, copying only those that change.

In a region's warm-up every tensor is probed, to learn which ones are written to. From then on those are
copied as a call begins. Version counters watch the rest, and in checked calls so do fingerprints.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.autograd import graph_is_retained
from ckconf._torch.jagged import ragged_dimension_of, set_ragged_dimension
from ckconf._torch.tensors import set_version, version_of
from ckconf.errors import RecomputeError
from ckconf.runtime.region import Region
from ckconf.runtime.replay.fingerprint import differing, fingerprint
from ckconf.runtime.replay.probe import (
    SMALL_BYTES,
    CopyBeforeWrite,
    HostCopy,
    LazyCopy,
    OffloadedCopy,
    Probe,
    SharedCopy,
    compare_at_once,
    is_cheap_to_probe,
)
from ckconf.runtime.saved.holding import Overwritten, Resident
from ckconf.runtime.saved.values import Held, Value, View
from ckconf.runtime.tensors import (
    alias,
    duplicate,
    is_offloaded,
    is_parameter,
    is_parameter_itself,
    is_shape_only,
    is_strided,
    is_wrapper,
    version_witness,
    was_freed,
)

# The path to a tensor from a call's module or arguments: a name, or (the parent's path, a key).
TensorPath = Hashable


class WriteCheck(IntEnum):
    """What a guard does about a write that it has not seen before."""

    VERSION = 0  # notices it, unless it goes through `.data`
    VALUES = 1  # notices it
    COPY = 2  # has the earlier values too


def describe(path: TensorPath) -> str:
    if not isinstance(path, tuple):
        return str(path)
    parent, key = describe(path[0]), path[1]
    if not isinstance(key, str):
        return f"{parent}[{key}]"
    return f"{parent}.{key}" if parent else key


def overwritten(region: Region, path: TensorPath) -> RecomputeError:
    """The refusal for a tensor of which no copy was taken. Later calls take one."""
    region.habits.written.add(path)
    region.habits.will_adapt = True
    return region.refusal(
        f"{describe(path)} was changed in place before backward",
        "Change a copy of it instead, or wrap the module that makes the change",
    )


def freed(region: Region, path: TensorPath) -> RecomputeError:
    return region.refusal(
        f"the memory of {describe(path)} has been freed, as FSDP does to a sharded weight",
        "Put `group` and `drop_output` on the modules that are sharded, not on their parts",
    )


class _NoLeaf(torch.autograd.Function):
    """The same memory with a history, since autograd lets no one write to a leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Unread:
    """Makes a tensor like the one that was let go, on a single element."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device

    def get(self) -> Tensor:
        return torch.zeros((), dtype=self._dtype, device=self._device).expand(self._shape)


class Guard:
    """One tensor that a region call can read. `finish` it once the first run is over."""

    __slots__ = (
        "__weakref__",
        "_attributes",
        "_copied",
        "_held",
        "_is_shared",
        "_last_user",
        "_live",
        "_lost",
        "_probe",
        "_ragged",
        "_region",
        "_spare",
        "_version",
        "is_state",
        "itself",
        "needs_grad",
        "path",
    )

    def __init__(self, region: Region, tensor: Tensor, path: TensorPath, is_state: bool) -> None:
        self.path, self.is_state = path, is_state
        self.needs_grad = tensor.requires_grad
        self._region = region
        self._version = version_of(tensor)
        self._live: Tensor | None = tensor
        # The object matters too: code looks parameters up by identity, and hangs attributes on tensors.
        self.itself = tensor if is_state and tensor.is_leaf else None
        # A subclass that wraps other tensors keeps them in attributes, and its own `detach` sees to those.
        self._attributes = None if is_wrapper(tensor) and not is_offloaded(tensor) else vars(tensor).copy()
        self._held: Held | None = None
        self._probe: Probe | None = None
        self._spare: Tensor | None = None  # during the first run, of a subclass, which no probe can read
        self._ragged = None  # if the tensor holds a jagged tensor's offsets
        self._copied = self._lost = self._is_shared = False

    def prepare(self, write_check: WriteCheck, *, can_watch: bool = True) -> CopyBeforeWrite | None:
        """Take whatever copy is called for, before the first run. Returns a probe for a `WriteWatcher`."""
        region, tensor = self._region, self._live
        assert tensor is not None
        is_buffer = self.itself is not None and not self.needs_grad and not is_parameter(tensor)
        if (region.habits.written and self.path in region.habits.written) or (
            is_buffer and is_strided(tensor) and tensor.nbytes <= SMALL_BYTES
        ):
            self.take_copy()
        elif is_offloaded(tensor):
            self._probe = OffloadedCopy(tensor)
        elif region.habits.rebound and self.path in region.habits.rebound and is_strided(tensor):
            self._probe = CopyBeforeWrite(tensor, fingerprint(tensor) if write_check else None)
        elif not (write_check or is_buffer):
            return None
        elif _can_probe(tensor):
            self._probe = _choose_probe(tensor, write_check, is_buffer=is_buffer, can_watch=can_watch)
        elif (
            write_check is WriteCheck.COPY
            and (self.itself is None or (is_buffer and tensor.is_sparse))
            and not (is_strided(tensor) or is_wrapper(tensor))
        ):
            self._spare = duplicate(tensor)
        return self._probe if isinstance(self._probe, CopyBeforeWrite) else None

    def take_copy(self) -> None:
        """Before the first run, so that no write to the tensor matters."""
        tensor = self._live
        assert tensor is not None
        if not self._copied:
            self._live = OffloadedCopy(tensor).contents() if is_offloaded(tensor) else duplicate(tensor)
            self._copied, self._probe = True, None

    def share_lazily(self) -> None:
        """After `prepare`, for an input on a CPU: have its first values whenever a first write comes."""
        tensor = self._live
        if not (self._copied or (self._probe and self._probe.has_copy)) and type(tensor) is Tensor:
            self._probe = (is_strided(tensor) and LazyCopy.of(tensor)) or self._probe
            self._is_shared = True

    def share_probe(self) -> None:
        """After `prepare`, for a tensor that may go on to other compiled graphs, as a mask does."""
        if self._live is not None and isinstance(self._probe, LazyCopy):
            self._probe = SharedCopy.in_place_of(self._probe, self._live)

    def expect_write(self, *, is_hidden: bool) -> CopyBeforeWrite | None:
        """After `prepare`, for a parameter. An accelerator's is watched only if the write may be hidden."""
        tensor = self._live
        assert tensor is not None
        if self._copied or isinstance(self._probe, CopyBeforeWrite):
            return None
        if is_parameter_itself(tensor) and _can_probe(tensor) and not is_offloaded(tensor):
            if (lazy := LazyCopy.of(tensor)) is not None:
                self._probe = lazy
            elif is_hidden and self._probe is None:
                self._probe = watched = CopyBeforeWrite(tensor, None)
                return watched
        return None

    @property
    def was_written(self) -> bool:
        return self.path in self._region.habits.written

    @property
    def dropped(self) -> Value | None:
        """The value that some other region must make before this tensor can be had."""
        return self._held.value if isinstance(self._held, View) else None

    def finish(self, hold: Callable[[Tensor], Held] = Resident, *, has_run: bool = True) -> None:
        """Hand the tensor's first values to `hold`. Without `has_run`, nothing has run since `prepare`."""
        if has_run:
            self.notice_write()
        tensor, self._live, self._spare = self._live, None, None
        assert tensor is not None
        self._ragged = ragged_dimension_of(tensor)
        if self._probe is None:
            if self.itself is None or self._copied:
                self._held = hold(tensor if self._copied else _apart(tensor))
            return
        # A probe stays, to catch a later write, wherever it adds nothing to what is held anyway.
        probe, self._probe = self._probe, None
        is_small = tensor.nbytes <= SMALL_BYTES
        is_free = probe.is_free(tensor)
        if self.itself is None:
            self._held = hold(_apart(tensor))
        stays = self._held is None or isinstance(self._held, Resident)
        if is_parameter(tensor) or not probe.has_copy:
            return
        if is_small or (is_free and stays):
            self._probe = probe
        elif self._is_shared and not is_free:
            return  # a kernel that might write, as a convolution, has made the lazy copy a real one
        elif not stays and self.dropped is None and (witness := version_witness(tensor)) is not None:
            # The tensor is to leave memory, so its probe stays only while someone could still write to it.
            self._probe = probe
            end = partial(Guard._end_probe, weakref.ref(self), witness, version_of(witness))
            self._last_user = weakref.ref(tensor.untyped_storage(), end)

    def forget(self) -> None:
        """In place of `finish`, for a tensor whose values the call did not read."""
        tensor, self._live, self._probe, self.itself, self._copied = self._live, None, None, None, False
        assert tensor is not None
        self._held = _Unread(tensor)

    @staticmethod
    def _end_probe(reference: "weakref.ref[Guard]", witness: Tensor, version: int, _: object) -> None:
        if (guard := reference()) is not None and version_of(witness) == version:
            guard._probe = None

    @property
    def is_lost(self) -> bool:
        """Whether it is a weight or a buffer that has been changed since the call, and was not copied."""
        tensor = self.itself
        if tensor is None or not (self._held is self._probe is self._live is None):
            return False
        return self._has_moved_on(tensor) and (is_parameter_itself(tensor) or not is_shape_only(tensor))

    def _has_moved_on(self, tensor: Tensor) -> bool:
        if version_of(tensor) == self._version:
            return False
        alike = self._region.habits.rebound.get(self.path, ())
        return self._version not in alike or version_of(tensor) not in alike

    def contents(self) -> Tensor:
        """The tensor's first values. They must not be written to."""
        self.notice_write()
        try:
            tensor = self._find()
        except Overwritten:
            self._region.habits.touches_parameters |= self.itself is not None and is_parameter_itself(
                self.itself
            )
            earlier = None if self._probe is None else self._probe.contents()
            error = overwritten(self._region, self.path)
            if earlier is None and (present := self._in_memory()) is not None and is_shape_only(present):
                earlier = duplicate(present)  # real training would have had a probe's copy
            if earlier is None:
                raise error from None
            return earlier
        if was_freed(tensor):
            raise freed(self._region, self.path)
        if isinstance(self._probe, LazyCopy) and self._held is not None and not graph_is_retained():
            self._probe = None  # or a kernel that merely might write would copy it
        return tensor

    def restore(self) -> Tensor:
        """A tensor for the recomputation to use as the first run used the original."""
        tensor = self.contents()
        if tensor is self.itself:
            return tensor
        tensor = duplicate(tensor) if self._copied else alias(tensor).requires_grad_(self.needs_grad)
        if self._copied and self.itself is not None and is_parameter_itself(self.itself):
            tensor = nn.Parameter(tensor, self.needs_grad)
        elif self._copied and self.needs_grad:
            with torch.enable_grad():
                tensor.requires_grad_()
                # A subclass's `detach` gives a view, which a Function may not return to be written to.
                tensor = _NoLeaf.apply(tensor) if is_strided(tensor) else tensor.clone()
        if self._ragged is not None:
            set_ragged_dimension(tensor, self._ragged)
        if self._attributes:
            vars(tensor).update(self._attributes)
        return tensor

    def copy_now(self) -> None:
        """Call during the first run, just before something writes to the tensor."""
        self.notice_write()
        if not self._copied:
            self._region.habits.written.add(self.path)
            self._probe = None
            self.prepare(WriteCheck.VERSION)

    def roll_back(self, tensor: Tensor, data: Tensor) -> bool:
        """In place of `finish`: undo the first run's writes to `tensor`, whose alias `data` was taken before.

        False if that cannot be done.
        """
        first = self.contents()
        if self._copied and not is_shape_only(tensor):
            if not is_strided(tensor):
                return False
            with torch.no_grad():
                if differing([(fingerprint(first), fingerprint(data))]):
                    data.copy_(first)
                if not tensor.is_set_to(data):
                    tensor.data = data
            set_version(tensor, self._version)
        return True

    def _in_memory(self) -> Tensor | None:
        """The tensor as it is now, unless it was offloaded or dropped."""
        held = self._held
        if held is None:
            return self.itself if self._live is None else self._live
        return held.tensor if isinstance(held, Resident) else None

    def _find(self) -> Tensor:
        if self._lost:
            raise Overwritten
        if self._live is not None:
            return self._live
        tensor = self.itself if self._held is None else self._held.get()
        assert tensor is not None
        if self._held is None and self._has_moved_on(tensor):
            raise Overwritten
        if self._probe is not None:
            compare_at_once([(self._probe, tensor)])
            if self._probe.differs_from(tensor):
                raise Overwritten
        return tensor

    def notice_write(self) -> None:
        """Swap in the first values if the first run has written to the tensor."""
        region, tensor, probe = self._region, self._live, self._probe
        if tensor is None or self._copied:
            return
        has_changed = False
        if probe is not None:
            has_changed, probe.verdict = probe.differs_from(tensor), None
        if not has_changed and version_of(tensor) == self._version:
            return
        if is_parameter_itself(tensor):
            region.habits.touches_parameters = True
            if self.itself is not None and not has_changed and (probe is not None or is_shape_only(tensor)):
                return self._note_rebinding(version_of(tensor))
        region.habits.written.add(self.path)
        earlier = self._spare if probe is None else probe.contents()
        if earlier is None and is_shape_only(tensor):
            earlier = duplicate(tensor)
        if earlier is None:
            self._lost = True
        else:
            self._live, self._copied, self._probe = earlier, True, None

    def _note_rebinding(self, version: int) -> None:
        """Registering a parametrization moves the version, and writes nothing. That needs no copy."""
        alike = self._region.habits.rebound.get(self.path, range(0))
        self._region.habits.will_adapt |= not alike
        self._region.habits.rebound[self.path] = range(
            alike.start if self._version in alike else self._version, version + 1
        )
        self._version = version


def compare_probes(guards: Iterable[Guard]) -> None:
    """Compare the guards' tensors on an accelerator with one wait, where each would otherwise take one."""
    pairs = [(guard._probe, guard._in_memory()) for guard in guards]
    compare_at_once((probe, tensor) for probe, tensor in pairs if probe is not None and tensor is not None)


def _choose_probe(
    tensor: Tensor, write_check: WriteCheck, *, is_buffer: bool, can_watch: bool
) -> Probe | None:
    if write_check is not WriteCheck.COPY and not (is_buffer and is_cheap_to_probe(tensor)):
        return Probe(fingerprint(tensor)) if write_check else None
    if tensor.nbytes > SMALL_BYTES and (lazy := LazyCopy.of(tensor)) is not None:
        return lazy
    if can_watch and is_weight(tensor, is_buffer=is_buffer) and not is_cheap_to_probe(tensor):
        return CopyBeforeWrite(tensor, fingerprint(tensor))
    return HostCopy(tensor)


def is_weight(tensor: Tensor, *, is_buffer: bool) -> bool:
    """Quantized weights are buffers of integers or of 8-bit floats."""
    is_quantized = is_buffer and not (tensor.is_floating_point() and tensor.element_size() > 1)
    return is_quantized or is_parameter(tensor)


def _apart(tensor: Tensor) -> Tensor:
    """A leaf may be given other data, or a history that leads back here."""
    return alias(tensor) if tensor.is_leaf else tensor


def _can_probe(tensor: Tensor) -> bool:
    return is_strided(tensor) and not is_shape_only(tensor) and not was_freed(tensor)
