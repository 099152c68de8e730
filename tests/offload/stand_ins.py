"""Streams that run on any machine, and run nothing until an event that is waited for demands it.

A missing wait then shows as wrong bytes, where a GPU would nearly always be quick enough to hide it.
"""

import ctypes
import threading
import weakref

import torch

from ckconf.devices.link import Link

POISON = 0xFF  # NaN, as a float
_lock = threading.RLock()


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, len(stream.work)

    def synchronize(self):
        self._stream.run_to(self._position)


class Stream:
    def __init__(self, eager=False):
        self.work, self.finished, self._eager = [], 0, eager

    def enqueue(self, action):
        with _lock:
            self.work.append(action)
            if self._eager:
                self.synchronize()

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self.run_to(len(self.work))

    def run_to(self, position):
        with _lock:
            while self.finished < position:
                action, self.work[self.finished] = self.work[self.finished], None
                self.finished += 1
                action()


class StandInLink(Link):
    """Takes CPU tensors for a GPU's. One side is as late as it may be: the copies, or else the compute."""

    def __init__(self, late="copies"):
        self.outbound, self.inbound = Stream(eager=late != "copies"), Stream(eager=late != "copies")
        self.compute = Stream(eager=late == "copies")
        self.copies = 0
        self.used_after_free = 0
        self.shared_with = []
        self._host = weakref.WeakSet()

    def compute_stream(self):
        return self.compute

    def pinned(self, nbytes):
        buffer = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self._host.add(buffer.untyped_storage())
        return buffer

    @property
    def pinned_bytes(self):
        return sum(storage.nbytes() for storage in self._host)

    def select_device(self):
        pass

    def copy(self, stream, targets, sources):
        for target, source in zip(targets, sources, strict=True):
            self._copy(stream, target, source)

    def _copy(self, stream, target, source):
        """Like a GPU, it holds the device's memory by address alone, and pinned memory until it is done."""
        pinned, device = (target, source) if stream is self.outbound else (source, target)
        memory = weakref.ref(device.untyped_storage())
        arguments = target.data_ptr(), source.data_ptr(), pinned.numel()
        if stream is self.inbound:
            ctypes.memset(target.data_ptr(), POISON, target.numel())

        def run(pinned=pinned):
            if memory() is None:
                self.used_after_free += 1
            else:
                ctypes.memmove(*arguments)
                self.copies += 1

        stream.enqueue(run)

    def share(self, data, stream):
        self.shared_with.append(stream)

    def drain(self):
        for stream in (self.compute, self.outbound, self.inbound):
            stream.synchronize()
