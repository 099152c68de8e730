"""What an op returns and costs, from the layouts of its arguments. Each distinct call is worked out once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch

from ckconf._torch.estimating import FakeTensor, FakeTensorMode
from ckconf._torch.onednn import onednn_settings
from ckconf._torch.ops import OpOverload
from ckconf.cards import Card
from ckconf.devices.cpu import scratch_bytes
from ckconf.devices.cuda.blas import blas_settings
from ckconf.devices.cuda.scratch import requests_of
from ckconf.devices.cuda.speed import Work
from ckconf.devices.requests import OpCall, Request, excess_bytes
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.corrections import results_of
from ckconf.memory.tracing.flops import count_flops
from ckconf.memory.tracing.work import work_of
from ckconf.runtime.layout import Layout

_SEQUENCES = (list, tuple)
_MOST_REMEMBERED = 50_000


@dataclass(frozen=True, slots=True)
class Result:
    """A tensor that an op returns."""

    layout: Layout
    storage_bytes: int
    base: int | None = None  # the number of the tensor argument whose storage it shares
    is_base: bool = False  # it is that very argument

    def moved_to(self, device: torch.device) -> "Result":
        return replace(self, layout=self.layout._replace(device=device))


@dataclass(frozen=True, slots=True)
class Kernel:
    """One op on arguments of given layouts."""

    results: Any  # as the op returns them, with a `Result` for each tensor
    reshaped: tuple[tuple[int, Layout], ...] = ()  # tensor arguments whose own layout it changes
    flops: int = 0
    workspace_bytes: int = 0  # the most that it holds inside, beyond its arguments and results
    requests: tuple[Request, ...] = ()  # to a caching allocator, if they are not just the results in order
    work: tuple[Work, ...] = ()  # for each kernel that it starts on a GPU


class Kernels:
    """The kernels of a card, or with none of this machine's CPU."""

    def __init__(self, card: Card | None) -> None:
        self._card = card
        self._known: dict[Any, Kernel] = {}

    def find(
        self,
        key: tuple[Any, ...],
        op: OpOverload,
        args: Any,
        kwargs: Any,
        work_out: Callable[..., Kernel] | None,
    ) -> Kernel:
        """Raises one of `NEEDS_VALUES` where layouts don't decide the result.

        `key` is that of the arguments. `work_out` takes the place of the meta kernel and the rules.
        """
        key = op, torch.get_default_dtype(), key
        kernel = self._known.get(key)
        if kernel is None:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            kernel = self._known[key] = (work_out or self._work_out)(op, args, kwargs)
        return kernel

    def _work_out(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Kernel:
        if op.is_view and op.namespace == "aten":
            return _view_kernel(op, args, kwargs)
        args, kwargs = mapped((args, kwargs), torch.Tensor, _fake)
        tensors = leaves((args, kwargs), torch.Tensor)
        before = [Layout.of(tensor) for tensor in tensors]
        with _fake_mode():
            returned = results_of(op, args, kwargs, "cpu" if self._card is None else "cuda")
        after = enumerate(map(Layout.of, tensors))
        kernel = Kernel(
            describe(returned, tensors),
            tuple((index, layout) for index, layout in after if layout != before[index]),
            count_flops(op, args, kwargs, returned),
        )
        if self._card is None:
            return replace(kernel, workspace_bytes=scratch_bytes(op, args, kwargs, returned))
        results = returned if isinstance(returned, _SEQUENCES) else [returned]
        call = OpCall(args, kwargs, [each if isinstance(each, torch.Tensor) else None for each in results])
        with _fake_mode():
            requests = requests_of(op, call, self._card)
        sizes = [result.storage_bytes for result in leaves(kernel.results, Result)]
        work = work_of(op, args, kwargs, returned, kernel.flops)
        return replace(kernel, workspace_bytes=excess_bytes(requests, sizes), requests=requests, work=work)


def _view_kernel(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Kernel:
    """Views are the same on every device, and far quicker on meta tensors than on fake ones."""
    device = args[0].device
    args, kwargs = mapped((args, kwargs), torch.Tensor, _meta)
    results = describe(op(*args, **kwargs), leaves((args, kwargs), torch.Tensor))
    return Kernel(mapped(results, Result, lambda result: result.moved_to(device)))


@lru_cache(maxsize=8)
def _kernels(card: Card | None, *settings: object) -> Kernels:
    return Kernels(card)


def kernels_for(card: Card | None) -> Kernels:
    """Shared by all traces under the same settings, which makes every estimate after the first faster."""
    return _kernels(card, *onednn_settings(), blas_settings())


def describe(returned: Any, arguments: list[torch.Tensor]) -> Any:
    """What an op returned, with a `Result` in place of each tensor."""

    def result(tensor: torch.Tensor) -> Result:
        if tensor.layout != torch.strided:
            raise NotImplementedError(f"{tensor.layout} tensors have a size that depends on their values")
        storage = tensor.untyped_storage()
        for index, argument in enumerate(arguments):
            if argument.untyped_storage() is storage:
                return Result(Layout.of(tensor), 0, index, argument is tensor)
        return Result(Layout.of(tensor), storage.nbytes())

    return mapped(tuple(returned) if isinstance(returned, tuple) else returned, torch.Tensor, result)


@cache
def _fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # ours is in front of it
    return mode


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return Layout.of(tensor).on(torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta"))


def _fake(tensor: torch.Tensor) -> FakeTensor:
    return FakeTensor(_fake_mode(), _meta(tensor), tensor.device)


def key_of(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """All that decides a kernel in these arguments. Their tensors are added to `tensors`, in order."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int:
            key.append(value)
        elif kind in _SEQUENCES:
            key.append(key_of(value, tensors))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
        elif kind is dict:
            key += *value, key_of(value.values(), tensors)
        else:  # 1.0 and True equal 1, but promote differently
            key.append(kind if kind is torch.Generator else (kind, value))
    return tuple(key)
