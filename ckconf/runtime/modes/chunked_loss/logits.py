"""The tensor that stands for a head's whole output, or for something made from it row by row.

Each is a node of the autograd graph like any other, but as a rule no gradient flows through it: reductions
hand theirs straight to the head, whose node runs after them all.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ckconf._torch.autograd import (
    graph_is_retained,
    hooks_of_node,
    in_torchs_checkpoint,
    outside_innermost_hooks,
)
from ckconf._torch.compiler import never_compiled
from ckconf._torch.estimating import make_wrapper_subclass
from ckconf._torch.tensors import version_of
from ckconf._torch.tiling import DDP_OUTPUT_NODE, forbid_reading, without_subclass_functions
from ckconf.runtime.modes.chunked_loss import history
from ckconf.runtime.modes.chunked_loss.expression import OUTPUT, Apply, RowIds, Term
from ckconf.runtime.modes.chunked_loss.head import Head
from ckconf.runtime.modes.chunked_loss.history import Invocation, Origin, Provenance
from ckconf.runtime.modes.tiling.gradients import Fill, placeholder
from ckconf.runtime.modes.tiling.row_tracker import names
from ckconf.runtime.region import Region
from ckconf.runtime.replay.code import home_of
from ckconf.runtime.tensors import tensors_in

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
)

_FACTS = names("""
    shape size ndim dim ndimension numel nelement __len__ dtype device get_device layout stride storage_offset
    is_contiguous element_size itemsize nbytes is_floating_point is_complex is_signed is_conj is_neg is_cuda
    is_cpu is_xpu is_mps is_xla is_meta is_mkldnn is_sparse is_sparse_csr is_nested is_quantized is_inference
    names has_names requires_grad retains_grad grad grad_fn is_leaf output_nr _version _base _is_view
    _backward_hooks __hash__ __dir__
""")
_WATCHING = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)
# Their hooks only want to know that backward has come this far.
_SIGNALS = ("torch.distributed.fsdp.", "ckconf.")
_LIBRARIES = ("torch.", "deepspeed.", "ckconf.")  # whose hooks on a node are such signals too
# The hook that DeepSpeed's engine puts on every output. It also scales a gradient that the engine has not.
_ENGINE_HOOK = "deepspeed.runtime.utils"
# `register_multi_grad_hook` has taken the stand-in's node, and fires only if backward comes to that.
_GRAPH_HOOKS = "torch.autograd.graph"
# Functions that return their argument, and pass its gradient on as it is: DDP's and ZeRO-3's.
_PASSING_NODES = (DDP_OUTPUT_NODE, "PreBackwardFunctionForModuleBackward")

_stand_ins: "weakref.WeakValueDictionary[int, Logits]" = weakref.WeakValueDictionary()  # all that are alive


class NotByRows(Exception):
    """A use of the output needs all of it at once."""


@dataclass(frozen=True)
class Meaning:
    """What a `Logits` stands for."""

    head: Head
    node: Term | None  # None once something other than an op has given it a gradient function
    rows: RowIds
    axis: int  # of the columns
    history: Provenance
    anchor: Tensor  # the head's place in the graph
    heads: frozenset[Head]  # all that it is made from
    needs_loss_scale: bool  # float16 has had a part in it
    aliases: "weakref.WeakValueDictionary[int, Logits]" = field(default_factory=weakref.WeakValueDictionary)


class Logits(Tensor):
    """Has the shape, dtype and values of the real tensor, and no memory until a use needs it whole."""

    # Set by the package, whose ops import this module. It raises `NotByRows` for what it cannot do.
    by_rows: ClassVar[Callable[[str, Any, Any, Any], Any]]
    values_of: ClassVar[Callable[["Logits"], Tensor]]

    meaning: Meaning
    link: Any  # the gradient function that ckconf gave it
    whole: Tensor | None
    whole_version: int

    def may_be_settled(self) -> bool:
        return not self.requires_grad and self.meaning.node is not None and len(self.meaning.heads) == 1

    def settle(self) -> None:
        """Compute the values, and let go of the head."""
        with torch.inference_mode(False):
            self.whole, self.whole_version = Logits.values_of(self), -1
        del vars(self).pop("meaning").head.stand_ins[id(self)]

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__ + " =" * (name == "__set__")
        operands: list[Logits] = list(history.find((args, kwargs), Logits))
        # Autograd sets a tensor's hooks itself, once a Function has changed it in place.
        if (name in _FACTS and func not in _WATCHING) or name == "_backward_hooks =":
            with without_subclass_functions():
                if name == "grad" and operands[0].retains_grad and _is_split(operands[0]):
                    return _sum_of(operands[0].grad, operands[0].whole.grad)  # type: ignore[union-attr]
                if operands[0].whole is not None and name != "__hash__" and _is_linked(operands[0]):
                    args = (operands[0].whole, *args[1:])
                return func(*args, **kwargs)
        for each in operands:
            _relink(each)
        if func in _WATCHING and (
            split := [each for each in _watched(func, args, kwargs) if _is_split(each)]
        ):
            return _watch_both(split, func, args, kwargs)
        if all(each.whole is None for each in operands):
            if func is Tensor.register_hook and (signal := _as_signal(args[1], args[0].meaning.head.region)):
                anchor = args[0].meaning.anchor
                return (anchor if anchor.requires_grad else _Relay.apply(args[0])).register_hook(signal)
            heads = frozenset().union(*(each.meaning.heads for each in operands))
            if func in _WATCHING and any(head.reductions for head in heads):
                if func is Tensor.register_hook and any(head.has_second_order for head in heads):
                    cause = "a hook is put on its output after a backward with `create_graph=True`"
                    raise args[0].meaning.head.region.refusal(cause, "Register the hook before that")
                for head in heads:  # too late to put the whole tensor in the graph, but not its gradient
                    head.is_watched = True
                with without_subclass_functions():
                    return func(*args, **kwargs)
            try:
                if all(each.meaning.node is not None for each in operands) and not _is_repeated(heads):
                    return cls.by_rows(name, func, args, kwargs)
            except NotByRows:
                pass
        if func is Tensor.register_hook and getattr(args[1], "__module__", "") == _GRAPH_HOOKS:
            whole = _whole(args[0], name)
            with without_subclass_functions():
                args[0].whole = Fill.apply(whole, whole.detach, _Relay.apply(args[0]))
        args, kwargs = history.replace((args, kwargs), Logits, lambda each: _whole(each, name))
        result = func(*args, **kwargs)
        # `nn.Parameter` and `ctx.mark_dirty` want an in-place op to return the same object.
        is_in_place = name.endswith("_") and not name.endswith("__") and result is operands[0].whole
        return operands[0] if is_in_place else result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, below autograd, which has already seen to this op's gradient."""

        def values(logits: Logits) -> Tensor:
            with torch.overrides.enable_reentrant_dispatch():
                return _whole(logits, str(func)).detach()

        args, kwargs = history.replace((args, kwargs or {}), Logits, values)
        return func(*args, **kwargs)


