"""The class of an offloaded tensor, which brings its bytes to the device for each op that reads them."""

import copy
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ckconf._torch.compiler import never_compiled, never_traced
from ckconf._torch.estimating import forbid_data_access, make_wrapper_subclass, no_torch_function
from ckconf._torch.ops import OpOverload, aten
from ckconf._torch.optimizers import has_ranks
from ckconf._torch.swapping import (
    PARAMETER_MARK,
    become,
    decomposed_view,
    make_subclass,
    may_decompose,
    negated_view,
    wait_for_collective,
)
from ckconf._torch.tensors import hidden_from_modes, is_fake
from ckconf._torch.tiling import forbid_reading
from ckconf.devices.address import Address
from ckconf.graph.ops import OpFacts, facts_of, flat_results, written_tensors
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import view
from ckconf.runtime.replay.settings import suspended_autocast, with_autocast
from ckconf.runtime.residency.offloaded.pager import Pager, Part, Weight, is_any_running
from ckconf.runtime.residency.offloaded.pinned import bytes_of
from ckconf.runtime.residency.offloaded.stepping import is_stepping
from ckconf.runtime.tensors import duplicate, storage_of, unseen

_CPU = torch.device("cpu")
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_ON_LISTS = ("aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_ada", "aten::_fused_sgd")
_NO_ADDRESS = (
    "This tensor has the memory of a weight that `offload_weights` keeps off the device, as in an "
    "extension that torch's dispatcher does not call. Use `weight.clone()` there, or leave the weight's "
    "module out of the rule."
)
_ON_HOST = (
    "This tensor has the memory of a gradient or of optimizer state that `offload_optimizer` keeps on the "
    "host, as in an extension that torch's dispatcher does not call. Use `tensor.clone()` there, or an "
    "optimizer of torch ops such as `torch.optim.AdamW`."
)


