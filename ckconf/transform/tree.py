"""A model's modules under the names that policies use."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from ckconf._torch.modules import is_compiled_in_place, registered_children

# Classes that hold the user's model in one attribute. They go by name, since PEFT may not be installed.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}

# `fully_shard` and `parametrize` swap a module's class for a subclass that they make up.
_CLASS_GENERATORS = (
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed._composable",
    "torch.nn.utils.parametrize",
)


@dataclass(eq=False)
class Node:
    """One module, however many paths lead to it."""

    module: nn.Module = field(repr=False)
    names: list[str]  # every canonical path, in the order met
    parent: "Node | None" = field(repr=False)  # along the first path
    children: dict[str, "Node"] = field(default_factory=dict, repr=False)
    tuner: nn.Module | None = field(default=None, repr=False)  # PEFT's wrapper around it

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def cls(self) -> type[nn.Module]:
        """The class that the model's author gave the module."""
        return next(
            cls
            for cls in type(self.module).__mro__
            if issubclass(cls, nn.Module) and not cls.__module__.startswith(_CLASS_GENERATORS)
        )

    def walk(self, descend: Callable[["Node"], bool] = lambda node: True) -> Iterator["Node"]:
        """This node and those below it, parents first and each once, wherever `descend` allows."""
        seen = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                if descend(node):
                    pending.extend(reversed(node.children.values()))

    def outermost(self, wanted: Callable[["Node"], bool]) -> list["Node"]:
        """The wanted nodes strictly below this one that lie inside no other."""
        reached = self.walk(lambda node: node is self or not wanted(node))
        return [node for node in reached if node is not self and wanted(node)]


def has_forward(module: nn.Module) -> bool:
    """False for a mere container, such as a `ModuleList`."""
    if "forward" in vars(module):
        return True
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _wrapped_attribute(module: nn.Module) -> str | None:
    return next((_WRAPPERS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)


def _unwrap(module: nn.Module) -> tuple[nn.Module, dict[str, nn.Module]]:
    """The module inside any wrappers, and its children, then any of the wrappers' (a prompt encoder)."""
    children = registered_children(module)
    attribute = _wrapped_attribute(module)
    if attribute is None or attribute not in children:
        return module, children
    inner, inner_children = _unwrap(children.pop(attribute))
    return inner, inner_children | {
        key: child for key, child in children.items() if key not in inner_children
    }


def _tuner_in(module: nn.Module | None) -> nn.Module | None:
    while module is not None and (attribute := _wrapped_attribute(module)) is not None:
        if attribute == _WRAPPERS["BaseTuner"]:
            return module
        module = registered_children(module).get(attribute)
    return None


def build_tree(model: nn.Module) -> Node:
    """The root node. Its `walk()` follows the order of `named_modules()`."""
    nodes: dict[int, Node] = {}
    ancestors: set[Node] = set()

    def visit(module: nn.Module, name: str, parent: Node | None) -> Node:
        inner, children = _unwrap(module)
        node = nodes.setdefault(id(inner), Node(inner, [], parent, tuner=_tuner_in(module)))
        if node not in ancestors:
            node.names.append(name)
            ancestors.add(node)
            for key, child in children.items():
                below = visit(child, f"{name}.{key}" if name else key, node)
                if below not in ancestors:  # a reference back to an owner is no child
                    node.children[key] = below
            ancestors.remove(node)
        return node

    return visit(model, "", None)


def canonical_names(model: nn.Module) -> dict[nn.Module, str]:
    """Each module's path, less what DDP, `torch.compile` and PEFT add. Those wrappers are left out."""
    return {node.module: node.name for node in build_tree(model).walk()}


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` or `Module.compile` has been called on any part of the model."""
    return any(
        _wrapped_attribute(module) == "_orig_mod" or is_compiled_in_place(module)
        for module in model.modules()
    )
