"""What a Python function that builds a config returns, worked out from its source. Nothing is run.

It follows constructors, assignments to attributes, `replace`, and calls of other functions: those of the same
file, and those imported from a file in a folder above it. What it cannot follow is unknown.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ckconf.policy.document import Node
from ckconf.policy.faults import Fault, Place
from ckconf.policy.importers.formats import CLASS_KEY, Entry, KeyPath, file_allowance, python_value

_MOST_CALLS, _DEEPEST_CALL, _DEEPEST_KEY = 5_000, 24, 8
_READ_ONLY = ("print", "isinstance", "len", "str", "repr", "cast", "type", "getattr", "hasattr")
_COPIES = ("replace", "copy", "deepcopy")


@dataclass
class Built:
    """An object. Without a class it is unknown, but for the fields that were set on it afterwards."""

    origin: Node  # the expression that made it
    cls: str | None = None
    fields: dict[str, "Built | Node"] = field(default_factory=dict)

    def entries(self, path: KeyPath) -> Iterator[Entry]:
        if self.cls is None or len(path) > _DEEPEST_KEY:
            yield Entry(path, self.origin)
            return
        yield Entry(path, Node({}, self.origin.place))
        yield Entry((*path, CLASS_KEY), Node(self.cls, self.origin.place))
        for name, value in self.fields.items():
            yield from entries_of(value, (*path, name))


Value = Built | Node


def entries_of(value: Value, path: KeyPath) -> Iterator[Entry]:
    return value.entries(path) if isinstance(value, Built) else iter([Entry(path, value)])


@dataclass
class _Frame:
    file: Path
    depth: int
    names: dict[str, Value]
    result: Value | None = None
    has_returned: bool = False
    may_have_returned: bool = False


class Functions:
    """The functions of one file."""

    def __init__(self, file: Path) -> None:
        self._file, self._allowance = file, file_allowance()
        self._module = cache(self._parse)

    def names(self) -> list[str]:
        return [each.name for each in self._module(self._file).body if isinstance(each, ast.FunctionDef)]

    def result(self, name: str) -> Value | None:
        self._calls = 0
        found = self._find(self._file, name, 0)
        return found and self._run(*found, arguments=[], keywords={}, depth=0)

    def _parse(self, file: Path) -> ast.Module:
        try:
            return ast.parse(self._allowance.read(file, str(file)))
        except (ValueError, SyntaxError, RecursionError) as error:
            raise Fault(Place(str(file)), f"not a valid .py file: {error}.") from None

    def _find(self, file: Path, name: str, depth: int) -> tuple[Path, ast.FunctionDef] | None:
        code = self._module(file)
        for each in reversed(code.body):
            if isinstance(each, ast.FunctionDef) and each.name == name:
                return None if each.decorator_list else (file, each)
        for statement in ast.walk(code):
            if isinstance(statement, ast.ImportFrom) and depth < _DEEPEST_CALL:
                for alias in statement.names:
                    if (alias.asname or alias.name) == name and (other := _file_of(statement, file)):
                        return self._find(other, alias.name, depth + 1)
        return None

    def _run(
        self,
        file: Path,
        code: ast.FunctionDef,
        arguments: list[Value],
        keywords: dict[str, Value],
        depth: int,
    ) -> Value | None:
        parameters = [each.arg for each in (*code.args.posonlyargs, *code.args.args)]
        frame = _Frame(file, depth, dict(zip(parameters, arguments, strict=False)) | keywords)
        self._execute_all(code.body, frame, is_certain=True)
        return frame.result

    def _execute_all(self, statements: list[ast.stmt], frame: _Frame, *, is_certain: bool) -> None:
        for statement in statements:
            if not frame.has_returned:
                self._execute(statement, frame, is_certain=is_certain and not frame.may_have_returned)

    def _execute(self, code: ast.AST, frame: _Frame, *, is_certain: bool) -> None:
        """What is assigned under a condition or in a loop becomes unknown."""
        match code:
            case ast.FunctionDef() | ast.ClassDef() | ast.Assert() | ast.Raise():
                pass
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                found = self._evaluate(value, frame, is_certain=is_certain)
                for target in code.targets if isinstance(code, ast.Assign) else [code.target]:
                    self._assign(target, found if is_certain else _unknown(value, frame), frame)
            case ast.Return(None):  # if that is under a condition, so is all that follows
                frame.has_returned, frame.may_have_returned = is_certain, True
            case ast.Return(ast.expr() as value):
                frame.has_returned, frame.may_have_returned = is_certain, True
                found = self._evaluate(value, frame, is_certain=is_certain)
                frame.result = found if is_certain else _unknown(value, frame)
            case ast.If(test, body, orelse) if (truth := _truth(self._evaluate(test, frame))) is not None:
                self._execute_all(body if truth else orelse, frame, is_certain=is_certain)
            case ast.expr():
                self._evaluate(code, frame, is_certain=is_certain)
            case _:
                for child in ast.iter_child_nodes(code):
                    self._execute(child, frame, is_certain=is_certain and isinstance(code, ast.Expr))

    def _assign(self, target: ast.expr, value: Value, frame: _Frame) -> None:
        match target:
            case ast.Name(name):
                frame.names[name] = value
            case ast.Attribute(owner, name) if isinstance(found := self._evaluate(owner, frame), Built):
                found.fields[name] = value
            case ast.Tuple(items) | ast.List(items):
                for item in items:
                    self._assign(item, _unknown(item, frame), frame)

    def _evaluate(self, code: ast.expr, frame: _Frame, *, is_certain: bool = True) -> Value:
        match code:
            case ast.Name(name) if name in frame.names:
                return frame.names[name]
            case ast.Attribute(owner, name) if not ast.unparse(owner).endswith("Mode"):
                found = self._evaluate(owner, frame)
                unknown = _unknown(code, frame)
                return found.fields.setdefault(name, unknown) if isinstance(found, Built) else unknown
            case ast.UnaryOp(ast.Not(), operand) if (
                truth := _truth(self._evaluate(operand, frame))
            ) is not None:
                return Node(str(not truth), Place(str(frame.file), code.lineno))
            case ast.Call():
                return self._call(code, frame, is_certain=is_certain)
        plain = python_value(code, Place(str(frame.file), code.lineno))
        return Built(plain) if str(plain.value).startswith("${") else plain

    def _call(self, code: ast.Call, frame: _Frame, *, is_certain: bool) -> Value:
        self._calls += 1
        if self._calls > _MOST_CALLS or frame.depth > _DEEPEST_CALL:
            raise Fault(Place(str(frame.file), code.lineno), "too many calls, or too deep ones, to follow.")
        arguments = [self._evaluate(each, frame) for each in code.args]
        keywords = {each.arg or "**": self._evaluate(each.value, frame) for each in code.keywords}
        callee, unknown = ast.unparse(code.func), _unknown(code, frame)
        name = callee.rpartition(".")[2]
        if name.lstrip("_")[:1].isupper():
            return Built(unknown.origin, None if arguments or "**" in keywords else callee, keywords)
        if name in _COPIES and arguments and isinstance(arguments[0], Built) and "**" not in keywords:
            return replace(arguments[0], fields=arguments[0].fields | keywords)
        given = [each for each in (*arguments, *keywords.values()) if isinstance(each, Built)]
        if is_certain and callee == name and (found := self._find(frame.file, name, 0)):
            return self._run(*found, arguments, keywords, frame.depth + 1) or unknown
        for each in () if name in _READ_ONLY else given:  # the callee may change anything in it
            each.origin, each.cls, each.fields = unknown.origin, None, {}
        return unknown


def _truth(value: Value) -> bool | None:
    if isinstance(value, Node) and value.value in ("True", "False", None):
        return value.value == "True"
    return None


def _unknown(code: ast.expr, frame: _Frame) -> Built:
    return Built(Node(f"${{{ast.unparse(code)}}}", Place(str(frame.file), code.lineno)))


def _file_of(statement: ast.ImportFrom, importer: Path) -> Path | None:

    parts, above = (statement.module or "").split("."), importer.absolute().parents
    for root in above[statement.level - 1 : statement.level] if statement.level else above:
        module = root.joinpath(*parts)
        for file in (module.parent / f"{module.name}.py", module / "__init__.py"):
            if file.is_file():
                return file
    return None