class Offloaded(Tensor):
    """Its storage leads to its `Part`, so views and `data` share that and `vars` has only the user's own."""

    is_offloaded = True
    kind: ClassVar[type[Tensor] | None] = None  # the class that it had, unless that is Tensor or Parameter
    # assigning.py sets these. The first gives a tensor the memory of a plain one.
    assign: ClassVar[Callable[["Offloaded", Tensor], None]]
    follow_assignments: ClassVar[Callable[[], None]]
    bring_back: ClassVar[Callable[[Iterable[Tensor]], None]]
    __torch_function__ = no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a weight's successor with `type(weight)(data)`."""
        if cls.kind is None:
            return nn.Parameter(*args, **kwargs)
        return cls.kind(*mapped(args, Offloaded.plain_copy), **mapped(kwargs, Offloaded.plain_copy))

    @property
    def part(self) -> Part:
        return part_of(self)

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        facts, kwargs = facts_of(op), kwargs or {}
        if facts.name.startswith(_ON_LISTS) and _list_length(args) > 1:
            return _one_by_one(facts, args, kwargs)
        if facts.name.startswith("aten::set_") and len(args) > 1 and isinstance(args[1], Offloaded):
            return _set(facts, args, kwargs)
        host = _host_for(facts, args, kwargs)
        if host is not None and (result := host.run(facts, args, kwargs)) is not NotImplemented:
            return result
        handler = _handler_for(facts) if args and isinstance(args[0], Offloaded) else None
        result = NotImplemented if handler is None else handler(facts, args, kwargs)
        return _run_on_copies(facts, args, kwargs) if result is NotImplemented else result

    def snapshot(self) -> Tensor:
        """A tensor that keeps these values. It takes no memory until they change, and then a home's."""
        if self.is_conj() or self.is_neg():
            return self.plain_copy()
        with unseen(part_of(self).is_fake):
            return offloaded_tensor(part_of(self), Layout.of(self), is_snapshot=True)

    def plain_copy(self) -> Tensor:
        """A plain tensor on the device with these values and strides. It does not count as a use."""
        part = part_of(self)
        with unseen(part.is_fake):
            return duplicate(host_view(self), part.device)

    # What follows goes round the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _GET_DATA(self)  # type: ignore[no-any-return]

    @data.setter
    @never_compiled
    def data(self, value: Tensor) -> None:
        _SET_DATA(self, self)  # which a function mode may refuse
        part = part_of(self)
        if isinstance(value, Offloaded) and value.part is part and Layout.of(value) == Layout.of(self):
            return
        if not isinstance(value, Offloaded):
            Offloaded.assign(self, value)
        elif value.part.pager.is_host and not part.pager.is_host:
            Offloaded.assign(self, value.plain_copy())
        else:
            set_data(self, value)

    @never_compiled
    def data_ptr(self) -> Any:
        """While the module or its backward runs, the address of the copy on the device, as Triton wants.

        At other times it is the home's, which is stable and the weight's own, as code that looks for tied
        weights wants.
        """
        part = part_of(self)
        with unseen(part.is_fake):
            data = part.pager.lend(part)
            if part.is_fake and data is None:
                return Address.within(part)
            data = part.on_host() if data is None else data
            return data.data_ptr() + int(self.storage_offset()) * self.element_size()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        """The home's bytes, for reading. Sharing them between processes must not move the home itself."""
        own, part = _storage_of(self), part_of(self)
        if part.is_fake:
            return own  # type: ignore[no-any-return]
        with hidden_from_modes():
            storage = part.on_host().untyped_storage()
        if (
            shown := _shown[part]() if part in _shown else None
        ) is None or shown.data_ptr() != storage.data_ptr():
            _shown[part] = weakref.ref(shown := storage[:])
        return shown

    def tolist(self) -> Any:
        return host_view(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_plain().numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_plain().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        """A CPU's tensor comes back for that, and stays while it is shared. A GPU's needs nothing."""
        if self.is_cpu and not part_of(self).is_fake:
            Offloaded.bring_back([plain := self if self.is_leaf else self.detach()])
            plain.share_memory_()
        return self

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.item(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        prefix = "Parameter containing:\n" * isinstance(self, nn.Parameter)
        return f"{prefix}{host_view(self)!r}, offloaded from {self.device}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter) and kind_of(self).__deepcopy__ is nn.Parameter.__deepcopy__:
            part = part_of(self).__deepcopy__(memo)  # which clones, whatever shares the memory
        else:
            part = copy.deepcopy(part_of(self), memo)
        twin = memo[id(self)] = offloaded_tensor(part, Layout.of(self), type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin.requires_grad_(self.requires_grad)
        return twin

    def __copy__(self) -> Tensor:
        twin = offloaded_tensor(part_of(self), Layout.of(self), type(self))
        vars(twin).update(vars(self))
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the plain tensor on a CPU, so that a saved state dict loads without ckconf."""
        return self.for_saving().__reduce_ex__(protocol)

    def for_saving(self) -> Tensor:
        """The tensor that it was, on a CPU and in the home's memory."""
        with hidden_from_modes():
            values = Layout.of(self).on(self.untyped_storage())
        return plain_twin(self, values)

    def _as_plain(self) -> Tensor:
        if (home := part_of(self).home).is_direct:
            with part_of(self).pager.lock:
                home.before_write()  # as the caller may, unseen
        values = host_view(self) if home.is_direct else self.plain_copy()
        return values.requires_grad_(self.requires_grad)


class _OfSubclass(Offloaded):
    """For a subclass of `Parameter` that has methods of its own, as a bitsandbytes weight does."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Their `to` may quantize, and builds its result in a way that only a plain tensor allows."""
        target = torch.empty((0,) * self.ndim, dtype=self.dtype, device=self.device)
        if not self.is_floating_point() and target.to(*args, **kwargs) is target:
            return self
        twin = plain_twin(self, self.plain_copy())
        if (result := twin.to(*args, **kwargs)) is not twin:
            return result
        vars(self).update(vars(twin))
        self.data = twin.data
        return self


_shown: weakref.WeakKeyDictionary[Part, weakref.ref[torch.UntypedStorage]] = weakref.WeakKeyDictionary()


def _storage_of(tensor: Tensor) -> Any:
    with hidden_from_modes():
        return Tensor.untyped_storage(tensor)


def part_of(tensor: Tensor) -> Part:
    return _storage_of(tensor).part  # type: ignore[no-any-return]


def has_no_data(tensor: Tensor) -> bool:
    """As in an estimate."""
    return part_of(tensor).is_fake if isinstance(tensor, Offloaded) else is_fake(tensor)


def kind_of(tensor: Tensor) -> type[Tensor]:
    """The class that a tensor has when it is not offloaded."""
    if not isinstance(tensor, Offloaded):
        return type(tensor)
    return tensor.kind or (nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)


@cache
def class_for(kind: type[Tensor]) -> type[Offloaded]:
    """The offloaded class for tensors of `kind`. It has that name, by which peft knows a quantized weight."""
    kind = next(each for each in kind.__mro__ if not getattr(each, "is_shape_tensor", False))
    if kind in (Tensor, nn.Parameter):
        return Offloaded
    return type(kind.__name__, (_OfSubclass, kind), {"kind": kind})


def offloaded_tensor(
    part: Part, layout: Layout, cls: type[Offloaded] = Offloaded, *, is_snapshot: bool = False
) -> Offloaded:
    """A new tensor in `part`. On a CPU it has the home's memory, so code that takes its address works."""
    shape, strides, offset, dtype, _ = layout
    with hidden_from_modes(), torch.inference_mode(False):
        if part.home.is_direct and not part.is_fake:
            hollow = layout.on(part.home.storage[:])
        else:
            options = {"device": part.device, "storage_size": part.nbytes}
            hollow = make_wrapper_subclass(Offloaded, shape, strides, offset, None, dtype, **options).detach()
            if part.pager.is_host and has_ranks():  # DDP asks whether a gradient's address is its bucket's
                forbid_data_access(hollow)
            else:
                forbid_reading(hollow, _ON_HOST if part.pager.is_host else _NO_ADDRESS)
        (shell := _storage_of(hollow)).part = part
        (part.snapshots if is_snapshot else part.shells).add(shell)
        return make_subclass(cls, hollow)  # type: ignore[no-any-return]


def plain_twin(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` with the class and the attributes that the offloaded tensor had."""
    with hidden_from_modes():
        twin: Tensor = make_subclass(kind_of(tensor), values, tensor.requires_grad)
    vars(twin).update((name, value) for name, value in vars(tensor).items() if name != PARAMETER_MARK)
    return twin


def set_data(tensor: Tensor, value: Tensor) -> None:
    with hidden_from_modes():
        _SET_DATA(tensor, value)


def make_plain(tensor: Tensor, values: Tensor) -> None:
    """The offloaded tensor gets its class back, and the memory of `values`."""
    if getattr(type(values), "is_shape_tensor", False):
        become(tensor, values.detach())
        return
    with hidden_from_modes():
        become(tensor, make_subclass(kind_of(tensor), values))
    vars(tensor).pop(PARAMETER_MARK, None)


def host_view(tensor: Tensor) -> Tensor:
    """An offloaded tensor's values in its home, as a plain CPU tensor. After a write, call `part.release`."""
    part = part_of(tensor)
    with unseen(part.is_fake):
        return _in_bytes(tensor, part.on_host())


def _in_bytes(tensor: Tensor, data: Tensor) -> Tensor:
    values = view(Layout.of(tensor), data, data.untyped_storage(), int(data.storage_offset()))
    values = values.conj() if tensor.is_conj() else values
    return negated_view(values) if tensor.is_neg() else values  # type: ignore[no-any-return]


def mapped(value: Any, function: Callable[[Any], Any], kind: type[Tensor] = Offloaded) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(each, function, kind) for each in value])
    return (
        {key: mapped(each, function, kind) for key, each in value.items()} if type(value) is dict else value
    )


def _offloaded_among(values: Iterable[Any]) -> dict[int, Tensor]:
    return {id(each): each for each in values if isinstance(each, Offloaded)}


def _host_for(facts: OpFacts, args: Any, kwargs: Any) -> Pager | None:
    """Outside forward and backward, who is offered an op that reads its tensors or updates its weights."""
    if facts.ignorable or is_any_running():
        return None
    parts = [part_of(each) for each in _offloaded_among(flat_results([args, list(kwargs.values())])).values()]
    if any(part.home.is_direct for part in parts):
        return None
    written = _offloaded_among(written_tensors(facts, args, kwargs)).values()
    hosts = [part.pager for part in parts if part.pager.is_host] + [part_of(each).host for each in written]
    return next(filter(None, hosts), None)


def _run_on_copies(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    tensors = _offloaded_among(flat_results([args, list(kwargs.values())]))
    parts = {key: part_of(tensor) for key, tensor in tensors.items()}
    written = _offloaded_among(written_tensors(facts, args, kwargs)) if facts.writes else {}
    if facts.is_custom and any(part.pager.is_host for part in parts.values()) and is_stepping():
        written = tensors  # an optimizer's own op may not say what it writes to
    for key in written:
        parts[key].spare_snapshots()
    # In inference mode `einsum`, `type_as` and their like arrive whole, and may return the copy itself.
    is_composite = torch.is_inference_mode_enabled() and not facts.is_custom and may_decompose(facts.op)
    copies: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for pager in dict.fromkeys(part.pager for part in parts.values()):
            if written:  # or another thread could release the copy before the write reaches it
                stack.enter_context(pager.lock)
            own = {key: part for key, part in parts.items() if part.pager is pager}
            with unseen(any(part.is_fake for part in own.values())), torch.inference_mode(False):
                for key, data in zip(own, pager.use(list(own.values())), strict=True):
                    copies[key] = _in_bytes(tensors[key], data)
                    if key in written:
                        own[key].note_write()
            if pager.is_host:
                stack.callback(_after_op, pager, list(own.values()))
        op: Any = facts.op
        run = partial(op, *mapped(args, lambda t: copies[id(t)]), **mapped(kwargs, lambda t: copies[id(t)]))
        name = op.name() if is_composite else facts.autocast_name
        result = with_autocast(suspended_autocast(name), run) if name else run()
        # A CPU's op has the home itself. And gloo hangs if a `send` or a `recv` is waited for twice.
        is_on_copies = facts.family == "collective" and not all(
            each.home.is_direct for each in parts.values()
        )
        if is_on_copies and isinstance(work := flat_results(result)[-1], torch.ScriptObject):
            wait_for_collective(work)  # it runs on another stream or thread, which the pager does not follow
    if not written:
        if is_composite and not _storages(flat_results(result)).isdisjoint(_storages(copies.values())):
            return decomposed_view(facts.op, args, kwargs)
        return result
    for key, tensor in written.items():
        if copies[key].shape != tensor.shape:  # an `out=` of another size
            tensor.data = copies[key].clone()
    return restored(result, {id(copies[key]): tensor for key, tensor in written.items()})


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage | None]:
    return {storage_of(each) for each in values if isinstance(each, Tensor)} - {None}


def _after_op(pager: Pager, parts: list[Part]) -> None:
    with unseen(any(part.is_fake for part in parts)), torch.inference_mode(False):
        pager.after_op(parts)


def _list_length(args: Any) -> int:
    return len(next(each for each in args if isinstance(each, list | tuple)))


def _one_by_one(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """An optimizer or an average hands all the weights to one op, and they would not fit together."""
    has_scalars = "addc" in facts.name  # which may come as a tensor, one for each item

    def item(value: Any, at: int) -> Any:
        is_sequence = isinstance(value, list | tuple) or (has_scalars and isinstance(value, Tensor))
        return value[at : at + 1] if is_sequence else value

    results = [
        facts.run(*(item(each, at) for each in args), **{key: item(each, at) for key, each in kwargs.items()})
        for at in range(_list_length(args))
    ]
    return None if results[0] is None else flat_results(results)


def restored(result: Any, originals: dict[int, Tensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([restored(each, originals) for each in result])
    return originals.get(id(result), result)


# Ops on an offloaded first argument that need no copy of it on the device.

_Handler = Callable[[OpFacts, Any, Any], Any]


@cache
def _handler_for(facts: OpFacts) -> _Handler | None:
    op: Any = facts.op
    if facts.is_custom or not isinstance(op, OpOverload):
        return None
    if facts.name == "aten::_unsafe_view" or op.is_view:
        return _view
    if torch.Tag.inplace_view in op.tags:
        return _reshape
    if facts.is_factory and not (facts.writes or may_decompose(op)):
        return _like
    return {
        aten.embedding.default: _look_up,
        aten.record_stream.default: lambda *_: None,
        aten._to_copy.default: _copy_across,
    }.get(op)


def _view(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    op: Any = facts.op
    if may_decompose(op):
        return decomposed_view(op, args, kwargs)
    with hidden_from_modes():
        result = op(*args, **kwargs)
        if isinstance(result, Tensor):
            return result if result is args[0] else make_subclass(Offloaded, result)
        return [make_subclass(Offloaded, each) for each in result]


def _reshape(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    op: Any = facts.op
    if facts.name.startswith(("aten::set_", "aten::resize")):
        args[0].data = op(args[0].plain_copy(), *mapped(args[1:], Offloaded.plain_copy), **kwargs)
    else:
        with hidden_from_modes():
            op(*args, **kwargs)
    return args[0]


def _set(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """`tensor.set_(offloaded)` shares memory. A plain tensor cannot change its class in its own op."""
    tensor, source, *layout = args
    if isinstance(tensor, Offloaded) and not layout:
        tensor.data = source
        return tensor
    Offloaded.bring_back([source := source.detach()])
    return facts.run(tensor, source, *layout, **kwargs)


def _like(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    tensor = args[0]
    with hidden_from_modes():
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return facts.op(like, *args[1:], **kwargs | {"device": kwargs.get("device") or tensor.device})  # type: ignore[operator]


def _copy_across(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """A copy for the host is read from the home. In `model.to("cuda")` a weight stays offloaded."""
    part, device = part_of(args[0]), kwargs.get("device")
    is_moved = (
        device is not None and (part.device.type, device.type) == ("cpu", "cuda") and not is_any_running()
    )
    if part.is_fake or not (device == _CPU or (is_moved and args[0].numel())):
        return NotImplemented
    result = facts.run(host_view(args[0]), **kwargs | {"device": _CPU})
    part.home.page_out()
    if not is_moved:
        return result
    pager, device = part.pager, torch.empty(0, device=device).device  # with its index
    expected = sum(each.nbytes for each in pager.parts if each.device == _CPU)
    with hidden_from_modes():
        home = pager.store.home_for(bytes_of(result.untyped_storage()), device, expected)
    return offloaded_tensor(Part(home, device, pager, Weight()), Layout.of(result))


def _look_up(facts: OpFacts, args: Any, kwargs: Any) -> Any:
    """A table's rows are gathered on the host, so the link carries a batch and not a vocabulary."""
    table, ids, part = args[0], args[1], part_of(args[0])
    if part.home.is_direct or ids.numel() >= len(table) or ids.is_nested or isinstance(ids, Offloaded):
        return NotImplemented
    if part.is_fake or getattr(type(ids), "is_shape_tensor", False):
        return ids.new_empty((*ids.shape, *table.shape[1:]), dtype=table.dtype)
    with hidden_from_modes():
        rows = facts.run(host_view(table), ids.cpu(), *args[2:], **kwargs)
    part.home.page_out()
    return rows.to(table.device, copy=True)
