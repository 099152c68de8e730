"""The values of shape tensors, worked out only if the model reads one.

Whatever follows from the batch, the buffers and constants is remembered as a recipe, so that a mask or a
length comes out as it really would. What depends on the weights is unknown, except where a decision is drawn
from it (a choice of experts, a threshold), which gets a stated assumption.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ckconf._torch.estimating import taking_a_generator
from ckconf._torch.ops import OpOverload, aten
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.runtime.layout import Layout

LARGEST_VALUE = 256 * 2**20  # bytes; nothing larger is really computed
_LARGEST_REMEMBERED = 2**20

EVEN_ROUTING = "choices that depend on the weights (top-k, argmax) fall evenly, as in balanced routing"
FULL_MASKS = "a threshold on values that depend on the weights selects every element, and none is NaN"
UNIT_SCALARS = "a single number that depends on the weights is 1.0"
ARBITRARY_VALUES = "a tensor that depends on the weights, read as a whole, holds arbitrary numbers near 1"
MEDIAN_DRAWS = "a single random draw, as for skipping a layer, takes its likelier branch"
TYPICAL_DRAWS = "random masks select as many elements as in one sample draw"
ALIKE_RANKS = "in a collective whose result is read, every rank sends what this one does"
META_ONES = "integer and boolean tensors on the meta device hold ones, so a mask hides nothing"


class UnknownValueError(Exception):
    """The model read a value for which no assumption can stand."""


@dataclass(slots=True, eq=False)
class Formula:
    """How to make the contents of one storage at one moment."""

    make: Callable[..., torch.UntypedStorage]  # called with `inputs`, each `KnownValue` in them made real
    inputs: tuple[Any, ...] = ()
    nbytes: int = 0
    assumptions: frozenset[str] = frozenset()
    result: torch.UntypedStorage | None = None
    is_blank: bool = False  # empty or all zeros, as made for a kernel to fill


@dataclass(frozen=True, slots=True)
class KnownValue:
    recipe: Formula
    layout: Layout


def given(tensor: torch.Tensor, holder: list[torch.UntypedStorage] | None = None) -> Formula | None:
    """The contents of a real tensor's storage. With `holder`, only that list keeps the storage alive."""
    storage = tensor.untyped_storage()
    if not tensor.is_meta:
        if holder is not None:
            holder.append(storage)
        read = storage.cpu if holder is None else partial(_read, weakref.ref(storage))
        return Formula(read, nbytes=0 if tensor.is_cpu else storage.nbytes())
    if tensor.is_floating_point() or tensor.is_complex():
        return None
    count, dtype = storage.nbytes() // tensor.element_size(), tensor.dtype
    return _assumed(lambda: torch.ones(count, dtype=dtype).untyped_storage(), storage.nbytes(), META_ONES)


def _read(reference: weakref.ref[torch.UntypedStorage]) -> torch.UntypedStorage:
    if (storage := reference()) is None:
        raise UnknownValueError("it needs the values of an earlier estimate's tensor, which has been freed")
    return storage.cpu()  # type: ignore[no-any-return]


# Ops that take only a shape, a dtype and a device from their tensor.
TAKE_SHAPE_ONLY = {
    *(aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.rand_like, aten.randint_like, aten.randn_like),
    *(aten.new_full, aten.new_ones, aten.new_zeros),
}
_BLANKS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty),
    *(aten.zeros, aten.zeros_like, aten.new_zeros),
}


def blank(tensor: torch.Tensor) -> KnownValue:
    """A value of the tensor's shape and dtype that takes no room."""
    layout = Layout.of(tensor)._replace(strides=(0,) * tensor.dim(), offset=0)
    return KnownValue(Formula(lambda: torch.UntypedStorage(layout.dtype.itemsize)), layout)


def computed(op: OpOverload, arguments: Any, index: int, layout: Layout) -> Formula:
    """The op's result number `index`, given (args, kwargs) in which each tensor is a `KnownValue`."""
    if op.overloadpacket in (aten.rand, aten.rand_like) and layout.nbytes == layout.dtype.itemsize:
        return _filled(layout, 0.5, MEDIAN_DRAWS)

    def make(args: Any, kwargs: Any) -> torch.UntypedStorage:
        return laid_out(leaves(run_for_real(op, args, kwargs), torch.Tensor)[index], layout)

    return Formula(make, arguments, layout.stop, _drawn(op), is_blank=op.overloadpacket in _BLANKS)


def copied(value: KnownValue, layout: Layout) -> Formula:
    return Formula(lambda tensor: laid_out(tensor, layout), (value,), layout.stop)


def overwritten(op: OpOverload, known: Any, index: int, nbytes: int) -> Formula:
    """The storage of the op's tensor argument number `index`, after the op has written to it."""

    def make(*arguments: Any) -> torch.UntypedStorage:
        # Any argument may be written to, and each is another recipe's result or the user's own tensor.
        arguments = mapped(arguments, torch.Tensor, lambda t: Layout.of(t).on(t.untyped_storage().clone()))
        run_for_real(op, *arguments)
        return leaves(arguments, torch.Tensor)[index].untyped_storage()

    return Formula(make, known, nbytes, _drawn(op))


_CHOICES = {aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min, aten.multinomial}
_ORDERINGS = {aten.lt, aten.le, aten.gt, aten.ge}
_DEFAULT_ANSWERS = {aten.eq: False, aten.ne: True, aten.isnan: False, aten.isinf: False, aten._to_copy: True}


