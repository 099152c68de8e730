"""Finds a model's repeated unit from the shape of its module tree.

The outermost repeated module is often a stage, and the innermost a convolution or an expert. A block lies
between: it is the outermost member of a sequence that holds no stack of units itself.
"""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable

from torch import nn

from ckconf.transform.parts import (
    Parts,
    is_connector,
    is_named_like_block,
    is_named_like_convolution,
    is_stock_layer,
    own_children,
)
from ckconf.transform.tree import Node, has_forward

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

# Beside blocks with norms, a stack without any counts only if it holds this share of the parameters.
# Below that it is a stem, a neck or a row of prediction heads.
_MAJOR_SHARE = 0.25


def infer_blocks(root: Node, parts: Parts) -> list[Node]:
    """The blocks, in the order of the tree."""
    search = _Search(root, parts)
    blocks = search.units(search.is_typical)
    blocks |= search.relatives(blocks)
    plain = search.units(search.is_weighty)
    blocks |= search.major_stacks(plain, beside=blocks) if blocks else search.without_links(plain)
    blocks |= search.relatives(blocks)
    blocks = blocks or search.lone_blocks() or search.like_siblings()
    return [root] if root in blocks else root.outermost(blocks.__contains__)


class _Search:
    def __init__(self, root: Node, parts: Parts) -> None:
        self.root = root
        self.parts = parts
        self.nodes = list(root.walk(lambda node: bool(own_children(node))))
        self.members = {node: _members(node) for node in self.nodes}
        self.listed = {node for nodes in self.members.values() for node in nodes}

    def is_typical(self, node: Node) -> bool:
        contents = self.parts.contents(node)
        return contents.layers > 1 and contents.has_norm and self.is_weighty(node)

    def is_weighty(self, node: Node) -> bool:
        is_minor = is_stock_layer(node) or is_connector(node) or self.parts.is_norm(node)
        return self.parts.contents(node).layers > 0 and not is_minor

    def units(self, substantial: Callable[[Node], bool]) -> set[Node]:
        """The outermost substantial members of sequences that are not stages."""
        # A lighter instance of a substantial class, such as a bottleneck that does not expand, counts too.
        classes = {n.cls for nodes in self.members.values() for n in nodes if substantial(n)} - {
            nn.Sequential
        }
        members = {
            parent: [node for node in nodes if node.cls in classes or substantial(node)]
            for parent, nodes in self.members.items()
        }
        repeated = _repeated_kinds(node for nodes in members.values() for node in nodes)
        candidates = {
            node
            for parent, nodes in members.items()
            for node in nodes
            if _kind(node) in repeated or _stands_for_a_stack(node, parent)
        }
        stacked = {node for parent, nodes in members.items() for node in self._stack(parent, nodes)}
        holders = self._holders(stacked)
        stage_classes = {node.cls for node in holders if not _is_plain_sequence(node)}

        def is_stage(node: Node) -> bool:
            return node in holders or node.cls in stage_classes or self._is_chain(node, candidates)

        return set(self.root.outermost(lambda node: node in candidates and not is_stage(node)))

    def _stack(self, parent: Node, members: list[Node]) -> list[Node]:
        """The members that run one after another as like units, as opposed to being a block's parts."""
        units = [node for node in members if not self.parts.is_part(node)]
        owner = parent.parent if isinstance(parent.module, _CONTAINERS) else parent
        if owner is not None and is_named_like_block(owner) and owner in self.listed:
            units = [node for node in units if not is_named_like_convolution(node)]
        if not isinstance(parent.module, _CONTAINERS):
            # `conv1` and `conv2` are a block's parts; `block1` and `block2` are a stage's blocks.
            units = [node for node in units if is_named_like_block(node) and node.name[-1:].isdigit()]
        elif len(parent.children) == 1:
            return [node for node in units if _stands_for_a_stack(node, parent)]
        repeated = _repeated_kinds(units)
        return [node for node in units if _kind(node) in repeated]

    def _is_chain(self, node: Node, candidates: set[Node]) -> bool:
        """A `Sequential` that does little but run units."""
        if not _is_plain_sequence(node):
            return False
        repeats = Counter(_kind(child) for child in node.children.values() if self.is_weighty(child))
        return not candidates.isdisjoint(node.children.values()) or max(repeats.values(), default=0) > 2

    def _holders(self, held: set[Node]) -> set[Node]:
        """Every node with one of these somewhere below it."""
        holders: set[Node] = set()
        for node in held:
            while node.parent and node.parent not in holders:
                node = node.parent
                holders.add(node)
        return holders

    def _apart_from(self, blocks: set[Node]) -> set[Node]:
        """The nodes that neither are, hold nor lie in a block."""
        return set(self.root.walk(lambda node: node not in blocks)) - blocks - self._holders(blocks)

    def major_stacks(self, units: set[Node], *, beside: set[Node]) -> set[Node]:
        units = units & self._apart_from(beside)
        stacked = [
            node
            for parent in {node.parent for node in units if node.parent}
            for node in self._stack(parent, [node for node in self.members[parent] if node in units])
        ]
        parameters: Counter[object] = Counter()
        for node in stacked:
            parameters[_kind(node)] += self.parts.contents(node).parameters
        least = _MAJOR_SHARE * self.parts.contents(self.root).parameters
        return {node for node in stacked if parameters[_kind(node)] >= least}

    def without_links(self, units: set[Node]) -> set[Node]:
        """Single layers in a list of blocks only lead from one block to the next."""
        single = {node for node in units if self.parts.contents(node).layers == 1}
        lists = {node.parent for node in units - single if is_named_like_block(node)}
        return units - {node for node in single if node.parent in lists and not is_named_like_block(node)}

    def relatives(self, blocks: set[Node]) -> set[Node]:
        """Modules in no stack that are blocks all the same: a U-Net's first and lowest, an odd one out."""
        free = {node for node in self._apart_from(blocks) if has_forward(node.module)}
        classes = {node.cls for node in blocks} - {nn.Sequential}
        found = {node for node in free if node.cls in classes}
        inner_kinds = {_kind(node) for block in blocks for node in block.walk() if self.is_typical(node)}
        for parent in {block.parent for block in blocks if block.parent}:
            siblings = list(parent.children.values())
            found.update(node for node in siblings if node in free and _kind(node) in inner_kinds)
            places = [place for place, node in enumerate(siblings) if node in blocks]
            between = free.intersection(siblings[places[0] : places[-1]], self.members[parent])
            found.update(filter(self.is_typical, between))
        return found

    def lone_blocks(self) -> set[Node]:
        """Where there is no sequence: the innermost modules with a block's name or a transformer's parts."""

        def is_whole(node: Node) -> bool:
            named = is_named_like_block(node) and self.is_weighty(node) and not self.parts.is_part(node)
            return has_forward(node.module) and (named or self.parts.is_whole_layer(node))

        found = set(filter(is_whole, self.nodes))
        return found - self._holders(found)

    def like_siblings(self) -> set[Node]:
        """The last resort: any siblings of one kind, and failing those, bare layers that repeat."""
        units: set[Node] = set()
        layers: set[Node] = set()
        for parent in self.nodes:
            children = [node for node in own_children(parent).values() if has_forward(node.module)]
            repeated = _repeated_kinds(children)
            alike = [node for node in children if _kind(node) in repeated]
            units.update(node for node in alike if not self._is_elementary(node))
            bare = [node for node in alike if is_stock_layer(node) and self.parts.contents(node).layers]
            # Two layers of different sizes are one MLP.
            if len(bare) > 2 or len({self.parts.contents(node).parameters for node in bare}) < len(bare):
                layers.update(bare)
        return units or layers

    def _is_elementary(self, node: Node) -> bool:
        return is_stock_layer(node) or self.parts.is_norm(node) or self.parts.is_activation(node)


