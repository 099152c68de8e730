"""Finds `role: head`: the projection to the vocabulary or the classes."""

import re
from collections.abc import Iterator

from torch import nn

from ckconf.transform.tree import Node

# How transformers and timm have a model name its head.
_GETTERS = ("get_output_embeddings", "get_classifier")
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
    if declared := [_with_adapter(nodes[m]) for node in speakers for m in _declared(node) if m in nodes]:
        return list(dict.fromkeys(declared))
    closed = {block for block in blocks if not _is_projection(block)}
    reached = root.walk(lambda node: node not in closed and not _is_projection(node))
    projections = [node for node in reached if _is_projection(node)]
    vocabularies = {m.num_embeddings for m in nodes if isinstance(m, nn.Embedding)}
    named = [node for node in projections if any(map(_HEAD_KEY.fullmatch, node.name.split(".")))]
    wide = [node for node in projections if getattr(node.module, "out_features", None) in vocabularies]
    # A library's model without a head ends in something else, such as a pooler.
    last = [] if root in speakers else [node for node in projections[-1:] if _follows(node, blocks, root)]
    return ([node for node in named if node in wide] or named or wide or last)[-1:]


def _declared(node: Node) -> Iterator[nn.Module]:
    for name in _GETTERS:
        try:
            found = getattr(node.module, name)()
        except (AttributeError, NotImplementedError, TypeError):
            continue
        parts = found if isinstance(found, tuple | list | nn.ModuleList) else [found]
        yield from (part for part in parts if isinstance(part, nn.Module) and list(part.parameters()))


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
