"""A peer's config file -> a flat list of its keys. Nothing in the file is run."""

import ast
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ckconf.policy.document import Allowance, Node, from_data
from ckconf.policy.faults import Fault, Place
from ckconf.policy.yaml_reader import from_yaml

KeyPath = tuple[str, ...]

_SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
SCRIPT_SUFFIXES = (*_SHELL_SUFFIXES, ".py")
CLASS_KEY = "_class_"  # in a Python file, the class that a section is an instance of


@dataclass(frozen=True)
class Entry:
    path: KeyPath
    node: Node

    @property
    def name(self) -> str:
        return ".".join(self.path)


def read_entries(path: Path) -> list[Entry]:
    """Sections as well as the keys inside them. The suffix decides the format, and YAML is the default."""
    source = str(path)
    allowance = Allowance(max_bytes=2 * 2**20, max_values=100_000, max_depth=32)  # data lists are long
    data = allowance.read(path, source)
    if not data.strip():
        raise Fault(Place(source), "the file is empty.")
    try:
        match path.suffix.lower():
            case ".toml":
                tables = json.dumps(tomllib.loads(data.decode("utf-8-sig")), default=str)  # dates to text
                root = from_data(json.loads(tables), source, allowance)
            case ".json":
                root = from_data(json.loads(data), source, allowance)
            case suffix if suffix in _SHELL_SUFFIXES:
                return list(_shell_entries(data.decode("utf-8-sig", "replace"), source))
            case ".py":
                return _without_forwarding(list(_python_entries(ast.parse(data), (), source)))
            case _:
                # Tags and Hydra headers are the peer's business, and are not acted on.
                root = from_yaml(data, source, allowance, report=lambda place, message: None)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        hint = " JSON allows no comment or trailing comma." if isinstance(error, json.JSONDecodeError) else ""
        raise Fault(Place(source), f"not a valid {path.suffix} file: {error}.{hint}") from None
    return list(_flatten(root, ()))


def _split(key: str) -> KeyPath:
    """`--recompute-method`, `recompute_method` and `+model.recompute_method` end in the same name."""
    return tuple(key.lstrip("-+").replace("-", "_").split("."))


def _flatten(node: Node, path: KeyPath) -> Iterator[Entry]:
    if isinstance(node.value, dict):
        for key, child in node.value.items():
            yield Entry(path + _split(key), child)
            yield from _flatten(child, path + _split(key))
    elif isinstance(node.value, list):
        for index, child in enumerate(node.value):
            yield from _flatten(child, (*path, str(index)))


_SHELL_SETTING = re.compile(
    r"""(?<![\w-]) (?P<flag>--[\w.-]+) (?:=|[ \t]*) (?P<values>(?:(?!--)[^\s()|&;<>]+[ \t]*)*)
      | (?<![\w.+-]) (?P<variable>[\w.+]+) = (?P<value>(?!--)[^\s();]+)""",
    re.VERBOSE,
)


def _shell_entries(script: str, source: str) -> Iterator[Entry]:
    """The flags of a launch script, and its `NAME=value` words: variables and Hydra overrides."""
    for number, line in enumerate(script.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*|[\"'\\]", "", line)
        words = re.sub(r"\$(\w+)", r"${\1}", words)
        for found in _SHELL_SETTING.finditer(words):
            value = found["value"] or found["values"].strip() or "true"
            yield Entry(_split(found["flag"] or found["variable"]), Node(value, Place(source, number)))


def _python_entries(code: ast.AST, path: KeyPath, source: str) -> Iterator[Entry]:
    """Assignments and keyword arguments, under the names of the functions and arguments around them."""
    if isinstance(code, ast.FunctionDef | ast.ClassDef):
        path = (*path, code.name)
    elif isinstance(code, ast.keyword | ast.Assign | ast.AnnAssign) and code.value is not None:
        path += _split(_assigned_name(code))
        place = Place(source, code.lineno)
        if isinstance(code.value, ast.Call):
            yield Entry((*path, CLASS_KEY), Node(ast.unparse(code.value.func), place))
        yield Entry(path, _python_value(code.value, place))
    for child in ast.iter_child_nodes(code):
        yield from _python_entries(child, path, source)


def _without_forwarding(entries: list[Entry]) -> list[Entry]:
    """Less each `ac_config=ac_config` that only hands on what the file sets elsewhere."""
    own = [entry for entry in entries if entry.node.value != f"${{{entry.path[-1]}}}"]
    names = {entry.path[-1] for entry in own}
    return own + [entry for entry in entries if entry.path[-1] not in names]


def _assigned_name(code: ast.keyword | ast.Assign | ast.AnnAssign) -> str:
    if isinstance(code, ast.keyword):
        return code.arg or "kwargs"
    return ast.unparse(code.targets[0] if isinstance(code, ast.Assign) else code.target)


# As in [f"blocks.{i}.feed_forward" for i in range(64)], the one computed value that is common.
_NUMBERED_NAMES = re.compile(
    r"\[f'(?P<before>[\w.*]*)\{(?P<index>\w+)\}(?P<after>[\w.*]*)' "
    r"for (?P=index) in range\((?P<range>\d{1,3}(, \d{1,3}){0,2})\)\]"
)


def _python_value(code: ast.expr, place: Place) -> Node:
    match code:
        case ast.Constant(value):
            return Node(None if value is None else str(value), place)
        case ast.List(items) | ast.Tuple(items):
            return Node([_python_value(item, place) for item in items], place)
        case ast.ListComp() if numbered := _NUMBERED_NAMES.fullmatch(ast.unparse(code)):
            numbers = range(*map(int, numbered["range"].split(",")))
            return Node([Node(f"{numbered['before']}{n}{numbered['after']}", place) for n in numbers], place)
        case ast.Attribute(ast.Name(enum), member) if enum.endswith("Mode"):
            return Node(member, place)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name[0].isupper():
            return Node({}, place)  # a section: its keyword arguments become entries of their own
    return Node(f"${{{ast.unparse(code)}}}", place)  # as an interpolation: a plain name may yet resolve
