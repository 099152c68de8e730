"""Which of a model's blocks are built alike, so that a trace of one may stand for the others."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from ckconf._torch.copying import gradient_hooks
from ckconf.memory.tracing.shape_tensor import ShapeTensor
from ckconf.runtime import RegionSpec
from ckconf.runtime.replay.containers import ATOMS

_DEEPEST = 4  # objects inside a module's attribute
_NUMBER_IN_A_PATH = re.compile(r"(?<=\.)\d+(?=\.)")  # a module may know its own name


class Unlike(BaseException):
    """The blocks have turned out to differ, so each must be traced. No `except` in a model may stop this."""


class _Number:
    """In place of a block's own number. Code may pass it on, but if it looks, the blocks may differ."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unlike

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __str__ = __format__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = _refuse


def like_blocks(
    blocks: Iterable[nn.Module], specs: Mapping[nn.Module, RegionSpec]
) -> Iterator[list[nn.Module]]:
    """Groups of blocks with the same modules, tensors, attributes and regions, but for their numbers.

    In each group's first block, those numbers are replaced by something that raises `Unlike` when it is read.
    """
    known: dict[int, Any] = {}
    groups = defaultdict(list)
    for block in blocks:
        numbers, rest = {}, list[Any]()
        for path, module in block.named_modules():
            spec = specs.get(module)
            rest.append((path, type(module), spec and tuple((vars(spec) | {"path": "", "rule": ""}).items())))
            for name, value in vars(module).items():
                if type(value) is int:
                    numbers[path, name] = value
                elif name != "_modules":
                    rest.append((name, _shape_of(value, _DEEPEST, known)))
        groups[tuple(rest), tuple(numbers)].append((block, numbers))
    for members in groups.values():
        own = [key for key in members[0][1] if len({each[key] for _, each in members}) == len(members)]
        alike = defaultdict(list)
        for block, numbers in members:
            alike[tuple(value for key, value in numbers.items() if key not in own)].append(block)
        for group in (each for each in alike.values() if len(each) > 2):
            for path, name in own:
                vars(group[0].get_submodule(path))[name] = _Number()
            yield group


class Changes:
    """What is done to a block between its calls, as when a loss hooks a layer or switches one off."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self.forget()

    def forget(self) -> None:
        self._before = self._read()

    def take(self) -> dict[Hashable, Hashable]:
        """Those since this or `forget` was last called. They are equal for blocks that are still alike."""
        before, now = self._before, self._read()
        self._before = now
        changed = (key for key in before.keys() | now.keys() if not _are_same(before.get(key), now.get(key)))
        return {key: _shape_of(now.get(key), _DEEPEST, {}) for key in changed}

    def _read(self) -> dict[Hashable, list[Any]]:
        found: dict[Hashable, list[Any]] = {}
        for path, module in self._block.named_modules():
            for name, value in vars(module).items():
                if name == "_parameters":
                    weights = [each for each in value.values() if each is not None]
                    hooks = (hook for each in weights for _, hook in gradient_hooks(each))
                    found[path, name] = [*(each.requires_grad for each in weights), *hooks]
                elif not isinstance(value, dict) or value:
                    found[path, name] = list(value.values()) if isinstance(value, dict) else [value]
        return found


def _are_same(old: list[Any] | None, new: list[Any] | None) -> bool:
    return old is not None and new is not None and list(map(id, old)) == list(map(id, new))


def _shape_of(value: Any, depth: int, known: dict[int, Any]) -> Hashable:
    """Equal for values that a forward would treat alike. What is not understood equals only itself."""
    kind: Any = type(value)
    if kind in ATOMS:
        return _NUMBER_IN_A_PATH.sub("", value) if kind is str else value
    if issubclass(kind, nn.Module) or kind.__module__.startswith("ckconf.runtime"):
        return kind
    if kind is partial or kind is MethodType:  # a hook, or a `forward` of the module's own
        function = value.func if kind is partial else value.__func__
        is_ours = str(getattr(function, "__module__", "")).startswith("ckconf.")
        given = (value.args, *value.keywords.items()) if kind is partial else (value.__self__,)
        return is_ours or (
            _shape_of(function, depth, known),
            *(_shape_of(each, depth, known) for each in given),
        )
    if issubclass(kind, dict | list | tuple | set) and not value:
        return ()
    if id(value) not in known:
        known[id(value)], known[-id(value)] = id(value), value  # held, so that the id stays its own
        if issubclass(kind, Tensor):
            if isinstance(value, ShapeTensor) and not any(gradient_hooks(value)):
                layout = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
                known[id(value)] = kind, layout, _shape_of(vars(value), depth, known)
        elif kind is FunctionType and not value.__closure__:
            known[id(value)] = value.__code__
        elif depth and issubclass(kind, list | tuple | set):
            known[id(value)] = tuple(_shape_of(each, depth - 1, known) for each in value)
        elif depth and issubclass(kind, dict):  # hooks have a number for their key
            items = ((key, _shape_of(each, depth - 1, known)) for key, each in value.items())
            known[id(value)] = tuple((None if type(key) is int else key, each) for key, each in items)
        elif (
            depth
            and not issubclass(kind, FunctionType | type | ModuleType)
            and (attributes := getattr(value, "__dict__", None))
        ):
            known[id(value)] = kind, _shape_of(attributes, depth, known)
    return known[id(value)]
