"""All that a trace changes in torch and in other libraries, for as long as it lasts."""

import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ckconf._torch.compiler import compiled_code_run_eagerly
from ckconf._torch.copying import active_dispatch_modes
from ckconf._torch.estimating import autocast_overloads, temporary_kernels, without_dispatch, without_onednn
from ckconf._torch.ops import OpOverload
from ckconf._torch.sharding import pickling_wrapped
from ckconf._torch.stand_ins import (
    flex_attention_replaced,
    jagged_attention_chosen_by,
    prepare_jagged_tensors,
)
from ckconf.cards import Card
from ckconf.devices.cuda.attention import choose_jagged_attention
from ckconf.devices.triton import launches_offered_to
from ckconf.memory.state import Holdings, dense_parts
from ckconf.memory.tracing import cuda, files, flex, packed, triton
from ckconf.memory.tracing.arguments import mapped
from ckconf.memory.tracing.namespaces import is_users
from ckconf.memory.tracing.shape_tensor import ShapeTensor
from ckconf.memory.tracing.threads import FirstUse
from ckconf.memory.tracing.tracer import Tracer
from ckconf.memory.tracing.values import UnknownValueError
from ckconf.runtime.offload import standing_in_for_cuda
from ckconf.runtime.residency.offloaded import Offloaded

_AS_EAGER = (
    "compiled code runs as in eager mode. `torch.compile` fuses ops and chooses what to save, so the real "
    "peak may be far from this one: check it with ckconf.measure"
)
_NOT_COPIED = "through something that cannot be copied, such as a library's global or a function's cache"
_LONGEST_WAIT = 10  # seconds, for work that a step has left running
_helping = threading.local()


def guard_the_program(
    stack: ExitStack, tracer: Tracer, originals: Collection[nn.Module], copies: Collection[nn.Module]
) -> None:
    """For what a step reaches past the copy. No op writes to a real tensor, and these are the other ways."""
    swap, resize, call = torch.utils.swap_tensors, torch.UntypedStorage.resize_, nn.Module.__call__
    known = set(map(id, copies))
    real = set(map(id, originals)) - known

    def is_traced() -> bool:  # other threads go on with real tensors
        return tracer in active_dispatch_modes()

    def require_no_data(tensor: Tensor, source: Any) -> None:
        if _has_data(tensor) and (isinstance(source, ShapeTensor) or is_traced()):
            raise UnknownValueError(f"it overwrites a real tensor, which it reaches {_NOT_COPIED}")

    def swap_tensors(first: Tensor, second: Tensor) -> None:
        require_no_data(first, second)
        require_no_data(second, first)
        swap(first, second)

    def resize_(storage: Any, nbytes: int) -> Any:
        if hasattr(storage, "info"):
            return _resized(storage, nbytes)
        if storage.nbytes() and is_traced():
            raise UnknownValueError(f"it resizes a real tensor, which it reaches {_NOT_COPIED}")
        return resize(storage, nbytes)

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in known and is_traced():
            if id(module) in real:
                raise UnknownValueError(f"it calls the real model, which it reaches {_NOT_COPIED}")
            if any(map(_has_data, itertools.chain(module.parameters(), module.buffers()))):
                known.update(map(id, module.modules()))
                stack.callback(Holdings(module).put_back)
        return call(module, *args, **kwargs)

    for name in ("data", "grad"):
        stack.enter_context(patch.object(Tensor, name, _Guarded(getattr(Tensor, name), require_no_data)))
    stack.enter_context(patch.object(torch.utils, "swap_tensors", swap_tensors))
    stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resize_))
    stack.enter_context(patch.object(nn.Module, "__call__", call_module))


def acting_thread() -> int:
    """This thread, or the one whose trial step it is working for."""
    return getattr(_helping, "thread", None) or threading.get_ident()