def make_logits(
    meaning: Meaning,
    like: Tensor,
    device: torch.device,
    operands: Sequence[Tensor],
    into: Logits | None = None,
) -> Logits:
    """A stand-in with the shape, strides and dtype of `like`. With `into`, that one is changed in place."""

    def blank() -> Logits:
        logits = make_wrapper_subclass(Logits, like.shape, like.stride(), dtype=like.dtype, device=device)
        with without_subclass_functions():
            forbid_reading(
                logits,
                f"{meaning.head.region.label}: its output has no memory for `data` to share. Use `copy_`.",
            )
        logits.whole = None
        return logits

    logits = _Link.apply(meaning.history, blank if into is None else None, *operands)
    logits.meaning, logits.link = meaning, logits.grad_fn
    meaning.aliases[id(logits)] = _stand_ins[id(logits)] = logits
    for head in meaning.heads:
        head.stand_ins[id(logits)] = logits
    return logits


def note_whole(head: Head, cause: str) -> None:
    head.region.notify(
        f"{cause} cannot go by rows, so the whole output is computed, and nothing is saved there"
    )


def whole_arguments(args: Any, kwargs: Any, rule: str) -> Any:
    """For a region that will run again, which must find its arguments as it did the first time."""
    for each in tensors_in((args, kwargs)) if _stand_ins else ():
        if type(each) is Logits:  # one in a container stays there, and stands for the whole
            _whole(each, f"rule {rule}")
    if Logits not in map(type, (*args, *kwargs.values())):
        return args, kwargs
    return history.replace((args, kwargs), Logits, lambda each: _whole(each, f"rule {rule}"))


def _is_repeated(heads: Collection[Head]) -> bool:
    """Whether torch's checkpoint will run this use again without the heads, which may be whole by then."""
    return in_torchs_checkpoint() and not all(head.is_checkpointed for head in heads)


def _whole(logits: Logits, user: str) -> Tensor:
    """The real tensor. All that are made from the same head follow, before any of them can be written to."""
    if logits.whole is None:
        note_whole(logits.meaning.head, f"`{user}`")
        family: dict[int, Any] = {id(logits): logits}
        heads: set[Head] = set()
        while fresh := {head for each in family.values() for head in each.meaning.heads} - heads:
            heads |= fresh
            family.update(item for head in fresh for item in head.stand_ins.items())
        known: dict[Provenance, Any] = {}
        hooks = outside_innermost_hooks() if _is_repeated(heads) else nullcontext()
        with hooks, torch.inference_mode(False), torch.enable_grad():
            for each in family.values():
                _relink(each)
            values = [each.meaning.history.replay(known) for each in family.values()]
        for each, value in zip(family.values(), values, strict=True):
            each.whole, each.whole_version = value, version_of(value)
        for head in heads:
            head.stand_ins.clear()
    assert logits.whole is not None
    return logits.whole