def _members(parent: Node) -> list[Node]:
    """The children that form a sequence: all of a container's, else numbered ones and like blocks."""
    children = {key: node for key, node in own_children(parent).items() if has_forward(node.module)}
    if isinstance(parent.module, _CONTAINERS):
        return list(children.values())
    stems = {key: re.sub(r"\d+[a-z]?", "#", key) for key in children}
    stem_counts = Counter(stems.values())
    repeated = _repeated_kinds(filter(is_named_like_block, children.values()))
    return [node for key, node in children.items() if stem_counts[stems[key]] > 1 or _kind(node) in repeated]


def _stands_for_a_stack(node: Node, parent: Node) -> bool:
    """Whether a member counts although it is the only one of its kind, as in a model one layer deep."""
    if isinstance(parent.module, nn.ModuleList):
        return True
    return not _is_plain_sequence(node) and (len(parent.children) == 1 or is_named_like_block(node))


def _is_plain_sequence(node: Node) -> bool:
    return inspect.getattr_static(node.cls, "forward") is nn.Sequential.forward


def _kind(node: Node) -> object:
    """What like modules have in common. Every `Sequential` has the same class, so its contents decide."""
    if node.cls is nn.Sequential:
        return frozenset(map(_kind, node.children.values()))
    return node.cls


def _repeated_kinds(nodes: Iterable[Node]) -> set[object]:
    return {kind for kind, count in Counter(map(_kind, nodes)).items() if count > 1}
