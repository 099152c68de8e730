"""Finds `role: head`, the projection to the vocabulary or the classes, and `role: embedding`."""

import re
from collections.abc import Iterable, Iterator

from torch import nn

from ckconf.transform.tree import Node

# How transformers and timm have a model name its head.
_GETTERS = ("get_output_embeddings", "get_classifier")
_TABLE_GETTER = "get_input_embeddings"
_POSITIONS_KEY = re.compile(r"pos|wpe|relative", re.IGNORECASE)
_LINEAR_CLASS = re.compile(r"Linear(\d\w*)?$")
_HEAD_KEY = re.compile(
    r"(\w+_)?(heads?|classifier|logits|unembed(ding)?|vocab)(_\w+|\d+)?|fc|score|out(put)?(_layer|_proj\w*)?"
    r"|proj_out|generator",
    re.IGNORECASE,
)


def find_heads(root: Node, blocks: list[Node]) -> list[Node]:
    """What the model says is its head. Failing that, the last projection that looks like one."""
    nodes = {node.module: node for node in root.walk()}
    speakers = [node for node in nodes.values() if any(hasattr(node.cls, name) for name in _GETTERS)]
    if declared := [
        _with_adapter(nodes[m]) for node in speakers for m in _declared(node, _GETTERS) if m in nodes
    ]:
        return list(dict.fromkeys(declared))
    closed = {block for block in blocks if not _is_projection(block)}
    reached = root.walk(lambda node: node not in closed and not _is_projection(node))
    projections = [node for node in reached if _is_projection(node)]
    vocabularies = {m.num_embeddings for m in nodes if isinstance(m, nn.Embedding)}
    wide = [node for node in projections if getattr(node.module, "out_features", None) in vocabularies]
    # A stage of a U-Net has blocks between projections of its own, which lead on to the next stage.
    stages = {each for block in closed for each in _ancestors(block) if _is_listed(each)}
    projections = [node for node in projections if node in wide or stages.isdisjoint(_ancestors(node))]
    named = [node for node in projections if any(map(_HEAD_KEY.fullmatch, node.name.split(".")))]
    # A library's model without a head ends in something else, such as a pooler.
    last = [] if root in speakers else [node for node in projections[-1:] if _follows(node, blocks, root)]
    return ([node for node in named if node in wide] or named or wide or last)[-1:]


def find_embeddings(root: Node, blocks: list[Node]) -> list[Node]:
    """The tables that the model says take its input tokens. Failing that, its largest outside the blocks."""
    nodes = {node.module: node for node in root.walk()}
    speakers = [node for node in nodes.values() if hasattr(node.cls, _TABLE_GETTER)]
    declared = [nodes[m] for node in speakers for m in _declared(node, [_TABLE_GETTER]) if m in nodes]
    closed = set(blocks)
    if not declared:
        tables = [node for node in root.walk(lambda node: node not in closed) if _is_table(node)]
        tables = [node for node in tables if not _POSITIONS_KEY.search(node.name.rpartition(".")[2])]
        declared = sorted(
            tables, key=lambda node: -max((p.numel() for p in node.module.parameters()), default=0)
        )[:1]
    return list(dict.fromkeys(_with_table_adapter(node) for node in declared if _is_table(node)))


def _is_table(node: Node) -> bool:
    inner = node.children.get("base_layer") or node.children.get("original_module")
    return isinstance(node.module, nn.Embedding | nn.EmbeddingBag) if inner is None else _is_table(inner)


def _with_table_adapter(node: Node) -> Node:
    while node.parent is not None and _is_table(node.parent):
        node = node.parent
    return node


def _declared(node: Node, getters: Iterable[str]) -> Iterator[nn.Module]:
    for name in getters:
        try:
            found = getattr(node.module, name)()
        except (AttributeError, NotImplementedError, TypeError):
            continue
        parts = found if isinstance(found, tuple | list | nn.ModuleList) else [found]
        yield from (part for part in parts if isinstance(part, nn.Module) and list(part.parameters()))


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield (node := node.parent)


def _is_listed(node: Node) -> bool:
    return node.parent is not None and isinstance(node.parent.module, nn.ModuleList)


def _is_projection(node: Node) -> bool:
    inner = node.children.get("base_layer") or node.children.get("original_module")
    if inner is not None:
        return _is_projection(inner)
    return isinstance(node.module, nn.Linear) or bool(_LINEAR_CLASS.search(node.cls.__name__))


def _with_adapter(node: Node) -> Node:
    while node.parent is not None and _is_projection(node.parent):
        node = node.parent
    return node


def _follows(node: Node, blocks: list[Node], root: Node) -> bool:
    order = list(root.walk())
    return all(order.index(block) <= order.index(node) for block in blocks[-1:])
