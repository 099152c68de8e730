"""What a function's code names, read from its bytecode."""

import dis
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_INSTALLED = (
    sysconfig.get_path("stdlib") + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    str(Path(sys.modules["torch"].__file__ or "").parent) + os.sep,
    "<frozen ",
)
_WEIGHT = re.compile("weight|bias|param")
_MEASURES = re.compile(r"item|tolist|numpy|int|[a-z]\w*[^_]_")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")


WHOLLY = ("wholly", None)
Use = tuple[str, Any]  # ("attribute", its name), ("item", a constant key), or `WHOLLY`


class Names(NamedTuple):
    variables: frozenset[str] = frozenset()  # globals, and those of enclosing functions
    attributes: frozenset[str] = frozenset()
    read: frozenset[str] = frozenset()  # those of both that it does more with than add to them
    summed: frozenset[str] = frozenset()  # those that it adds to by `+=` or `update`, not by `append`
    updated: frozenset[str] = frozenset()  # by `update`, which only on a counter or a set overwrites nothing
    uses: frozenset[tuple[Any, Use]] = frozenset()  # what it takes of each name or constant key
    imported: frozenset[str] = frozenset()  # with the dots of a relative import
    assigned: frozenset[str] = frozenset()  # the attributes that it sets
    takes_data: bool = False  # it has `x.data`, of something that may be an activation
    keeps_statistics: bool = False  # it may note more of a call than that it came
    minds_gradients: bool = False  # it has a branch, and asks whether a gradient will be needed
    globals: frozenset[str] = frozenset()

    def __or__(self, other: "Names") -> "Names":
        return Names(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[operator, arg-type]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    variables = [each for each in instructions if each.opname.endswith(("_GLOBAL", "_DEREF", "_NAME"))]
    attributes = list(filter(_is_attribute, instructions))
    # In `a.b.append(x)` and in `a.b += x`, each name on the left begins where the whole does.
    appends = {_start(each) for each in attributes if each.argval in ("append", "extend")}
    updates = {_start(each) for each in attributes if each.argval == "update"}
    sums = updates | {_start(each) for each in instructions if each.argrepr == "+="}
    additions = appends | sums
    names = Names(
        frozenset(each.argval for each in variables),
        frozenset(each.argval for each in attributes),
        frozenset(each.argval for each in variables + attributes if _start(each) not in additions),
        frozenset(each.argval for each in variables + attributes if _start(each) in sums),
        frozenset(each.argval for each in variables + attributes if _start(each) in updates),
        frozenset(_uses_in(instructions, set(map(id, variables + attributes)))),
        frozenset(
            "." * instructions[at - 2].argval + each.argval
            for at, each in enumerate(instructions)
            if each.opname == "IMPORT_NAME"
        ),
        frozenset(each.argval for each in attributes if each.opname == "STORE_ATTR").union(
            each for each in code.co_consts if type(each) is str and "setattr" in code.co_names
        ),
        any(
            _is_attribute(each) and each.argval == "data" and not _WEIGHT.search(str(owner.argval))
            for owner, each in pairwise(instructions)
        ),
        _keeps_statistics(code, instructions, {_start(each) for each in variables + attributes} & sums),
        any(each.argval in ("requires_grad", "is_grad_enabled") for each in variables + attributes)
        and any("JUMP" in each.opname and "_IF_" in each.opname for each in instructions),
        frozenset(each.argval for each in variables if each.opname.endswith("_GLOBAL")),
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names


@lru_cache(maxsize=4096)
def all_names_in(code: CodeType) -> frozenset[str]:
    """Its globals and attributes, in a hundredth of the time that `names_in` takes."""
    inner = (all_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def imported_by(function: FunctionType) -> dict[str, ModuleType]:
    """The modules that its own `import` statements name, if they have been imported."""
    found: dict[str, ModuleType] = {}
    for name in names_in(function.__code__).imported:
        with suppress(ImportError, KeyError):
            module = sys.modules[name := resolve_name(name, function.__globals__.get("__package__"))]
            found |= {name: module} if isinstance(module, ModuleType) else {}
    return found


def _keeps_statistics(code: CodeType, instructions: list[dis.Instruction], sums: set[object]) -> bool:
    """Whether it takes numbers from tensors, writes in place, assigns to state, or sums variables."""
    for before, each in pairwise(instructions):
        is_state = each.opname in _STORES or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        )
        if _start(each) in sums:
            if each.argrepr == "+=" and not before.opname.endswith(("_CONST", "_SMALL_INT")):
                return True
        elif is_state:
            return True
        if (_is_attribute(each) or each.opname == "LOAD_GLOBAL") and _MEASURES.fullmatch(each.argval):
            return True
    return False


def _uses_in(instructions: list[dis.Instruction], named: set[int]) -> Iterator[tuple[Any, Use]]:
    def is_key(at: int) -> bool:
        following = instructions[at + 1 : at + 2]
        is_subscript = any(each.opname.endswith("_SUBSCR") or each.argrepr == "[]" for each in following)
        return (
            is_subscript and instructions[at].opname == "LOAD_CONST" and type(instructions[at].argval) is str
        )

    for at, each in enumerate(instructions):
        if id(each) in named or is_key(at):
            after = min(at + 1 + is_key(at), len(instructions) - 1)
            kind = "attribute" if _is_attribute(instructions[after]) else "item" if is_key(after) else None
            yield each.argval, WHOLLY if kind is None else (kind, instructions[after].argval)


def _is_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM"))


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


@lru_cache(maxsize=4096)
def is_own_file(file: str) -> bool:
    """Whether a file is the program's own, rather than part of Python or of an installed library."""
    return not (file.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(Path(file).parts))


def function_behind(value: Any) -> Any:
    """The function that a partial or a bound method calls. Any other callable is its own."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    return value


def home_of(value: Any) -> str:
    """The name of the Python module that defines a callable, such as a hook."""
    return getattr(function_behind(value), "__module__", None) or "builtins"


def is_own_function(value: object) -> bool:
    return type(value) is FunctionType and is_own_file(value.__code__.co_filename)


def is_own_module(name: str | None) -> bool:
    """A notebook's module, like one made by `exec`, has no file."""
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    return is_own_file(file) if file else (name or "").partition(".")[0] not in sys.stdlib_module_names
