"""The rules of docs/architecture.md, checked on the source."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[1] / "ckconf"
LAYERS = [
    "errors",
    "notes",
    "cards",
    "policy",
    "_torch",
    "devices",
    "graph",
    "runtime",
    "transform",
    "memory",
    "verification",
    "planner",
    "api",
    "report",
    "supervision",
    "integrations",
    "jobs",
    "cli",
]
ENTRY_POINTS = {"__init__", "__main__", "train"}


def layer_of(name):
    return name.removesuffix(".py")


@cache
def nodes():
    """Every syntax node, with its layer and its place."""
    return [
        (layer_of(file.relative_to(PACKAGE).parts[0]), f"{file}:{node.lineno}", node)
        for file in sorted(PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute)
    ]


def imported(node):
    """The dotted names that a node imports, as lists."""
    if isinstance(node, ast.Attribute):
        return []
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [f"{prefix}{alias.name}".split(".") for alias in node.names]


def importers(is_forbidden):
    return [place for layer, place, node in nodes() for name in imported(node) if is_forbidden(layer, name)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_a_layer_imports_only_from_those_before_it():
    def reaches_forward(layer, name):
        if name[0] != "ckconf" or layer in ENTRY_POINTS:
            return False
        return len(name) == 1 or layer_of(name[1]) not in LAYERS[: LAYERS.index(layer) + 1]

    assert importers(reaches_forward) == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""

    def module_of(name):
        path = PACKAGE.parent.joinpath(*name)
        files = (path.with_suffix(".py"), path / "__init__.py")
        return next((str(file) for file in files if file.exists()), None) or module_of(name[:-1])

    graph = TopologicalSorter()
    for _, place, node in nodes():
        file = place.rpartition(":")[0]
        graph.add(file, *(module_of(name) for name in imported(node) if name[0] == "ckconf"))
    graph.prepare()  # raises CycleError, with the circle


def test_policies_know_no_torch():
    assert importers(lambda layer, name: layer in ("errors", "policy") and name[0] == "torch") == []


def test_the_runtime_knows_no_policy_files():
    def reads_files(layer, name):
        return layer == "runtime" and bool({"yaml", "regex", "omegaconf", "hydra", "policy"} & set(name[:2]))

    assert importers(reads_files) == []


def test_the_shims_reach_private_names_so_that_they_may_be_missing():
    """By one of the ways in `_torch/missing.py`. Private ops come from the `aten` of `_torch/ops.py`."""

    def unguarded(node):
        guards = [*getattr(node, "decorator_list", ()), *(node.items if isinstance(node, ast.With) else ())]
        if any(ast.unparse(each).startswith(("needed_for(", "explained(")) for each in guards):
            return
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node = ast.Module(node.orelse, [])
        names = imported(node) if isinstance(node, ast.Import | ast.ImportFrom) else []
        names += [ast.unparse(node).split(".")] if isinstance(node, ast.Attribute) else []
        if any(name[0] == "torch" and any(map(is_private, name)) for name in names):
            yield node.lineno
        for child in ast.iter_child_nodes(node):
            yield from unguarded(child)

    sources = {file: file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py")}
    shims = [file for file in sources if file.parent.name == "_torch"]
    assert [f"{file}:{line}" for file in shims for line in unguarded(ast.parse(sources[file]))] == []
    plain_aten = [file for file, text in sources.items() if "aten = torch.ops.aten\n" in text]
    assert [file for file in plain_aten if "aten._" in sources[file]] == []


def test_private_torch_names_are_used_only_in_the_shims():
    def imports_private(layer, name):
        return layer != "_torch" and name[0] == "torch" and any(map(is_private, name))

    members = {*dir(torch.Tensor), *dir(torch.nn.Module())}

    def reads_private(node):
        if not isinstance(node, ast.Attribute) or not is_private(node.attr):
            return False
        owner = ast.unparse(node.value)
        return owner.partition(".")[0] == "torch" or (node.attr in members and owner != "self")

    assert importers(imports_private) == []
    assert [place for layer, place, node in nodes() if layer != "_torch" and reads_private(node)] == []


def test_one_module_has_what_a_trace_patches():
    def patches(layer, name):
        return layer == "memory" and name[-1] in ("patch", "temporary_kernels")

    files = {Path(place.rpartition(":")[0]).name for place in importers(patches)}
    assert files == {"patches.py"}