def _watched(func: Any, args: Any, kwargs: Any) -> Iterator[Logits]:
    """The stand-ins whose gradient one of `_WATCHING` asks for."""
    wanted = {torch.autograd.grad: args[1:2], torch.autograd.backward: kwargs.get("inputs")}.get(
        func, args[0]
    )
    return history.find(wanted, Logits)


def _is_split(logits: Logits) -> bool:
    """Whether a reduction took the stand-in before it was made whole, so each gets part of the gradient."""
    is_as_made = logits.whole is not None and version_of(logits.whole) == logits.whole_version
    with without_subclass_functions():
        return is_as_made and logits.requires_grad and any(head.reductions for head in logits.meaning.heads)


def _watch_both(split: list[Logits], func: Any, args: Any, kwargs: Any) -> Any:
    for head in frozenset().union(*(each.meaning.heads for each in split)):
        head.is_watched = True
    first = split[0]
    if func is Tensor.register_hook:
        if first.meaning.node is OUTPUT and isinstance(first.meaning.history, Origin):
            return first.meaning.anchor.register_hook(args[1])  # where the two parts meet
        cause = "a hook is put on its output after both a loss and a use that needed it whole"
        raise first.meaning.head.region.refusal(cause, "Register the hook before the loss")
    args, kwargs = history.replace((args, kwargs), Logits, lambda each: _whole(each, func.__name__))
    with without_subclass_functions():
        if func is not torch.autograd.grad:
            for each in split:
                each.retain_grad()
            inputs = {"inputs": (*kwargs["inputs"], *split)} if func is torch.autograd.backward else {}
            return func(*args, **kwargs | inputs)
        found = func(args[0], (*args[1], *split), **kwargs | {"allow_unused": True})
    parts = {id(each.whole): part for each, part in zip(split, found[len(args[1]) :], strict=True)}
    return tuple(_sum_of(each, parts.get(id(tensor))) for tensor, each in zip(args[1], found, strict=False))


def _sum_of(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other


def _is_linked(logits: Logits) -> bool:
    with without_subclass_functions():
        return logits.grad_fn is logits.link


def _has_users_hook(logits: Logits) -> bool:
    """Whether its `grad_fn` has a hook that wants the gradient, and would not yet be given it."""
    if logits.link is None or logits.whole is not None or logits.meaning.node is None:
        return False
    return not all(home_of(hook).startswith(_LIBRARIES) for hook in hooks_of_node(logits.link))


def _relink(logits: Logits) -> None:
    """Gradients must go through a custom Function that has returned the stand-in, or a hooked node."""
    if _is_linked(logits) and not _has_users_hook(logits):
        return
    with without_subclass_functions(), torch.enable_grad():
        logits.link, place = logits.grad_fn, _Relay.apply(logits)
        if (whole := logits.whole) is not None:
            logits.whole = Fill.apply(place, whole.detach)
            return
    node, earlier = logits.meaning.node, logits.meaning.history
    is_transparent = (
        isinstance(node, Apply) and logits.link is not None and logits.link.name() in _PASSING_NODES
    )
    if is_transparent:  # or the absence of a gradient would become zeros, as many as the whole output has
        logits.link.set_materialize_grads(False)
    logits.meaning = replace(
        logits.meaning,
        node=node.operands[0] if node is not None and is_transparent else None,
        history=Origin(place, lambda: earlier.replay({}).detach()),
    )


def _as_signal(hook: Any, region: Region) -> Any:
    """What to call in its place as backward reaches the head. None if the hook wants the gradient."""
    if (module := home_of(hook)) == _ENGINE_HOOK:
        return partial(_signal_engine, hook, region)
    return hook if module.startswith(_SIGNALS) else None


def _signal_engine(hook: Callable[[Tensor], Tensor], region: Region, gradient: Tensor | None) -> None:
    if hook(torch.ones((), device="cpu")) != 1:
        raise region.refusal(
            "DeepSpeed would scale its output's gradient, as `loss.backward()` has it do under accumulation",
            "Call `engine.backward(loss)`",
        )


class _Relay(torch.autograd.Function):
    """A placeholder whose gradient goes to a stand-in, without keeping that alive."""

    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        ctx.set_materialize_grads(False)
        with without_subclass_functions():
            return placeholder(logits.shape, logits.dtype, logits.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Link(torch.autograd.Function):
    """The node of one op on a stand-in. It computes only if a whole gradient arrives."""

    @staticmethod
    def forward(
        ctx: Any, made_by: Provenance, blank: Callable[[], Logits] | None, *operands: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.made_by = made_by
        if blank is not None:
            return blank()
        ctx.mark_dirty(operands[0])
        return operands[0]

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        made_by = ctx.made_by
        if not graph_is_retained():
            ctx.made_by = None
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if made_by is None:
            raise RuntimeError(SECOND_BACKWARD)
        if isinstance(made_by, Invocation):
            return None, None, *made_by.gradients(gradient, ctx.needs_input_grad[2:])
        return None, None, gradient
