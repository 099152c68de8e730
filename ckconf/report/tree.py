"""The module tree as rows, with what each of several policies does to each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from torch import nn

from ckconf.transform import Assignment, Ruling, fold_names
from ckconf.transform.tree import Node, build_tree


@dataclass(frozen=True)
class Treatment:
    mode: str
    details: str = ""
    rule: str = ""
    inherited: bool = False  # the module lies inside a region, and has none of its own


@dataclass(frozen=True, kw_only=True)
class TreeRow:
    """One module, or several siblings that are alike in shape and in treatment."""

    depth: int
    name: str
    type: str
    count: int
    parameters: int  # of each
    treatments: tuple[Treatment | None, ...]  # one for each assignment


def tree_rows(model: nn.Module, assignments: Sequence[Assignment]) -> list[TreeRow]:
    """The tree, opened as far as every region, and one level inside the first outer one of each class."""
    placed = [
        {p.module: _treatment(p) for p in assignment.placements if p.spec} for assignment in assignments
    ]

    def children(node: Node) -> dict[str, Node]:
        return {name: child for name, child in node.children.items() if child.parent is node}

    @cache
    def holds_region(node: Node) -> bool:
        return any(
            any(child.module in each for each in placed) or holds_region(child)
            for child in children(node).values()
        )

    @cache
    def likeness(node: Node) -> tuple[object, ...]:
        own = tuple(each.get(node.module) for each in placed)
        return node.cls, _parameters(node), own, tuple(map(likeness, children(node).values()))

    def rows(parent: Node, depth: int, outer: Sequence[Treatment | None]) -> Iterator[TreeRow]:
        alike: dict[tuple[object, ...], dict[str, Node]] = {}
        for name, child in children(parent).items():
            alike.setdefault((name.rstrip("0123456789"), likeness(child)), {})[name] = child
        opened: set[type] = set()
        for siblings in alike.values():
            node = next(iter(siblings.values()))
            treatments = tuple(
                each.get(node.module) or (around and Treatment(around.mode, inherited=True))
                for each, around in zip(placed, outer, strict=True)
            )
            yield TreeRow(
                depth=depth,
                name=", ".join(fold_names(siblings)),
                type=node.cls.__name__,
                count=len(siblings),
                parameters=_parameters(node),
                treatments=treatments,
            )
            if holds_region(node) or (any(treatments) and not any(outer) and node.cls not in opened):
                opened.add(node.cls)
                yield from rows(node, depth + 1, treatments)

    root = build_tree(model)
    own = tuple(each.get(root.module) for each in placed)
    first = TreeRow(
        depth=0, name="", type=root.cls.__name__, count=1, parameters=_parameters(root), treatments=own
    )
    return [first, *rows(root, 1, own)]


def _parameters(node: Node) -> int:
    return sum(parameter.numel() for parameter in node.module.parameters())


def _treatment(placement: Ruling) -> Treatment:
    rule = placement.rule
    details = [
        rule.offload != "none" and f"to {rule.offload}",
        rule.offload_weights != "none" and f"weights to {rule.offload_weights}",
        rule.offload_optimizer != "none" and f"optimizer to {rule.offload_optimizer}",
        rule.rows and f"{rule.rows:,} rows",
        rule.group and f"group {rule.group}",
        rule.drop_output and "drop output",
        placement.spec is not None and placement.spec.compile and "compiled",
    ]
    return Treatment(rule.mode, ", ".join(detail for detail in details if detail), rule.name)
