"""A peer's config file -> a flat list of its keys. Nothing in the file is run."""

import ast
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckconf.policy.document import Allowance, Node, from_data
from ckconf.policy.faults import Fault, Place
from ckconf.policy.yaml_reader import from_yaml

KeyPath = tuple[str, ...]

_SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
SCRIPT_SUFFIXES = (*_SHELL_SUFFIXES, ".py")
CLASS_KEY = "_class_"  # in a Python file, the class that a section is an instance of
IMPORT_KEY = "_import_"  # and under this, the packages that it imports
COMMAND_KEY = "_command_"  # in a shell script, the trainers that it starts, with their verbs
INCLUDE_KEY = "_include_"  # and the files that it sources


@dataclass(frozen=True)
class Entry:
    path: KeyPath
    node: Node
    is_conditional: bool = False  # it stands in a branch of a script

    @property
    def name(self) -> str:
        return ".".join(self.path)


def file_allowance() -> Allowance:
    return Allowance(max_bytes=2 * 2**20, max_values=100_000, max_depth=32)  # data lists are long


def read_entries(path: Path) -> list[Entry]:
    """Sections as well as the keys inside them. The suffix decides the format, and YAML is the default."""
    source = str(path)
    allowance = file_allowance()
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
                return _expanded(_shell_entries(data.decode("utf-8-sig", "replace"), source))
            case ".py":
                return _without_forwarding(list(_python_entries(ast.parse(data), (), source)))
            case _:
                # Tags and Hydra headers are the peer's business, and are not acted on.
                root = from_yaml(data, source, allowance, report=lambda place, message: None)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        hint = " JSON allows no comment or trailing comma." if isinstance(error, json.JSONDecodeError) else ""
        raise Fault(Place(source), f"not a valid {path.suffix} file: {error}.{hint}") from None
    return _expanded(_flatten(root, ()))


def _expanded(entries: Iterable[Entry]) -> list[Entry]:
    """transformers takes a mapping as a string of JSON too."""
    found = []
    for entry in entries:
        text, place = entry.node.value, entry.node.place
        if isinstance(text, str) and text.startswith("{") and entry.path[-1].endswith(("_kwargs", "_config")):
            with suppress(Fault):  # it is then some other text
                spaced = text.replace(":", ": ").encode()  # a shell has taken its quotes
                mapping = from_yaml(spaced, place.source, Allowance(), report=lambda place, message: None)
                found.append(Entry(entry.path, Node(mapping.value, place)))
                found += (
                    Entry(each.path, Node(each.node.value, place)) for each in _flatten(mapping, entry.path)
                )
                continue
        found.append(entry)
    return found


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
_COMMAND = re.compile(
    r"(?<![\w./=-])(swift|megatron|trl|llamafactory-cli)[ \t]+(sft|pt|rlhf|dpo|grpo|kto|train)\b"
)
_OPENS_BRANCH = re.compile(r"(?:^|;)\s*(?:if|case)\s")
_CLOSES_BRANCH = re.compile(r"(?:^|;)\s*(?:fi|esac)\b")
_INCLUDE = re.compile(r"\s*(?:source|\.)\s+(\S+)")


def _shell_entries(script: str, source: str) -> Iterator[Entry]:
    """The flags of a launch script, and its `NAME=value` words: variables and Hydra overrides."""
    branches = 0
    for number, line in enumerate(script.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*|[\"'\\]", "", line)
        words = re.sub(r"\$(\w+)", r"${\1}", words)
        place = Place(source, number)
        branches += len(_OPENS_BRANCH.findall(words))
        is_conditional = branches > 0
        branches -= len(_CLOSES_BRANCH.findall(words))
        if included := _INCLUDE.match(words):
            yield Entry((INCLUDE_KEY,), Node(included[1], place))
        if command := _COMMAND.search(words):
            for name in (command[1], ".".join(command.groups())):
                yield Entry((COMMAND_KEY, *_split(name)), Node("true", place))
        for found in _SHELL_SETTING.finditer(words):
            value = found["value"] or found["values"].strip() or "true"
            yield Entry(_split(found["flag"] or found["variable"]), Node(value, place), is_conditional)


def _python_entries(code: ast.AST, path: KeyPath, source: str) -> Iterator[Entry]:
    """Assignments and keyword arguments, under the names of the functions and arguments around them."""
    if isinstance(code, ast.FunctionDef | ast.ClassDef):
        path = (*path, code.name)
        yield Entry((*path, CLASS_KEY), Node("def", Place(source, code.lineno)))
    elif isinstance(code, ast.Import | ast.ImportFrom):
        module = code.names[0].name if isinstance(code, ast.Import) else code.module or ""
        yield Entry((IMPORT_KEY, module.partition(".")[0]), Node("true", Place(source, code.lineno)))
    elif isinstance(code, ast.keyword | ast.Assign | ast.AnnAssign) and code.value is not None:
        path += _split(_assigned_name(code))
        place = Place(source, code.lineno)
        if isinstance(code.value, ast.Call):
            yield Entry((*path, CLASS_KEY), Node(ast.unparse(code.value.func), place))
            for index, argument in enumerate(code.value.args):
                yield Entry((*path, str(index)), python_value(argument, place))
        yield Entry(path, value := python_value(code.value, place))
        if isinstance(code.value, ast.Dict):
            yield from _flatten(value, path)
    is_branch = isinstance(code, ast.If) and "__name__" not in ast.unparse(code.test)
    for child in ast.iter_child_nodes(code):
        for entry in _python_entries(child, path, source):
            yield replace(entry, is_conditional=True) if is_branch else entry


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


def python_value(code: ast.expr, place: Place) -> Node:
    match code:
        case ast.Constant(value):
            return Node(None if value is None else str(value), place)
        case ast.List(items) | ast.Tuple(items):
            return Node([python_value(item, place) for item in items], place)
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            names = (str(ast.literal_eval(key)) for key in keys if key)
            return Node(
                {name: python_value(item, place) for name, item in zip(names, values, strict=True)}, place
            )
        case ast.ListComp() if numbered := _NUMBERED_NAMES.fullmatch(ast.unparse(code)):
            numbers = range(*map(int, numbered["range"].split(",")))
            return Node([Node(f"{numbered['before']}{n}{numbered['after']}", place) for n in numbers], place)
        case ast.Attribute(ast.Name(enum), member) if enum.endswith("Mode"):
            return Node(member, place)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name[0].isupper():
            return Node({}, place)  # a section: its keyword arguments become entries of their own
    return Node(f"${{{ast.unparse(code)}}}", place)  # as an interpolation: a plain name may yet resolve
