"""Shows a timeline what dispatch modes miss: the ops of every thread, and the hand-overs between threads."""

import ctypes
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from numbers import Number
from unittest.mock import patch

import torch

from ckconf._torch.tensors import address_of
from ckconf.runtime.offload import disk
from ckconf.runtime.offload.worker import DiskTask

# Every op passes this key, in any thread, after the dispatch modes and the tensor subclasses have had it.
_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# The other factories, which have a kernel under that key too, call these and then ops that fill the result.
ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)


@cache
def _watched_op(name):
    """The op, unless it touches no memory or only calls other ops."""
    if (
        name == "aten::pow.Tensor_Tensor_out"
    ):  # `2 ** x` gives it a number on the device, which Python cannot take
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if not torch._C._dispatch_has_kernel(name) or has_kernel(_KEY):
        return None
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
        return None
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
    takes_tensors = op is not None and any("Tensor" in str(each.type) for each in op._schema.arguments)
    return op if takes_tensors and not op.is_view and torch.Tag.inplace_view not in op.tags else None


def _with_tensors(op, args):
    """A number that stood for a tensor reaches Python as a number. It gets a tensor that promotes alike."""

    def tensor_for(number):
        other = next(each for each in args if isinstance(each, torch.Tensor))
        is_wide = other.dim() and other.is_floating_point() and not isinstance(number, complex)
        return torch.tensor(
            number, dtype=torch.float64 if is_wide else torch.result_type(other, number), device="cpu"
        )

    pairs = zip(args, op._schema.arguments, strict=False)
    return [tensor_for(v) if isinstance(v, Number) and str(each.type) == "Tensor" else v for v, each in pairs]


@contextmanager
def every_op(callback):
    """`callback(op, run, args, kwargs)` takes each op's place, and `run()` gives the op's result."""

    def watched(op, keys, /, *args, **kwargs):
        args = _with_tensors(op, args)
        return callback(op, partial(op.redispatch, keys & _BELOW, *args, **kwargs), args, kwargs)

    def allocating(op, usual, keys, /, *args, **kwargs):
        return callback(op, partial(usual.call_boxed, keys, *args, **kwargs), args, kwargs)

    kernels = {op: partial(allocating, op, torch.library.get_kernel(op, _KEY)) for op in ALLOCATIONS}
    for op in filter(None, map(_watched_op, torch._C._dispatch_get_all_op_names())):
        kernels[op] = partial(watched, op)
    with ExitStack() as stack:
        libraries = {}
        for op, kernel in kernels.items():
            if op.namespace not in libraries:
                libraries[op.namespace] = stack.enter_context(
                    torch.library._scoped_library(op.namespace, "IMPL")
                )
            libraries[op.namespace].impl(op, kernel, _KEY, with_keyset=True, allow_override=True)
        yield


@contextmanager
def hand_overs(now, follow, touch):
    """Orders the threads where one starts or joins another, and around each of the disk store's tasks.

    `now()` gives the running thread's clock, and `follow(clock)` puts the thread after one.
    `touch(address, nbytes, is_write, name)` is told of the host's memory that files and `memmove` use.
    """
    start, join, bytes_of = threading.Thread.start, threading.Thread.join, disk._bytes_of
    make, wait, cancel = DiskTask.__init__, DiskTask.wait, DiskTask.cancel
    memmove = ctypes.memmove

    def ordered(owner, work):
        begun = now()

        def run():
            follow(begun)
            try:
                work()
            finally:
                owner.ended = now()

        return run

    def starting(thread):
        thread.run = ordered(thread, thread.run)
        start(thread)

    def after(wait):
        def waiting(owner, *args, **kwargs):
            wait(owner, *args, **kwargs)
            if hasattr(owner, "ended"):
                follow(owner.ended)

        return waiting

    def touching(data):
        is_read_into = "read" in sys._getframe(1).f_code.co_name
        touch(
            address_of(data),
            data.nbytes,
            is_read_into,
            "reading a file" if is_read_into else "writing a file",
        )
        return bytes_of(data)

    def moving(target, source, nbytes):
        for address, is_write in ((source, False), (target, True)):
            if isinstance(address, int):
                touch(address, nbytes, is_write, "memmove")
        return memmove(target, source, nbytes)

    with (
        patch.object(ctypes, "memmove", moving),
        patch.multiple(threading.Thread, start=starting, join=after(join)),
        patch.multiple(DiskTask, wait=after(wait), cancel=after(cancel)),
        patch.object(DiskTask, "__init__", lambda task, work: make(task, ordered(task, work))),
        patch.object(disk, "_bytes_of", touching),
    ):
        yield
