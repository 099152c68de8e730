"""The checkpointing that a model brings with it, which must not recompute a region a second time."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckconf._torch.modules import remove_forward_pre_hook
from ckconf.transform.folding import summarize_names
from ckconf.transform.roles import Roles
from ckconf.transform.tree import Node, build_tree

# What transformers and diffusers, timm, and torchvision's DenseNet call their switch.
_SWITCHES = ("gradient_checkpointing", "grad_checkpointing", "memory_efficient")
# The attribute that names a module's suspended switches. It goes with the module into copies and files.
_SUSPENDED = "_ckconf_suspended"


@dataclass(frozen=True)
class OwnCheckpointing:
    """The switches that give way, as (module, attribute). None do unless one bears on a region."""

    switches: tuple[tuple[nn.Module, str], ...] = ()
    uncached: tuple[nn.Module, ...] = ()  # models that fill no key/value cache in training while they are on

    @property
    def offloads(self) -> bool:
        return any(_offloads(module) for module, _ in self.switches)

    def suspend(self) -> None:
        """Switch it off until `resume`. The cache stays off."""
        for module, attribute in self.switches:
            setattr(module, attribute, False)
            vars(module)[_SUSPENDED] = (*vars(module).get(_SUSPENDED, ()), attribute)
        for module in self.uncached:
            module.register_forward_pre_hook(train_without_cache, with_kwargs=True)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Switch it off for the length of a block. The cache stays off."""
        hooks = [m.register_forward_pre_hook(train_without_cache, with_kwargs=True) for m in self.uncached]
        try:
            for module, attribute in self.switches:
                setattr(module, attribute, False)
            yield
        finally:
            for module, attribute in self.switches:
                setattr(module, attribute, True)
            for hook in hooks:
                hook.remove()

    def __str__(self) -> str:
        attributes = ", ".join(dict.fromkeys(attribute for _, attribute in self.switches))
        return f"the model's own checkpointing ({attributes}) is on too"


def resume(modules: Iterable[nn.Module]) -> None:
    """Switch on again what any policy has suspended on these modules."""
    for module in modules:
        for attribute in vars(module).pop(_SUSPENDED, ()):
            setattr(module, attribute, True)
        remove_forward_pre_hook(module, train_without_cache)


def train_without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. Saved models refer to it by this name."""
    if not (module.training and torch.is_grad_enabled()):
        return None
    if args and "use_cache" in _parameters(module)[: len(args)]:
        return None
    return args, kwargs | {"use_cache": False}


def find_own_checkpointing(root: Node, recomputed: set[Node]) -> OwnCheckpointing:
    switches = [(node, name) for node in root.walk() for name in _SWITCHES if _is_on(node.module, name)]
    if not switches or _lineage(recomputed).isdisjoint(node for node, _ in switches):
        return OwnCheckpointing()
    # What is no block, such as a speech model's convolutions, no policy of blocks would take over.
    replaced = _lineage(recomputed.union(Roles(root).blocks))
    switches = [(node, name) for node, name in switches if node in replaced]
    models = dict.fromkeys(model for node, _ in switches for model in _caching_models(node))
    # PEFT's tuners call `forward` itself, which runs no hook.
    uncached = [node.tuner or node.module for node in models]
    return OwnCheckpointing(tuple((node.module, name) for node, name in switches), tuple(uncached))


def all_own_checkpointing(model: nn.Module) -> OwnCheckpointing:
    """What must be off for the step with nothing recomputed, of which savings and percentages are shares."""
    root = build_tree(model)
    return find_own_checkpointing(root, set(root.walk()))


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


def _offloads(module: nn.Module) -> bool:
    """transformers keeps no record of `offload=True` but the function that it checkpoints with."""
    function = vars(module).get("_gradient_checkpointing_func")
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is not None and "save_on_cpu" in code.co_names


def _caching_models(node: Node | None) -> Iterator[Node]:
    """transformers' models that are or hold the node, from the innermost, as far as they take `use_cache`.

    An outer one may make the cache itself, as around the text model of a vision-language model.
    """
    while node is not None:
        if hasattr(node.cls, "main_input_name"):
            if "use_cache" not in _parameters(node.module):
                return
            yield node
        node = node.parent


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def _lineage(nodes: set[Node]) -> set[Node]:
    """The nodes, and all above and below them."""
    related = {below for node in nodes for below in node.walk()}
    for node in nodes:
        while node.parent:
            node = node.parent
            related.add(node)
    return related
