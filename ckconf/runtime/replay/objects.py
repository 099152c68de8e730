"""The Python objects that a call found, and torch's settings: all of a snapshot but tensors and draws."""

import ast
import copy
import itertools
import operator
import weakref
from typing import Any, NamedTuple, NoReturn

from ckconf._torch.settings import parametrization_cache, set_parametrization_cache
from ckconf.runtime.call import Call
from ckconf.runtime.region import Region
from ckconf.runtime.replay.containers import BASES, Contents
from ckconf.runtime.replay.guard import Guard
from ckconf.runtime.replay.logs import protect_logs
from ckconf.runtime.replay.randomness import rewind
from ckconf.runtime.replay.scope import is_own_callable
from ckconf.runtime.replay.settings import OpSettings
from ckconf.runtime.replay.walk import CallWalk
from ckconf.runtime.undo import Undo

_COPIED_ITERATORS = {type(iter(each)) for each in ([0], (0,), range(0))}


class Entered(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    contents: Contents  # as they were put


class _Argument:
    """Stands for a mutable argument. That may come to hold the call's graph, so a reference would leak."""

    __slots__ = ("_cls", "_original")

    def __init__(self, target: object) -> None:
        self._cls = type(target)
        self._original = weakref.ref(target) if self._cls.__weakrefoffset__ else None

    def restore(self) -> Any:
        """The argument if it is still alive, and else an empty instance to fill."""
        original = self._original and self._original()
        if original is not None:
            return original
        base: Any = next(base for base in self._cls.__mro__ if base in BASES)
        return base.__new__(self._cls)


class _Iterator:
    """Stands for an iterator, which cannot be wound back. A replay gets a copy, or else this."""

    def __init__(self, region: Region, iterator: Any) -> None:
        self._region, self._start = region, _copy_of(iterator)

    def restore(self) -> Any:
        return self if self._start is None else _copy_of(self._start)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> NoReturn:
        raise self._region.refusal(
            "its forward takes from an iterator that cannot be copied, such as a generator",
            "Use `mode: selective`, which does not call forward again",
        )


def _copy_of(iterator: Any) -> Any:
    if type(iterator) is itertools.count:  # Python 3.14 cannot copy one
        return itertools.count(*ast.literal_eval(f"{repr(iterator)[5:-1]},)"))
    if type(iterator) is itertools.repeat and operator.length_hint(iterator, -1) < 0:
        return iterator  # it has no end, and so no state
    return copy.copy(iterator) if type(iterator) in _COPIED_ITERATORS else None


class Objects:
    """What a walk found, with guards for its tensors and other stand-ins for what must not be held."""

    def __init__(self, region: Region, call: Call, walk: CallWalk, guards: dict[int, Guard]) -> None:
        self._region, self._count, self._names = region, len(call.args), list(call.kwargs)
        self._parametrizations = walk.parametrizations
        self._arguments = {id(each): _Argument(each) for each in walk.arguments}
        self._iterators = {id(each): _Iterator(region, each) for each in walk.iterators}
        self._records, self._logs = list(walk.records.values()), walk.logs
        self._logs_values = walk.logs_values
        self.hooks, self._caches, self.has_iterators = walk.hooks, walk.caches, bool(walk.iterators)
        self.minds_gradients = walk.minds_gradients
        stand_ins = guards | self._arguments | self._iterators | walk.records
        # Whether a module holds any stand-in.
        in_modules = (
            any(guard.is_state for guard in guards.values())
            or self.has_iterators
            or not walk.seen_twice.isdisjoint([*stand_ins, *map(id, walk.contents.tuples)])
        )
        self._contents = walk.contents.substituted(stand_ins, in_dicts=in_modules)
        self.generators = [(stream, stream.get()) for stream in walk.generators]
        self.settings = OpSettings()

    def enter(self, restored: dict[int, Any], undo: Undo, *, is_probe: bool) -> Entered:
        """`restored` has a tensor by each guard's id. A probe adds to no log, and iterates nothing."""
        for argument in self._arguments.values():
            restored[id(argument)] = argument.restore()
        for iterator in () if is_probe else self._iterators.values():
            restored[id(iterator)] = iterator.restore()
        for records in self._records:
            restored[id(records)] = records.restore(self._region, undo)
        contents = self._contents.substituted(restored, in_dicts=False)
        contents.put_in_place(undo.callback)
        if self._logs:
            contents.cells += protect_logs(self._logs, undo, wholly=is_probe or self._logs_values)
        for stream, state in self.generators:
            rewind(stream, state, undo)
        values = contents.roots[1:]  # after the module
        depth, keys = self._parametrizations
        undo.callback(set_parametrization_cache, parametrization_cache())
        set_parametrization_cache((depth, dict(zip(reversed(keys), reversed(values), strict=False))))
        self.settings.restore(undo)
        kwargs = dict(zip(self._names, values[self._count :], strict=False))
        return Entered(values[: self._count], kwargs, contents)

    @property
    def has_own_cache(self) -> bool:
        """Whether a function of the program's own is under `lru_cache`."""
        return any(map(is_own_callable, self._caches))

    def cache_misses(self) -> list[int]:
        return [function.cache_info().misses for function in self._caches]

    def clear_caches_filled_since(self, misses: list[int]) -> None:
        for function, before in zip(self._caches, misses, strict=True):
            if function.cache_info().misses != before:
                function.cache_clear()