def follow_helpers(stack: ExitStack) -> list[Future[Any]]:
    """What this thread gives to a pool or to a new thread counts as its own, and ends before `stack` does."""
    owner, submit, start = acting_thread(), ThreadPoolExecutor.submit, threading.Thread.start
    futures: list[Future[Any]] = []

    def helping(watch: FirstUse | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _helping.thread, before = owner, sys.gettrace()
        sys.settrace(watch or before)
        try:
            return function(*args, **kwargs)
        finally:
            _helping.thread = None
            sys.settrace(before)

    def submitted(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if acting_thread() != owner:
            return submit(pool, function, *args, **kwargs)
        futures.append(future := submit(pool, helping, FirstUse.running(), function, *args, **kwargs))
        return future

    def started(thread: Any) -> None:
        # A library's thread, such as a pool's own, goes on to work for others.
        is_own = is_users(sys._getframe(1).f_globals.get("__name__")) and acting_thread() == owner
        if is_own:
            thread.run = partial(helping, FirstUse.running(), thread.run)
        start(thread)
        if is_own and not thread.daemon:
            stack.callback(thread.join, _LONGEST_WAIT)

    stack.enter_context(patch.object(ThreadPoolExecutor, "submit", submitted))
    stack.enter_context(patch.object(threading.Thread, "start", started))
    stack.callback(wait, futures, _LONGEST_WAIT)
    return futures


def divert_files(stack: ExitStack, tracer: Tracer) -> dict[int, Any]:
    """Returns the stand-ins by the id of each function, for code that has imported one by name."""
    owner, stand_ins, ended = acting_thread(), {}, threading.Event()

    def is_traced() -> bool:  # a GPU's backward has a thread of its own
        return not ended.is_set() and (acting_thread() == owner or tracer in active_dispatch_modes())

    stack.callback(ended.set)  # a module that is imported meanwhile may keep a stand-in
    for module, name, stand_in in list(files.diversions(stack, is_traced)):
        stand_ins[id(getattr(module, name))] = stand_in
        stack.enter_context(patch.object(module, name, stand_in))
    return stand_ins


def note_callers(stack: ExitStack, module: object, names: Collection[str], threads: set[int]) -> None:
    """Adds to `threads` each that calls one of the module's named functions."""

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            threads.add(acting_thread())
            return function(*args, **kwargs)

        return noted

    for name in names:
        stack.enter_context(patch.object(module, name, noting(getattr(module, name))))


class _Guarded:
    """Checks an attribute's writes. On the class it reads as torch's own, since torch caches that."""

    def __init__(self, attribute: Any, check: Callable[[Tensor, Any], None]) -> None:
        self._attribute, self._check = attribute, check

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self._attribute.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        self._check(tensor, value)
        self._attribute.__set__(tensor, value)

    def __delete__(self, tensor: Tensor) -> None:
        self._check(tensor, None)
        self._attribute.__delete__(tensor)


def _has_data(tensor: Tensor) -> bool:
    parts = dense_parts([tensor])
    return not all(t.part.is_fake if isinstance(t, Offloaded) else isinstance(t, ShapeTensor) for t in parts)


def _resized(storage: Any, nbytes: int) -> Any:
    """FSDP frees a gathered weight by resizing its storage, which no dispatch mode sees."""
    info = storage.info
    old, ledger = info.allocation, info.tracer.ledger
    ledger.release(old)
    info.allocation = ledger.allocate(nbytes, old.kind, old.module, old.device, old.stream)
    info.recipe = None
    storage.size = storage.nbytes = lambda: nbytes
    return storage


def run_without_kernels(stack: ExitStack, tracer: Tracer) -> None:
    """Sends shape tensors down the target's paths, and around the kernels that no dispatch mode sees."""
    card = tracer.target.card
    if card is not None and tracer.stands_in:
        stack.enter_context(_cuda_dispatch(card))
        stack.enter_context(standing_in_for_cuda())
    elif card is not None and card.capability != torch.cuda.get_device_capability(tracer.device):
        stack.enter_context(_attention_of(card))
    stack.enter_context(pickling_wrapped(partial(_on_real_bytes, tracer)))
    stack.enter_context(compiled_code_run_eagerly(partial(tracer.assume, _AS_EAGER)))
    stack.enter_context(flex_attention_replaced(partial(flex.attend, tracer), as_cuda=tracer.stands_in))
    if tracer.stands_in and "transformers.modeling_utils" in sys.modules:
        _flex_taken_for_cuda(stack)
    library = stack.enter_context(temporary_kernels())
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for op, key in itertools.product(packed.READ_BATCH_SIZES, ("AutogradCPU", "AutogradCUDA")):
            if isinstance(op, OpOverload):  # it may have gone from this release
                library.impl(op, partial(packed.with_real_batch_sizes, op), key)
    if find_spec("triton") is not None:
        import_module("triton")  # the step may be the first to
        stack.enter_context(launches_offered_to(triton.skip))
        for owner, name, replacement in triton.as_on(card) if card is not None and tracer.stands_in else ():
            stack.enter_context(patch.object(owner, name, replacement))
    prepare_jagged_tensors()


def _on_real_bytes(tracer: Tracer, convert: Callable[..., Any]) -> Callable[..., Any]:
    """For torch's pickling of the objects that a collective sends, which needs real memory."""

    def pickled(tensor: ShapeTensor, protocol: int) -> Any:
        return tracer.read(tensor).clone().__reduce_ex__(protocol)

    def converted(*args: Any, **kwargs: Any) -> Any:
        if tracer not in active_dispatch_modes():  # another thread's
            return convert(*args, **kwargs)
        real = [tracer.read(each) if isinstance(each, ShapeTensor) else each for each in args]
        with without_dispatch(), patch.object(ShapeTensor, "__reduce_ex__", pickled):
            result = convert(*real, **kwargs)
        return tuple(map(tracer.own, result)) if convert.__name__.endswith("to_tensor") else result

    return converted


@contextmanager
def _cuda_dispatch(card: Card) -> Iterator[None]:
    with (
        temporary_kernels() as library,
        without_onednn(),
        _cuda_taken_for_cpu(),
        jagged_attention_chosen_by(partial(choose_jagged_attention, card)),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for op, kernel in (
                cuda.CHOSEN_BY_DEVICE | {cuda.ATTENTION: partial(cuda.attention, card)}
            ).items():
                library.impl(op, partial(cuda.if_traced, kernel, op.decompose), "AutogradCPU")
            on_cpu, on_cuda = autocast_overloads("CPU"), autocast_overloads("CUDA")
            for op in on_cuda:
                # What reaches the CPU's own half-precision kernels shares their cache of cast weights.
                name = op.overloadpacket.__name__
                if not (name.endswith("_cell") or (name in cuda.IN_HALF and op in on_cpu)):
                    library.impl(op, partial(cuda.autocast, op), "AutocastCPU")
            for op in on_cpu - on_cuda:
                library.impl(op, torch.library.fallthrough_kernel, "AutocastCPU")
        yield


@contextmanager
def _attention_of(card: Card) -> Iterator[None]:
    """For shape tensors on a real GPU that is not the card asked about."""
    with temporary_kernels() as library:
        with warnings.catch_warnings(action="ignore"):
            kernel = partial(cuda.if_traced, partial(cuda.attention, card), cuda.ATTENTION.decompose)
            library.impl(cuda.ATTENTION, kernel, "AutogradCUDA")
        yield


@contextmanager
def _cuda_taken_for_cpu() -> Iterator[None]:
    """Code for a GPU names it: in autocast blocks of its own, and to move a batch there."""
    make_autocast, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    thread = threading.get_ident()  # others go on with real tensors

    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        make_autocast(self, device_type, dtype, *args, **kwargs)

    def is_autocast_enabled(device_type: str | None = None) -> bool:
        """With no argument it asks about CUDA, as peft does before it casts a quantized layer's input."""
        if device_type is None and threading.get_ident() == thread:
            device_type = "cpu"
        return is_enabled(device_type or "cuda")

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = mapped((args, kwargs), (str, torch.device), _cpu_for_cuda)
        return Tensor.to(self, *args, **kwargs)

    with (
        patch.object(torch.autocast, "__init__", autocast),
        patch.object(torch, "is_autocast_enabled", is_autocast_enabled),
        patch.multiple(ShapeTensor, to=to, cuda=lambda self, *args, **kwargs: self),
    ):
        yield


def _cpu_for_cuda(device: str | torch.device) -> str | torch.device:
    return "cpu" if torch.device(device).type == "cuda" else device


class _OnCuda(ShapeTensor):
    device = torch.device("cuda")


def _flex_taken_for_cuda(stack: ExitStack) -> None:
    """transformers asks a query's device before it calls `flex_attention`, and refuses sinks on a CPU."""
    from transformers import AttentionInterface
    from transformers.integrations import flex_attention

    if not hasattr(flex_attention, "compile_friendly_flex_attention"):
        return
    functions, compiled = AttentionInterface._global_mapping, flex_attention.compile_friendly_flex_attention
    usual = functions["flex_attention"]

    def cast(query: Tensor, old: type, new: type) -> Tensor:
        query.__class__ = new if type(query) is old else type(query)
        return query

    def before(module: nn.Module, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        return usual(module, cast(query, ShapeTensor, _OnCuda), *args, **kwargs)

    def after(query: Tensor, *args: Any, **kwargs: Any) -> Any:
        return compiled(cast(query, _OnCuda, ShapeTensor), *args, **kwargs)

    functions["flex_attention"] = before
    stack.callback(functions.update, flex_attention=usual)
    stack.enter_context(patch.object(flex_attention, "compile_friendly_flex_attention", after))


def adapt_bitsandbytes(stack: ExitStack, tracer: Tracer) -> None:
    if (bnb := sys.modules.get("bitsandbytes")) is None:
        return

    def restate(layer: Any) -> None:
        """A weight that FSDP has gathered lacks its scales. The library would give it another class."""
        if getattr(layer.weight, "quant_state", None) is None:
            layer.weight.quant_state = layer.quant_state

    # It caches its tables on the device that first asks, which must not be the meta device.
    stack.enter_context(patch.dict(bnb.functional.name2qmap))
    stack.enter_context(patch.object(bnb.nn.modules, "fix_4bit_weight_quant_state_from_module", restate))
    if tracer.stands_in:
        functions = sys.modules["bitsandbytes.autograd._functions"]
        stack.enter_context(patch.object(functions, "MatMul8bitFp", functions.MatMul8bitLt))


def adapt_fabric(stack: ExitStack) -> None:
    """Under mixed precision, Lightning Fabric's modules refuse any backward but `fabric.backward`."""
    for name in "lightning.fabric.wrappers", "lightning_fabric.wrappers":
        if hasattr(wrappers := sys.modules.get(name), "_in_fabric_backward"):
            stack.enter_context(patch.object(wrappers, "_in_fabric_backward", True))


def moves_ignored() -> Any:
    """For a `parallel` function. The copy is on its device already, which this machine may not have."""
    convert = nn.Module.to

    def to(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        dtypes = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
        return convert(module, dtypes[0]) if dtypes else module

    return patch.multiple(nn.Module, to=to, to_empty=to, cuda=to)
