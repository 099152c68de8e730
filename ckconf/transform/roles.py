"""Which modules play each `role`."""

from collections.abc import Callable
from functools import cached_property
from typing import get_args

from torch import nn

from ckconf.policy.schema import Role
from ckconf.transform.blocks import infer_blocks
from ckconf.transform.heads import find_embeddings, find_heads
from ckconf.transform.parts import Parts, named_half
from ckconf.transform.tree import Node, build_tree, has_forward

ROLES: tuple[str, ...] = get_args(Role)


class Roles:
    """The roles in one tree, each inferred when first asked for."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._parts = Parts()
        self._players: dict[str, set[Node]] = {}

    @cached_property
    def blocks(self) -> list[Node]:
        return infer_blocks(self._root, self._parts)

    def players(self, role: str) -> set[Node]:
        if role not in self._players:
            self._players[role] = self._find(role)
        return self._players[role]

    def named(self, role: str) -> dict[str, nn.Module]:
        """A role's modules by canonical name, in the order of `named_modules()`."""
        players = self.players(role)
        return {node.name: node.module for node in self._root.walk() if node in players}

    def _find(self, role: str) -> set[Node]:
        if role == "head":
            return set(find_heads(self._root, self.blocks))
        if role == "embedding":
            return set(find_embeddings(self._root, self.blocks))
        return {node for block in self.blocks for node in self._in_block(block, role)} | self._halves(role)

    def _halves(self, role: str) -> set[Node]:
        """Where attention and MLPs alternate with no module around each pair, they are blocks themselves."""
        named = [block for block in self.blocks if named_half(block) == role]
        if len(named) == len(self.blocks):
            return set()
        return {block for block in named if not self._in_block(block, "attention") + self._mlps(block)}

    def _in_block(self, block: Node, role: str) -> list[Node]:
        parts = self._parts
        if role == "block":
            return [block]
        if role == "mlp":
            return self._mlps(block)
        if role == "paired_attention":
            found = self._in_block(block, "attention")
            return found if len(found) > 1 else []
        recognizers = {
            "attention": parts.is_attention,
            "experts": parts.is_experts,
            "norm": parts.is_norm,
            "activation": parts.is_activation,
        }
        return _outermost_callable(block, recognizers[role])

    def _mlps(self, block: Node) -> list[Node]:
        # Attention is linear layers too, and may hold a small MLP for its position bias.
        attention = set(self._in_block(block, "attention"))
        for recognize in (self._parts.is_mlp, self._parts.looks_like_mlp):
            found = _outermost_callable(block, lambda node: node in attention or recognize(node))  # noqa: B023
            if mlps := [node for node in found if node not in attention]:
                return mlps
        return []


def _outermost_callable(block: Node, wanted: Callable[[Node], bool]) -> list[Node]:
    return block.outermost(lambda node: has_forward(node.module) and wanted(node))


def find_roles(model: nn.Module) -> dict[str, dict[str, nn.Module]]:
    """For each role, its modules by canonical name, in the order of `named_modules()`."""
    roles = Roles(build_tree(model))
    return {role: roles.named(role) for role in ROLES}


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """What `role: block` matches, by canonical name, in the order of `named_modules()`."""
    return {node.name: node.module for node in Roles(build_tree(model)).blocks}


def modules_of_heads(model: nn.Module) -> set[nn.Module]:
    """What `role: head` matches, and all that is in it."""
    root = build_tree(model)
    return {node.module for head in find_heads(root, Roles(root).blocks) for node in head.walk()}
