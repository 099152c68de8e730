"""The object that stands as a wrapped module's `forward`.

It is an instance attribute, so the module keeps its class, its parameter names and its state dict.
"""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import in_backward
from ckconf._torch.compiler import (
    compiler_is_on,
    is_allowed_in_graph,
    never_compiled,
    refuse_under_fullgraph,
    runs_while_tracing,
)
from ckconf._torch.exporting import is_exporting, is_recording, is_scripting
from ckconf._torch.modules import REPLICATE_METHOD
from ckconf.runtime.call import Forward
from ckconf.runtime.chain import leads_to
from ckconf.runtime.compiled import compiled_spec, note_uncompiled, trace_region
from ckconf.runtime.eager import call_dropping, call_region, prepare_weights
from ckconf.runtime.modes import MODES
from ckconf.runtime.region import Region
from ckconf.runtime.residency.offloaded import (
    Pager,
    is_running,
    running,
)

REDUCE_METHOD = "__reduce_ex__"


class Wrapper:
    """With a region, runs it. With none, stands on an ancestor of a `drop_output` region."""

    # No __dict__, so that functools.wraps copies nothing out of it.
    __slots__ = (
        "__weakref__",
        "_compiled",
        "_module",
        "_pager",
        "_replacements",
        "active",
        "mode",
        "region",
        "shadowed",
    )

    def __init__(self, module: nn.Module, region: Region | None, shadowed: Forward | None = None) -> None:
        # Weak, so that deleting a model frees its memory at once, not at the next garbage collection.
        self._module = weakref.ref(module)
        self.region = region
        self.mode = None if region is None else MODES[region.spec.mode](region)
        self.shadowed = shadowed  # a `forward` that the instance had of its own
        self.active = True
        self._pager, self._replacements = region and region.pager, -1
        self._compiled = None if region is None else compiled_spec(region.spec)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._pager is not None and self.active and not is_running(self):
            is_compiled = torch.compiler.is_compiling() or compiler_is_on()
            return self._call_paging(self._pager, is_compiled, args, kwargs)
        module = self.module
        forward = self.shadowed if self.shadowed is not None else _bound_forward(module, partial)
        if not (self.active and (torch.is_grad_enabled() or self._acts_without_gradients())):
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            if is_recording():
                return forward(*args, **kwargs)
            if self.mode is None:
                return call_dropping(forward, args, kwargs)
            if compiler_is_on() and not self.mode.region.spec.compile:
                note_uncompiled(self.mode.region)
            return call_region(self.mode, module, forward, args, kwargs)
        if self._compiled is None or is_exporting():
            return forward(*args, **kwargs)
        if self._compiled.leaves_graph:
            refuse_under_fullgraph(self._compiled.leaves_graph)
            return self._call_apart(args, kwargs)
        # After a graph break, torch's checkpoint would run uncompiled, with no replay of state. A break
        # inside a loop makes the compiler give up on this whole method, which then takes the path above.
        for _ in range(1):
            output = trace_region(self._compiled, forward, args, kwargs)
        return output

    @never_compiled
    def _call_apart(self, args: Any, kwargs: Any) -> Any:
        return self(*args, **kwargs)

    @never_compiled
    def _call_paging(self, pager: Pager, is_compiled: bool, args: Any, kwargs: Any) -> Any:
        """A compiled graph would want all of its weights on the device, and hold them for backward."""
        assert self.region is not None
        if is_compiled:
            self.region.notify("runs uncompiled, with its whole rule, since its weights are offloaded")
        if self._replacements != pager.replacements and not in_backward():
            prepare_weights(self.region, self.module, pager)
            self._replacements = pager.replacements
        with running(self, caches_casts=self.region.trained_pager is None):
            return self(*args, **kwargs)

    def _acts_without_gradients(self) -> bool:
        return (
            not torch.compiler.is_compiling() and self.mode is not None and self.mode.acts_without_gradients
        )

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("the module that this forward belongs to has been deleted")
        return module

    @property
    def __wrapped__(self) -> Forward:
        module = self.module
        return self.shadowed if self.shadowed is not None else _bound_forward(module, MethodType)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `torch.jit.script`, which compiles source code, this is the module's own method."""
        return type(self.__wrapped__) if is_scripting() else Wrapper

    def __getattr__(self, name: str) -> Any:
        if is_scripting():
            return getattr(self.__wrapped__, name)
        # Not __func__: whoever finds that takes it for the whole method, and goes round the wrapper.
        if name in ("__name__", "__qualname__", "__annotations__", "__code__", "__defaults__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "region": self.region,
            "shadowed": self.shadowed,
            "active": self.active,
        }

    def load(self, state: dict[str, Any]) -> None:
        Wrapper.__init__(self, state["module"], state["region"], state["shadowed"])
        self.active = state["active"]

    def put_on(self) -> None:
        attributes = vars(self.module)
        if self.active:
            self.shadowed = attributes.get("forward")
            attributes["forward"] = self
        self.active = True  # if it was not, it is still in place under someone else's wrapper
        self.intercept_copies()

    def reinstate(self) -> None:
        """Go back on if `forward` was deleted, replaced, or set back to what it was before this wrapper."""
        module = self.module
        if vars(module).get("forward") is not self and not leads_to(module, self):
            # A new one, since whatever stands there may yet reach this one in a way that cannot be seen.
            successor = Wrapper(module, self.region)
            successor.mode, self.active = self.mode, False
            successor.put_on()

    def intercept_copies(self) -> None:
        """A shallow copy of the module would share this wrapper, and so run the original."""
        vars(self.module).update({REPLICATE_METHOD: _Replicator(self), REDUCE_METHOD: _Reducer(self)})

    def take_off(self) -> None:
        attributes = vars(self.module)
        del attributes[REPLICATE_METHOD], attributes[REDUCE_METHOD]
        if attributes.get("forward") is not self:
            self.active = False  # someone has wrapped it since, and goes on calling it
        elif self.shadowed is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self.shadowed


