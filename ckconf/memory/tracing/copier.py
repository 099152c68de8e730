"""Copies a model and all that its step can reach, with a stand-in for each tensor.

Unlike `copy.deepcopy`, it follows closures, bound methods, weak references and gradient hooks, and never
fails: what cannot be copied, such as a process group, is shared. Only arrays and generators copy themselves.
"""

import array
import copy
import csv
import ctypes
import io
import itertools
import random
import sys
import tarfile
import threading
import weakref
import zipfile
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset

from ckconf._torch.copying import GLOBAL_HOOK_TABLES, gradient_hooks, scripted_copy
from ckconf._torch.estimating import inner_tensors
from ckconf.memory.tracing import namespaces
from ckconf.memory.tracing.arguments import mapped
from ckconf.memory.tracing.cached import with_own_cache
from ckconf.memory.tracing.namespaces import Variable, is_users
from ckconf.memory.tracing.records import Records
from ckconf.memory.tracing.threads import bind_for_step
from ckconf.memory.tracing.values import UnknownValueError
from ckconf.runtime.replay.containers import ATOMS, ATTRIBUTES, CONTAINERS, Part, parts_of
from ckconf.runtime.replay.scope import CACHED_FUNCTION, CONTEXT_VARIABLE, referent_of

# A model may point at its trainer, and that at a data set.
_MOST_RECORDS = 1_000  # in a list. More are copied only as they are read.
_MOST_OBJECTS = 1_000_000  # the rest are shared
_LARGEST_ARRAY_BYTES = 2**24

_HEAP_TYPE = 1 << 9
_PLAIN_BASES = (object, dict, OrderedDict, defaultdict, list, set, deque, SimpleNamespace)
_NATIVE_BASES = (torch.autograd.Function, Tensor, threading.local, type)
_PLAIN_HOMES = {"__main__", "abc", "argparse", "builtins", "collections", "csv", "types", "typing"}
# Of Python's own bases, only these make the user's class machinery: for a thread, a handle or an identity.
_LIVE_HOMES = {
    *(
        "_pyio",
        "asyncio",
        "concurrent",
        "enum",
        "ftplib",
        "http",
        "io",
        "logging",
        "multiprocessing",
        "queue",
    ),
    *("selectors", "shelve", "smtplib", "socket", "socketserver", "subprocess", "tarfile", "tempfile"),
    *("threading", "unittest", "weakref", "_weakrefset", "xmlrpc", "zipfile"),
}
_SHARED_VALUES = "multiprocessing.sharedctypes"
_MACHINERY = (
    "ckconf.supervision.supervisor",
    *("numpy", "torch._", "torch.utils.data", "torch.utils.weak", "triton"),
    *("torch.distributed.device_mesh", "torch.distributed.distributed_c10d", "torch.distributed.tensor"),
)
_SELF_CONTAINED = (
    *(random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator),
    *(np.random.SeedSequence, array.array, bytearray, io.StringIO, io.BytesIO),
)
_C_VALUES: Any = (ctypes.c_int.__base__, ctypes.Array, ctypes.Structure)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_CSV_WRITER = type(csv.writer(io.StringIO()))
_PLAIN_ITERATORS: tuple[type, ...] = (itertools.count, type(iter([])), type(iter(())), type(iter(range(0))))

# An array of objects. NumPy would take a list of lists for more dimensions.
_ELEMENTS = Part(
    lambda array: list(array.flat),
    lambda array, items: np.copyto(array, np.fromiter(items, object).reshape(array.shape)),
)

GLOBAL_HOOKS = object()  # among the values to copy, it stands for the hooks that torch runs for any step

_MODULE_COPIES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def is_copy(module: nn.Module) -> bool:
    """Whether a trace made it. An exception's traceback, for one, keeps such modules alive."""
    return _MODULE_COPIES.get(id(module)) is module


