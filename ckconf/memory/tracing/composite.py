"""Works out an op whose kernel calls other ops, by tracing that kernel on its own."""

from collections.abc import Callable
from typing import Any

import torch

from ckconf.devices.requests import Request
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.kernels import Kernel, describe
from ckconf.memory.tracing.ledger import Allocation
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Tracer


def composite_kernel(outer: Tracer, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Kernel:
    """What `body` allocates and does not return is the op's workspace."""
    inner = Tracer(outer.device, outer.target, outer.handler_for)
    parts: list[Kernel] = []
    inner.observers.append(lambda call: parts.append(call.kernel))
    args, kwargs = mapped((args, kwargs), torch.Tensor, inner.own)
    with inner:
        returned = body(*args, **kwargs)
    ledger = inner.ledger
    results = [info_of(each).allocation for each in leaves(returned, ShapeTensor)]
    levels = ledger.levels(0, ledger.clock + 1).values()
    return Kernel(
        describe(returned, leaves((args, kwargs), torch.Tensor)),
        flops=sum(each.flops for each in parts),
        work=tuple(work for each in parts for work in each.work),
        workspace_bytes=max(int(each.max() - each[-1]) for each in levels),
        requests=_requests(ledger.order, results) if inner.target.kind == "cuda" else (),
    )


def _requests(order: list[Allocation], results: list[Allocation]) -> tuple[Request, ...]:
    requests: list[Request] = []
    taken: dict[Allocation, int] = {}
    for allocation in order:
        if allocation in results:
            requests.append(Request("result", results.index(allocation)))
        elif allocation in taken:
            requests.append(Request("free", taken[allocation]))
        elif allocation.nbytes:
            taken[allocation] = len(requests)
            requests.append(Request("take" if order.count(allocation) > 1 else "library", allocation.nbytes))
    return tuple(requests)