def _bound_forward(module: nn.Module, bind: Callable[[Any, nn.Module], Forward]) -> Forward:
    """The class's `forward`. The compiler can trace `partial` as `bind`, but not the making of a method."""
    kind = type(module)
    if torch.compiler.is_compiling() and is_allowed_in_graph(kind):  # it cannot read such a class
        member = getattr(_Members, _note_member(kind))
    else:
        member = _member(kind)
    if type(member) is FunctionType:
        return bind(member, module)
    return member.__get__(module, kind) if hasattr(member, "__get__") else member  # type: ignore[no-any-return]


def _member(kind: type) -> Any:
    return next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))


class _Members:
    """Where the compiler can read the `forward` of a class that is allowed in the graph."""


@runs_while_tracing
def _note_member(kind: type) -> str:
    """Returns a name, since the compiler takes no function for a constant."""
    member = _member(kind)
    setattr(_Members, name := f"forward_{id(member)}", staticmethod(member))
    return name


class _Replicator:
    """Gives each of DataParallel's shallow copies a wrapper that calls the copy."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper

    def __call__(self) -> nn.Module:
        module = self.wrapper.module
        replica: nn.Module = getattr(type(module), REPLICATE_METHOD)(module)
        vars(replica)["forward"] = wrapper = Wrapper(replica, self.wrapper.region, self.wrapper.shadowed)
        wrapper.mode = self.wrapper.mode
        wrapper.intercept_copies()
        return replica


class _Reducer:
    """Gives the result of `copy.copy` a wrapper and a region of its own."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper

    def __call__(self, protocol: int) -> Any:
        # `copy` looks for `__copy__` on the class alone, and then asks just what pickle and deepcopy ask.
        if sys._getframe(1).f_code is copy.copy.__code__:
            return self._shallow_copy, ()
        module = self.wrapper.module
        return type(module).__reduce_ex__(module, protocol)

    def _shallow_copy(self) -> nn.Module:
        wrapper, module = self.wrapper, self.wrapper.module
        twin = copy.copy(_Reduced(type(module).__reduce_ex__(module, 4)))
        assert isinstance(twin, nn.Module)
        attributes = vars(twin)
        del attributes[REPLICATE_METHOD], attributes[REDUCE_METHOD]
        if attributes.get("forward") is wrapper:
            region = None if wrapper.region is None else copy.copy(wrapper.region)
            if region is not None:
                region.__setstate__(region.__getstate__() | {"module": twin})
            attributes["forward"] = own = Wrapper(twin, region, wrapper.shadowed)
            own.intercept_copies()
        return twin


class _Reduced:
    """Has `copy` build an object from what its `__reduce_ex__` gave."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._recipe


def wrapper_of(module: nn.Module) -> Wrapper | None:
    """The module's wrapper, even if another library has wrapped `forward` on top of it."""
    replicator = vars(module).get(REPLICATE_METHOD)
    return replicator.wrapper if isinstance(replicator, _Replicator) else None