def decided(op: OpOverload, args: Any, kwargs: Any, layout: Layout) -> Formula | None:
    """An assumed integer or boolean result of an op whose inputs are unknown, where one is sensible."""
    packet = op.overloadpacket
    if not args or not isinstance(args[0], torch.Tensor) or not args[0].is_floating_point():
        return None
    if packet in _CHOICES:
        return _spread(layout, args[0].shape, _choice_dim(op, args, kwargs))
    if layout.dtype != torch.bool:
        return None
    if packet in _ORDERINGS and layout.nbytes == 1 and not isinstance(args[1], torch.Tensor):
        limit = args[1]
        return _assumed(lambda: laid_out(op(torch.ones(()), limit), layout), 1, UNIT_SCALARS)
    if packet in _ORDERINGS:
        return _filled(layout, True, FULL_MASKS)
    if packet in _DEFAULT_ANSWERS:
        with_itself = len(args) > 1 and args[0] is args[1]  # x != x is the test for NaN
        return _filled(layout, _DEFAULT_ANSWERS[packet] != with_itself, FULL_MASKS)
    return None


def _choice_dim(op: OpOverload, args: Any, kwargs: Any) -> int | None:
    packet = op.overloadpacket
    if packet is aten.multinomial:
        return -1
    position = 2 if packet is aten.topk else 1
    default = -1 if packet in (aten.topk, aten.sort) else None
    return args[position] if len(args) > position else kwargs.get("dim", default)


def _spread(layout: Layout, among: torch.Size, dim: int | None) -> Formula:
    """Indices that take each choice in turn."""
    choices = among.numel() if dim is None or not among else among[dim]

    def make() -> torch.UntypedStorage:
        turns = torch.arange(torch.Size(layout.shape).numel()) % choices
        if dim is None or not among or len(layout.shape) != len(among):
            return laid_out(turns.view(layout.shape), layout)
        dim_last = torch.empty(layout.shape, device="meta").movedim(dim, -1).shape
        return laid_out(turns.view(dim_last).movedim(-1, dim), layout)

    return _assumed(make, layout.stop, EVEN_ROUTING)


def _filled(layout: Layout, value: float, assumption: str) -> Formula:
    return _assumed(lambda: laid_out(torch.tensor(value), layout), layout.stop, assumption)


def _assumed(make: Callable[[], torch.UntypedStorage], nbytes: int, assumption: str) -> Formula:
    return Formula(make, nbytes=nbytes, assumptions=frozenset([assumption]))


def _drawn(op: OpOverload) -> frozenset[str]:
    return frozenset([TYPICAL_DRAWS] if torch.Tag.nondeterministic_seeded in op.tags else [])


def laid_out(tensor: torch.Tensor, layout: Layout) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(layout.stop)
    layout.on(storage).copy_(tensor)
    return storage


def run_for_real(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the op on the CPU. Draws don't depend on the caller's random state, and leave it alone."""
    kwargs = {**kwargs, **{key: new for key, new in _ON_CPU.items() if key in kwargs}}
    if _drawn(op) and (seeded := taking_a_generator(op)):  # another thread may be using the default one
        with torch.no_grad():
            return seeded(*args, **kwargs | {"generator": torch.Generator().manual_seed(0)})
    with torch.no_grad(), torch.random.fork_rng([], enabled=bool(_drawn(op))):
        if _drawn(op):
            torch.default_generator.manual_seed(0)
        return op(*args, **kwargs)


_ON_CPU = {"device": torch.device("cpu"), "pin_memory": False, "generator": None}


def evaluate(value: KnownValue) -> tuple[torch.Tensor, frozenset[str]] | None:
    """The real tensor and the assumptions behind it, or None if it is too large to work out."""
    made: dict[Formula, torch.UntypedStorage] = {}
    pending = [value.recipe]  # a stack of our own, as a chain of recipes can be thousands long
    while pending:
        recipe = pending[-1]
        if recipe.result is not None:
            made[recipe] = recipe.result
        if recipe in made:
            pending.pop()
            continue
        if recipe.nbytes > LARGEST_VALUE:
            return None
        needed = [each.recipe for each in leaves(recipe.inputs, KnownValue)]
        if missing := [each for each in needed if each not in made]:
            pending += missing
            continue
        made[recipe] = recipe.make(*mapped(recipe.inputs, KnownValue, lambda v: v.layout.on(made[v.recipe])))
        recipe.assumptions = recipe.assumptions.union(*(each.assumptions for each in needed))
        if 0 < recipe.nbytes <= _LARGEST_REMEMBERED:  # what took no room to make is the program's own
            recipe.result, recipe.inputs = made[recipe], ()
    return value.layout.on(made[value.recipe]), value.recipe.assumptions


def stand_in(layout: Layout) -> tuple[torch.Tensor, frozenset[str]]:
    """Values for a tensor that is unknown, or too large to work out, but is being read."""
    described = f"a {str(layout.dtype).removeprefix('torch.')} tensor of shape {tuple(layout.shape)}"
    if layout.nbytes > LARGEST_VALUE:
        raise UnknownValueError(f"it needs the values of {described}, which is too large to work out")
    if not layout.dtype.is_floating_point:
        raise UnknownValueError(
            f"it needs the values of {described}, and they depend on the weights or on another rank"
        )
    if layout.nbytes == layout.dtype.itemsize:
        return torch.ones(layout.shape, dtype=layout.dtype), frozenset([UNIT_SCALARS])
    draws = torch.rand(layout.shape, generator=torch.Generator().manual_seed(0))
    return (draws + 0.5).to(layout.dtype), frozenset([ARBITRARY_VALUES])
