"""What a function's code names, read from its bytecode."""

import dis
import os
import re
import sys
import sysconfig
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

_INSTALLED = (
    sysconfig.get_path("stdlib") + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    str(Path(sys.modules["torch"].__file__ or "").parent) + os.sep,
    "<frozen ",
)
_WEIGHT = re.compile("weight|bias|param")


class Names(NamedTuple):
    variables: frozenset[str] = frozenset()  # globals, and those of enclosing functions
    attributes: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()  # those of both that it does more with than add to them, as to a log
    takes_data: bool = False  # it has `x.data`, of something that may be an activation

    def __or__(self, other: "Names") -> "Names":
        return Names(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[operator, arg-type]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    # In `a.b.append(x)` and in `a.b += x`, each name on the left begins where the whole does.
    additions = {
        _start(each)
        for each in instructions
        if each.argrepr == "+=" or (_is_attribute(each) and each.argval in ("append", "extend", "update"))
    }
    variables = [each for each in instructions if each.opname.endswith(("_GLOBAL", "_DEREF", "_NAME"))]
    attributes = list(filter(_is_attribute, instructions))
    names = Names(
        frozenset(each.argval for each in variables),
        frozenset(each.argval for each in attributes),
        frozenset(each.argval for each in variables + attributes if _start(each) not in additions),
        any(
            _is_attribute(each) and each.argval == "data" and not _WEIGHT.search(str(owner.argval))
            for owner, each in pairwise(instructions)
        ),
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names


def _is_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith(("_ATTR", "_METHOD"))


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


@lru_cache(maxsize=4096)
def is_own_file(file: str) -> bool:
    """Whether a file is the program's own, rather than part of Python or of an installed library."""
    return not (file.startswith(_INSTALLED) or {"site-packages", "dist-packages"} & set(Path(file).parts))


def is_own_function(value: object) -> bool:
    return type(value) is FunctionType and is_own_file(value.__code__.co_filename)


def is_own_module(name: str | None) -> bool:
    """A notebook's module, like one made by `exec`, has no file."""
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    return is_own_file(file) if file else (name or "").partition(".")[0] not in sys.stdlib_module_names
