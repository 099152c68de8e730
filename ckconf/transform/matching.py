"""A rule's `match` and `select`, applied to a tree."""

import math
from collections import defaultdict
from functools import cache, cached_property

from ckconf.errors import PolicyError
from ckconf.policy import Match, Select, fullmatch
from ckconf.transform.name_index import NameIndex
from ckconf.transform.roles import Roles
from ckconf.transform.tree import Node, has_forward


class Matcher:
    def __init__(self, root: Node) -> None:
        self.nodes = list(root.walk())
        self.roles = Roles(root)
        # Like layers ask the same questions, and a time-limited regex is slow to start.
        self.fullmatch = cache(fullmatch)

    def match(self, match: Match) -> list[Node]:
        nodes = self.nodes if match.name is None else self._names.candidates(match.name)
        return [node for node in nodes if self.holds(match, node) and has_forward(node.module)]

    @cached_property
    def _names(self) -> NameIndex:
        return NameIndex(self.nodes)

    def holds(self, match: Match, node: Node) -> bool:
        return (
            (match.role is None or node in self.roles.players(match.role))
            and (match.type is None or any(self.fullmatch(match.type, name) for name in type_names(node)))
            and (match.name is None or any(self.fullmatch(match.name, name) for name in node.names))
            and (match.trainable is None or match.trainable == _is_trainable(node))
        )

    def select(self, matches: list[Node], select: Select | None, *, lenient: bool) -> list[Node]:
        """Narrows the matches. An index past the end is an error unless `lenient`."""
        if select is None:
            return matches
        stacks = self._stacks(matches) if select.per == "parent" else {None: matches}
        chosen: set[Node] = set()
        for parent, stack in stacks.items():
            for place in selected_places(select, len(stack)):
                if -len(stack) <= place < len(stack):
                    chosen.add(stack[place])
                elif not lenient:
                    where = f" in {parent.name}" if parent and parent.name else ""
                    raise PolicyError(
                        f"select.indices has {place}, but there are only {len(stack)} matches{where}, "
                        "counted from 0. `first` and `last` fit a model of any depth."
                    )
        return [node for node in matches if node in chosen]

    def _stacks(self, matches: list[Node]) -> dict[Node | None, list[Node]]:
        stacks = by_parent(matches)
        if len(stacks) < len(matches):
            return stacks
        # One match to a parent, such as each block's MLP: the stack is the one that their blocks are in.
        stacks = defaultdict(list)
        for node in matches:
            stacks[self._enclosing_block.get(node, node).parent].append(node)
        return stacks

    @cached_property
    def _enclosing_block(self) -> dict[Node, Node]:
        return {node: block for block in reversed(self.roles.blocks) for node in block.walk()}


def by_parent(nodes: list[Node]) -> dict[Node | None, list[Node]]:
    siblings = defaultdict(list)
    for node in nodes:
        siblings[node.parent].append(node)
    return siblings


def type_names(node: Node) -> tuple[str, ...]:
    return _class_names(type(node.module))  # type: ignore[arg-type]


@cache
def _class_names(cls: type) -> tuple[str, ...]:
    """The class's and its bases' names: bare, and under each enclosing package, as in `torch.nn.Linear`."""
    names = []
    for base in cls.__mro__[:-1]:
        packages = base.__module__.split(".")
        names += [".".join([*packages[:depth], base.__name__]) for depth in range(len(packages) + 1)]
        names.append(f"{base.__module__}.{base.__qualname__}")
    return tuple(dict.fromkeys(names))


def _is_trainable(node: Node) -> bool:
    return any(parameter.requires_grad for parameter in node.module.parameters())


def selected_places(select: Select, count: int) -> range | tuple[int, ...]:
    everything = range(count)
    if select.first is not None:
        return everything[: select.first]
    if select.last is not None:
        return everything[max(count - select.last, 0) :]
    if select.every is not None:
        return everything[select.offset or 0 :: select.every]
    if select.fraction is not None:
        return everything[: math.ceil(round(select.fraction * count, 9))]  # 0.1 * 30 is a hair over 3
    return everything if select.indices is None else tuple(select.indices)
