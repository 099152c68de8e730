"""Recognizes a single module as a norm, an activation, attention, an MLP or experts.

The evidence is what authors call their classes and attributes, then what a module holds.
"""

import re
from dataclasses import dataclass
from functools import cache

from torch import nn
from torch.nn.parameter import is_lazy

from ckconf.transform.tree import Node

_NORM_CLASS = re.compile(r"Norm(?!al)|(Layer|Batch|Group|RMS|Instance)[Nn]orm|(^|[a-z])LN$")
_ADAPTIVE_CLASS = re.compile(r"Ada(ptive)?[A-Z]|RMSNorm$")
_ACTIVATION_CLASS = re.compile(
    r"[Ee]LU|SiLU|Silu|[GR]elu|Swish|Mish|Sigmoid|Tanh|Snake|GLU|Activation(Function)?$|Act$"
)
_ATTENTION_CLASS = re.compile(r"Attention|Attn|(MHA|MHSA|MLA|MSA|GQA)$")
_ATTENTION_KEY = re.compile(r"(\w+_)?(attention|attn|att|mha|mhsa)(_?\d+)?|sa", re.IGNORECASE)
_QUERY_KEY = re.compile(r"(\w+_)?(w?q|w?qkv|query|queries|query_key_value)(_\w+)?", re.IGNORECASE)
_MLP_CLASS = re.compile(
    r"(MLP|Mlp|Feed[Ff]orward|FFN?|Ffn|GLU|Mo[Ee]|MOE|Intermediate)(Block|Layer|Net|Network|Module|V?\d[dD]?)?$"
)
_MLP_KEY = re.compile(r"(\w+_)?(mlp|ff|ffn|ffwd|feed_?forward|moe)s?(_?\d+|_context)?", re.IGNORECASE)
_EXPERTS_CLASS = re.compile(r"Experts$|ExpertGLU$")
_EXPERTS_KEY = re.compile(r"(?!shared)(\w+_)?experts|expert_?\d+", re.IGNORECASE)
_BLOCK_CLASS = re.compile(r"(Block|Layer|Bottleneck|Unit|Cell)(\d[dD]|V\d)?$")
_SIDE_BY_SIDE_KEY = re.compile(r"(\w*_)?(heads?|branch(es)?)_?\d*\w?", re.IGNORECASE)
_CONNECTOR_CLASS = re.compile(r"(Embed(dings?|der)?|Merger|Merging|Projector)$")
_PROJECTION_CLASS = re.compile(r"Linear|Conv")
_CONVOLUTION_CLASS = re.compile(r"Conv(Transpose|\d[dD]|Layer|Norm|B[Nn])(?!.*Block)")
_ADAPTER_BASES = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")


@dataclass(frozen=True)
class Makeup:
    """What a module holds, counting itself and everything below it."""

    layers: int  # modules with a weight matrix
    parameters: int
    has_norm: bool


