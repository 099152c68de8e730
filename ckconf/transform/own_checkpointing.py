"""The checkpointing that a model brings with it, which must not recompute a region a second time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from ckconf.transform.folding import summarize_names
from ckconf.transform.tree import Node

# What transformers and diffusers, timm, and torchvision's DenseNet call their switch.
_SWITCHES = ("gradient_checkpointing", "grad_checkpointing", "memory_efficient")


@dataclass(frozen=True)
class OwnCheckpointing:
    """The switches that are on, as (module, attribute). None are listed unless one bears on a region."""

    switches: tuple[tuple[nn.Module, str], ...] = ()

    def turn(self, *, on: bool) -> None:
        for module, attribute in self.switches:
            setattr(module, attribute, on)

    @contextmanager
    def off(self) -> Iterator[None]:
        self.turn(on=False)
        try:
            yield
        finally:
            self.turn(on=True)

    def __str__(self) -> str:
        attributes = ", ".join(dict.fromkeys(attribute for _, attribute in self.switches))
        return f"the model's own checkpointing ({attributes}) is on too"


def find_own_checkpointing(root: Node, recomputed: set[Node]) -> OwnCheckpointing:
    switches = [(node, name) for node in root.walk() for name in _SWITCHES if _is_on(node.module, name)]
    if not switches or _lineage(recomputed).isdisjoint(node for node, _ in switches):
        return OwnCheckpointing()
    return OwnCheckpointing(tuple((node.module, name) for node, name in switches))


def torch_wrapper_notes(model: nn.Module, root: Node, recomputed: set[Node]) -> list[str]:
    """torch's `checkpoint_wrapper` is a module, and has no switch."""
    wrappers = [module for module in model.modules() if type(module).__name__ == "CheckpointWrapper"]
    if not wrappers:
        return []
    wrapped = {child for wrapper in wrappers for child in wrapper.children()}
    lineage = _lineage(recomputed)
    names = summarize_names(node.name for node in root.walk() if node.module in wrapped and node in lineage)
    note = (
        f"torch's checkpoint_wrapper is on {names} too, so activations there are recomputed twice. Remove it."
    )
    return [note] if names else []


def _is_on(module: nn.Module, switch: str) -> bool:
    if switch == "memory_efficient" and not hasattr(module, "call_checkpoint_bottleneck"):
        return False  # elsewhere the name chooses an attention kernel
    return vars(module).get(switch) is True


def _lineage(nodes: set[Node]) -> set[Node]:
    """The nodes, and all above and below them."""
    related = {below for node in nodes for below in node.walk()}
    for node in nodes:
        while node.parent:
            node = node.parent
            related.add(node)
    return related
