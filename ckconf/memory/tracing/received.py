"""The values that a collective leaves in a trace, if every rank holds what this one does."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.ops import OpOverload, aten
from ckconf._torch.sharding import Collective
from ckconf.memory.tracing import values
from ckconf.memory.tracing.arguments import leaves
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of, value_of
from ckconf.memory.tracing.values import Formula, KnownValue
from ckconf.runtime.layout import Layout

_REDUCED: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.mul,
    "product": torch.pow,
    "bxor": lambda value, ranks: value * (ranks % 2),
    **dict.fromkeys(("avg", "min", "max", "band", "bor"), lambda value, ranks: value),
}
_WRITE_NOTHING = ("send", "barrier", "check_for_nan")


def receiver(op: OpOverload, args: Any, kwargs: Any) -> Callable[[Any], None]:
    """Notes what is sent, before the op runs. The function takes its result, and fills what it wrote."""
    call = Collective(op, args, kwargs)
    if any(word in call.kind for word in _WRITE_NOTHING):
        return lambda result: None
    sent = [_known(each) for each in leaves(call.sent, Tensor)]

    def receive(result: Any) -> None:
        written = leaves(args[0] if op.namespace == "c10d" else result, ShapeTensor)
        for index, tensor in enumerate(written):
            _write(tensor, _arriving(call, sent, index, Layout.of(tensor)) if any(sent) else None)

    return receive


def _known(tensor: Tensor) -> KnownValue | None:
    if isinstance(tensor, ShapeTensor):
        return value_of(tensor)
    recipe = None if tensor.requires_grad else values.given(tensor)
    return None if recipe is None else KnownValue(recipe, Layout.of(tensor))


def _arriving(call: Collective, sent: list[KnownValue | None], index: int, to: Layout) -> Formula | None:
    """The storage of the written tensor number `index`. None if only another rank can know it."""
    kind, rank, ranks = call.kind, call.group.rank(), call.group.size()
    is_from_root = kind.startswith(("broadcast", "scatter"))
    is_dealt = "scatter" in kind or "alltoall" in kind  # each rank gets its own share of what is sent
    if is_from_root and call.root != rank:
        return None
    if not (is_from_root or is_dealt or "gather" in kind or "reduce" in kind):
        return None
    reduce = _REDUCED.get(call.reduction) if "reduce" in kind else _REDUCED["max"]
    source = sent[rank if is_dealt and call.lists_shares else index % len(sent)]
    if source is None or reduce is None:
        return None
    start, count, wanted = 0, prod(source.layout.shape), prod(to.shape)
    if is_dealt and not call.lists_shares:
        shares = call.shares or [1] * ranks
        unit = count // max(sum(shares), 1)
        start, count = unit * sum(shares[:rank]), unit * shares[rank]
    if not count or wanted % count or source.layout.dtype != to.dtype:
        return None

    def make(value: Tensor) -> torch.UntypedStorage:
        share = reduce(value.flatten()[start : start + count], ranks)
        return values.laid_out(share.repeat(wanted // count).view(to.shape), to)

    return Formula(make, (source,), to.stop, frozenset([] if is_from_root else [values.ALIKE_RANKS]))


def _write(tensor: ShapeTensor, recipe: Formula | None) -> None:
    info, layout, nbytes = info_of(tensor), Layout.of(tensor), tensor.untyped_storage().nbytes()
    if recipe is not None and layout.nbytes < nbytes:  # the rest of the storage stays as it is
        before = value_of(tensor)
        known: Any = (before, KnownValue(recipe, layout)), {}
        recipe = None if before is None else values.overwritten(aten.copy_.default, known, 0, nbytes)
    info.recipe = recipe