class Parts:
    """Answers questions about the nodes of one tree."""

    def __init__(self) -> None:
        self._contents: dict[Node, Makeup] = {}
        self._whole: dict[Node, bool] = {}

    def contents(self, node: Node) -> Makeup:
        if node not in self._contents:
            self._contents[node] = self._count(node)
        return self._contents[node]

    def _count(self, node: Node) -> Makeup:
        if (adapted := _adapted_layer(node)) is not None:
            return self.contents(adapted)
        below = [self.contents(child) for child in set(own_children(node).values())]
        own = [p for p in node.module.parameters(recurse=False) if not is_lazy(p)]
        named_norm = _named(node, _NORM_CLASS)
        # Quantized, lazy and flattened layers have no 2-D parameter to show.
        is_layer = any(p.ndim > 1 for p in own) or (not below and _named(node, _PROJECTION_CLASS))
        layers = sum(child.layers for child in below) + (is_layer and not (named_norm and not below))
        return Makeup(
            layers=layers,
            parameters=sum(p.numel() for p in own) + sum(child.parameters for child in below),
            has_norm=_is_norm(node, layers) or any(child.has_norm for child in below),
        )

    def is_norm(self, node: Node) -> bool:
        return _is_norm(node, self.contents(node).layers)

    def is_activation(self, node: Node) -> bool:
        contents = self.contents(node)
        if contents.layers or contents.has_norm:
            return False
        return _named(node, _ACTIVATION_CLASS) or _defined_in(node, "torch.nn.modules.activation")

    def is_attention(self, node: Node) -> bool:
        if self.is_norm(node) or self.is_whole_layer(node):
            return False
        if _named(node, _ATTENTION_CLASS):
            return True
        has_query = any(_QUERY_KEY.fullmatch(key) for key in node.children)
        return self._is_composite(node) and (has_query or _keyed(node, _ATTENTION_KEY))

    def is_mlp(self, node: Node) -> bool:
        if not self._is_composite(node) or _named(node, _ATTENTION_CLASS) or self.is_whole_layer(node):
            return False
        return _named(node, _MLP_CLASS) or _keyed(node, _MLP_KEY)

    def looks_like_mlp(self, node: Node) -> bool:
        """Linear layers and little else, whatever it is called."""
        layers = [child for child in node.children.values() if self.contents(child).layers]
        return len(layers) > 1 and all(isinstance((_adapted_layer(n) or n).module, nn.Linear) for n in layers)

    def is_experts(self, node: Node) -> bool:
        return self.contents(node).layers > 0 and (_named(node, _EXPERTS_CLASS) or _keyed(node, _EXPERTS_KEY))

    def is_part(self, node: Node) -> bool:
        """Something that a block may hold several of, without being a stack of blocks."""
        if self.is_experts(node) or any(
            _keyed(node, key) for key in (_ATTENTION_KEY, _MLP_KEY, _SIDE_BY_SIDE_KEY)
        ):
            return not self.is_whole_layer(node)
        return not is_named_like_block(node) and (self.is_attention(node) or self.is_mlp(node))

    def _is_composite(self, node: Node) -> bool:
        return self.contents(node).layers > 0 and not is_stock_layer(node)

    def is_whole_layer(self, node: Node) -> bool:
        """Whether it has both attention and an MLP, and so is neither, whatever its name says."""
        if node not in self._whole:
            children = own_children(node).values()
            self._whole[node] = any(map(self.is_attention, children)) and any(map(self.is_mlp, children))
        return self._whole[node]


def is_named_like_block(node: Node) -> bool:
    return bool(_BLOCK_CLASS.search(node.cls.__name__))


def is_named_like_convolution(node: Node) -> bool:
    """A convolution or two with their padding, norm or activation."""
    return bool(_CONVOLUTION_CLASS.search(node.cls.__name__))


def named_half(node: Node) -> str | None:
    """`attention` or `mlp`, if that is what its class is called."""
    return "attention" if _named(node, _ATTENTION_CLASS) else "mlp" if _named(node, _MLP_CLASS) else None


def is_connector(node: Node) -> bool:
    """What leads into a stack or out of it, and may repeat with the stacks."""
    return bool(_CONNECTOR_CLASS.search(node.cls.__name__))


def is_stock_layer(node: Node) -> bool:
    """One of torch's own layers, such as `Linear`, or a thin variation on it."""
    node = _adapted_layer(node) or node
    if own_children(node):
        return False
    return _defined_in(node, "torch.nn.modules") or node.cls.__name__.endswith(("Linear", "Conv1D"))


def own_children(node: Node) -> dict[str, Node]:
    """The children that are part of the architecture: adding adapters must not change any role."""
    if _adapted_layer(node):
        return {}
    return {key: child for key, child in node.children.items() if key != "parametrizations"}


def _is_norm(node: Node, layers: int) -> bool:
    # An adaptive norm projects its scale and shift, whereas `PreNorm(attention)` is no norm.
    projects = _named(node, _ADAPTIVE_CLASS) and layers <= 2
    on_weights = _defined_in(node, "torch.nn.utils.parametrizations")
    return _named(node, _NORM_CLASS) and (projects or not layers) and not on_weights


def _adapted_layer(node: Node) -> Node | None:
    """The layer inside one of PEFT's."""
    if any(cls.__name__ in _ADAPTER_BASES for cls in node.cls.__mro__):
        return node.children.get("base_layer") or node.children.get("original_module")
    return None


def _lineage(node: Node) -> tuple[type, ...]:
    cls: type = node.cls
    return _module_bases(cls)


@cache
def _module_bases(cls: type) -> tuple[type, ...]:
    return tuple(base for base in cls.__mro__ if issubclass(base, nn.Module) and base is not nn.Module)


def _named(node: Node, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(cls.__name__) for cls in _lineage(node))


def _defined_in(node: Node, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in _lineage(node))


def _keyed(node: Node, pattern: re.Pattern[str]) -> bool:
    """Whether its attribute is so named, or the list that holds it."""
    holder, _, key = node.name.rpartition(".")
    in_list = node.parent is not None and isinstance(node.parent.module, nn.ModuleList)
    return bool(pattern.fullmatch(holder.rpartition(".")[2] if in_list else key))