class Copier:
    """Each object is copied once, so the copies refer to each other as the originals do."""

    def __init__(
        self, stand_in: Callable[[Tensor], Tensor], functions: Mapping[int, Any] | None = None
    ) -> None:
        """`stand_in` gives a tensor's replacement. Its attributes and hooks are copied here.

        `functions` are replacements too, each by the id of a function of Python's.
        """
        self.optimizers: list[torch.optim.Optimizer] = []  # the copies
        self._stand_in = stand_in
        self._copies: dict[int, Any] = dict(functions or {})  # by the original's id
        # The originals, held so that their ids stay theirs. A copied handle must reach torch's own table.
        self._met: dict[int, Any] = {id(table): table for table in GLOBAL_HOOK_TABLES}
        self._pending: list[Any] = []
        self._attributes: list[Callable[[], object]] = []  # each fills a copy
        self._items: list[Callable[[], object]] = []  # after those, since a key's hash may need them
        self._states: list[Callable[[], object]] = []  # last, and inner objects first
        self._variables: dict[tuple[int, str], Variable] = {}
        self._modules = namespaces.HeldModules()
        self._kept: list[Any] = []  # copies that only a weak reference may reach
        self._defers_records = True
        self._machinery: tuple[str, ...] = ()  # further packages whose objects are not entered

    def __call__(self, value: Any, *, whole: Any = None) -> Any:
        """The copy of `value`. `whole` is a part of it, such as the batch, of which no data may be shared."""
        for root, self._defers_records in ((whole, False), (value, True)):
            self._walk(root)
        for fill in (*self._attributes, *self._items, *reversed(self._states)):
            fill()
        self._attributes, self._items, self._states = [], [], []
        return self._copy_of(value)

    @classmethod
    def reached_from(cls, value: Any) -> tuple[list[Any], list[Variable]]:
        """The program's objects and variables that a copy of `value` would have its own of."""
        unused = torch.empty(0)
        copier = cls(lambda tensor: unused)
        # FSDP sets itself up in the first step. With only a part of that undone, it stops communicating.
        copier._machinery = ("torch.distributed", "ckconf.runtime")  # and a region keeps what it has learnt
        copier._walk((value, GLOBAL_HOOKS))
        found = [copier._met[key] for key in copier._copies]
        cells = [namespaces.variable_in(each) for each in found if type(each) is CellType]
        objects = [each for each in found if not type(each).__module__.startswith("ckconf.")]
        copier._attributes, copier._items, copier._states = [], [], []  # cycles, which would hold all that
        return objects, [*copier._variables.values(), *cells]

    def hand_over(self, stack: ExitStack) -> None:
        """Binds the program's variables to the copies until `stack` closes, and lets go of the copies."""
        bind_for_step(stack, [(each, self._copy_of(each.value)) for each in self._variables.values()])
        stack.callback(self._kept.clear)
        self._copies, self._met, self._pending = {}, {}, []

    # First each mutable object gets an empty copy, and what it holds is queued.

    def _walk(self, root: Any) -> None:
        self._pending = [root]
        for each in self._pending:  # breadth first, so that the bound cuts off what is farthest
            if id(each) not in self._met and len(self._met) < _MOST_OBJECTS:
                self._met[id(each)] = each
                self._visit(each)

    def _queue(self, values: Iterable[Any]) -> None:
        self._pending += [each for each in values if type(each) not in ATOMS]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in (dict, OrderedDict, set) and not value:  # a module has a dozen
            self._copies[id(value)] = kind()
        elif value is GLOBAL_HOOKS:
            self._note(map(namespaces.hooks_in, GLOBAL_HOOK_TABLES))
        elif kind is Records or (kind is list and self._defers_records and _is_data(value)):
            self._copies[id(value)] = Records(list.copy(value), _with_same_tensors)
        elif issubclass(kind, Tensor):
            self._tensor(value)
        elif kind is FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif kind is ModuleType:
            self._note(self._modules.add(value))
        elif issubclass(kind, tuple):
            self._queue(value)
        elif kind is MethodType:
            self._queue((value.__func__, value.__self__))
        elif kind is CACHED_FUNCTION:
            self._queue([value.__wrapped__] if _is_users_cache(value) else [])
        elif kind is BuiltinMethodType:
            self._queue([value.__self__])
        elif kind is weakref.ref or kind in weakref.ProxyTypes:
            self._queue([referent_of(value)])
        elif kind in _WEAK_CONTAINERS:
            self._weak_container(value)
        elif kind is CellType:
            self._cell(value)
        elif issubclass(kind, threading.local | ContextVar):
            self._note(
                [namespaces.variable_for(value, CONTEXT_VARIABLE if kind is ContextVar else ATTRIBUTES)]
            )
            self._pending.append(kind)
        elif kind is partial:
            self._through_state(
                value, partial(value.func), (value.func, value.args, value.keywords, vars(value))
            )
        elif (simple := _simple_copy(value)) is not None:
            self._copies[id(value)] = simple
            if issubclass(kind, np.ndarray) and simple.dtype == object and simple.flags.writeable:
                self._part(simple, _ELEMENTS, _ELEMENTS.read(value))
        else:
            self._object(value)

    def _tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or (tensor.layout != torch.strided and not inner_tensors(tensor)):
            return
        new = self._copies[id(tensor)] = self._stand_in(tensor)
        if new is tensor:
            return
        if vars(tensor) and not inner_tensors(tensor):  # an 8-bit weight has its scales there
            self._part(new, ATTRIBUTES, dict(vars(tensor)), lambda _, items: vars(new).update(items))
        for register, hook in gradient_hooks(tensor) if tensor.requires_grad else ():
            if type(hook).__module__.startswith("ckconf.runtime"):  # the copy's regions add their own
                continue
            self._queue([hook])
            self._items.append(partial(lambda add, hook: add(new, self._copy_of(hook)), register, hook))

    def _function(self, function: FunctionType) -> None:
        if id(function) in self._copies:  # its replacement was given
            return
        self._note(self._named_by(function))
        module = sys.modules.get(function.__module__)
        if isinstance(module, ModuleType) and vars(module).get(function.__name__) is function:
            # Code may ask whether it is this very function.
            self._note(namespaces.state_of(function) if is_users(function.__module__) else ())
            return
        state = function.__defaults__, function.__kwdefaults__, vars(function)
        if not function.__closure__ and not any(state):
            return
        for cell in function.__closure__ or ():
            if self._met.setdefault(id(cell), cell) is cell and id(cell) not in self._copies:
                self._cell(cell)
        cells = tuple(self._copies[id(cell)] for cell in function.__closure__ or ())
        new = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        new.__qualname__, new.__module__ = function.__qualname__, function.__module__
        self._copies[id(function)] = new
        self._queue(state)

        def fill() -> None:
            new.__defaults__, new.__kwdefaults__, new.__dict__ = map(self._copy_of, state)

        self._attributes.append(fill)

    def _cell(self, cell: CellType) -> None:
        new = self._copies[id(cell)] = CellType()
        self._queue([contents := namespaces.contents_of(cell)])
        self._attributes.append(lambda: namespaces.bind_cell(new, self._copy_of(contents)))

    def _class(self, cls: type) -> None:
        self._queue((*cls.__bases__, type(cls)))
        if is_users(cls.__module__) and (_plain_base(cls) or issubclass(cls, _NATIVE_BASES)):
            self._note(namespaces.attributes_of(cls))
            for method in namespaces.methods_of(cls):
                self._note(namespaces.state_of(method))
                self._note(self._named_by(method))

    def _named_by(self, function: FunctionType) -> Iterator[Variable]:
        return itertools.chain(namespaces.globals_of(function), self._modules.named_by(function))

    def _weak_container(self, container: Any) -> None:
        new = self._copies[id(container)] = type(container)()
        items = list(container if type(container) is weakref.WeakSet else container.items())
        self._queue(items)

        def fill() -> None:
            self._kept.append(copies := [*map(self._copy_of, items)])
            new.update(copies)

        self._items.append(fill)

    def _note(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._variables.setdefault(variable.key, variable)
            self._queue([variable.value])

    def _object(self, value: Any) -> None:
        kind: Any = type(value)
        if kind.__module__.startswith(self._machinery) and not issubclass(kind, nn.Module):
            return
        self._pending.append(kind)
        if issubclass(kind, nn.Module) and (scripted := scripted_copy(value)):
            new, parts, assign = scripted
            self._copies[id(value)] = _MODULE_COPIES[id(new)] = new
            self._part(new, ATTRIBUTES, parts, lambda _, items: [assign(*item) for item in items.items()])
            return
        if (new := _empty_like(value)) is None:
            if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
                self._copies[id(value)] = _Unreadable()
            return
        if kind.__module__.startswith("ckconf.runtime") and hasattr(kind, "__setstate__"):
            self._through_state(value, new, value.__getstate__())  # a region learns afresh, as in any copy
            return
        contents = [(part, part.read(value)) for part in parts_of(kind)]
        is_bare = _plain_base(kind) is object and not any(items for _, items in contents)
        if is_bare and not is_users(kind.__module__):  # a marker, which a library knows by identity
            return
        self._copies[id(value)] = new
        if issubclass(kind, nn.Module):
            _MODULE_COPIES[id(new)] = new
        if issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(new)
        for part, items in contents:
            if part is not ATTRIBUTES:
                self._part(new, part, items)
            elif vars(value) is value:
                object.__setattr__(new, "__dict__", new)
            else:
                self._part(new, part, items, lambda target, items: vars(target).update(items))

    def _part(
        self, new: Any, part: Part, items: Any, write: Callable[[Any, Any], object] | None = None
    ) -> None:
        if not items:
            return
        copy_of, write = self._copy_of, write or part.write
        if isinstance(items, list):
            self._queue(items)
            self._items.append(lambda: write(new, [*map(copy_of, items)]))
            return
        self._queue(itertools.chain(items, items.values()))
        is_named = part is ATTRIBUTES or not isinstance(new, CONTAINERS)
        (self._attributes if is_named else self._items).append(
            lambda: write(new, {copy_of(key): copy_of(value) for key, value in items.items()})
        )

    def _through_state(self, value: Any, new: Any, state: Any) -> None:
        self._copies[id(value)] = new
        self._queue([state])
        self._states.append(lambda: new.__setstate__(self._copy_of(state)))

    # Then the copies are filled, and what is immutable is built around them.

    def _copy_of(self, value: Any) -> Any:
        kind, copies = type(value), self._copies
        if kind in ATOMS:
            return id(copies[value]) if kind is int and value in copies else value  # tables are keyed by id
        if id(value) not in copies and id(value) in self._met:
            copies[id(value)] = self._rebuilt(value)
        return copies.get(id(value), value)

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, tuple):
            items = [*map(self._copy_of, value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return kind(items) if hasattr(kind, "n_sequence_fields") else tuple.__new__(kind, items)
        if kind is MethodType:
            return MethodType(self._copy_of(value.__func__), self._copy_of(value.__self__))
        if kind is CACHED_FUNCTION and _is_users_cache(value):
            return with_own_cache(value, self._copy_of(value.__wrapped__))
        if kind is BuiltinMethodType and (owner := self._copy_of(value.__self__)) is not value.__self__:
            return getattr(owner, value.__name__)
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            old = referent_of(value)
            if (new := self._copy_of(old)) is not old:
                self._kept += [] if isinstance(new, Tensor) else [new]
                return weakref.ref(new) if kind is weakref.ref else weakref.proxy(new)
        return value


class _Unreadable:
    """In place of an iterator that cannot be copied, such as a data loader's."""

    def __iter__(self) -> "_Unreadable":
        return self

    def __next__(self) -> NoReturn:
        raise UnknownValueError("it reads from an iterator, whose items the real steps would then miss")


def _is_data(items: list[Any]) -> bool:
    return len(items) > _MOST_RECORDS and issubclass(type(items[0]), (*CONTAINERS, tuple))


def _with_same_tensors(record: Any) -> Any:
    """The tracer stands in for those itself, as it meets them."""
    return Copier(lambda tensor: tensor)(record)


def _is_users_cache(cached: Any) -> bool:
    return type(cached.__wrapped__) is FunctionType and is_users(cached.__wrapped__.__module__)


def _simple_copy(value: Any) -> Any:
    """Of what holds no other object. The default generators are shared, and the trace rewinds them."""
    kind: Any = type(value)
    if issubclass(kind, np.ndarray):
        if value.nbytes <= _LARGEST_ARRAY_BYTES:
            return value.copy()
        view = value.view(_ReadOnly if kind in (np.ndarray, np.memmap) else kind)
        view.flags.writeable = False
        return view
    if issubclass(kind, torch.Generator):
        return value.clone_state()
    with suppress(TypeError, ValueError, NotImplementedError):  # it has no state, or is closed
        if issubclass(kind, _SELF_CONTAINED):
            return copy.deepcopy(value)
        if kind in _PLAIN_ITERATORS or is_table(kind):
            return copy.copy(value)
        if issubclass(kind, _C_VALUES):
            return kind.from_buffer_copy(value)
        if kind is _CSV_WRITER:
            return csv.writer(io.StringIO(), value.dialect)
        if kind is zipfile.ZipFile and value.mode != "r":
            return zipfile.ZipFile(io.BytesIO(), "w")
        if kind is tarfile.TarFile and value.mode != "r":
            return tarfile.TarFile(None, "w", io.BytesIO())
        if _is_file_for_writing(value):
            return io.StringIO() if issubclass(kind, io.TextIOBase) else io.BytesIO()
    return None


def _is_file_for_writing(value: Any) -> bool:
    """A plain or a compressed one, but no standard stream."""
    is_file = type(value).__module__ in ("_io", "bz2", "gzip", "lzma") and isinstance(value, io.IOBase)
    is_log = is_file and (not value.readable() or str(getattr(value, "mode", "")).startswith(("a", "w")))
    return is_log and value.fileno() > 2


def is_table(cls: type) -> bool:
    """Whether it is a library's mutable array that can copy itself, as pandas' frames and series are."""
    has_protocols = hasattr(cls, "__array__") and hasattr(cls, "__copy__") and hasattr(cls, "__setitem__")
    return has_protocols and not issubclass(cls, np.ndarray | Tensor) and not is_users(cls.__module__)


class _ReadOnly(np.ndarray):
    """A view of an array that is too large to copy. NumPy's `ufunc.at` would write to it all the same."""

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at" and isinstance(args[0], _ReadOnly) and not args[0].flags.writeable:
            raise UnknownValueError("it writes to an array that is too large to copy")
        args, kwargs = mapped((args, kwargs), _ReadOnly, np.asarray)
        return getattr(ufunc, method)(*args, **kwargs)


def _empty_like(value: Any) -> Any:
    """None if the object is machinery, or has state that Python cannot see."""
    kind: Any = type(value)
    if (base := _plain_base(kind)) is None or kind is object:
        return None
    if base is deque:
        deque.__init__(new := deque.__new__(kind), (), value.maxlen)
        return new
    with suppress(TypeError):
        return base.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    return None


@lru_cache(maxsize=4096)
def _plain_base(cls: type) -> Any:
    """The built-in class whose instances this one's are, with attributes added. None for machinery."""
    base = next(each for each in cls.__mro__ if each in _PLAIN_BASES or not each.__flags__ & _HEAP_TYPE)
    homes = [str(each.__module__) for each in cls.__mro__]
    if issubclass(cls, Dataset | Sampler | DataLoader) and cls is not TensorDataset:  # they may draw or count
        homes = [home for home in homes if not home.startswith("torch.utils.data")]
    # A library's finalizer, or an iterator's, is a sign of a thread or a handle that no copy would have.
    finalizer = getattr(cls, "__del__", None)
    has_handle = finalizer and (
        issubclass(cls, Iterator) or not is_users(getattr(finalizer, "__module__", "io"))
    )
    live = _LIVE_HOMES if is_users(cls.__module__) else sys.stdlib_module_names - _PLAIN_HOMES
    is_machinery = has_handle or any(
        home.startswith(_MACHINERY) or home.partition(".")[0] in live
        for home in homes
        if home != _SHARED_VALUES
    )
    return base if base in _PLAIN_BASES and (issubclass(cls, nn.Module) or not is_machinery) else None


@lru_cache(maxsize=64)
def _without_finalizer(cls: type) -> type:
    """A copy's `__del__` would close the original's files."""
    return type(cls.__name__, (cls,), {"__del__": lambda self: None, "__module__": cls.__module__})
