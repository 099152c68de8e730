"""Decides, op by op, what the `keep` entries of a selective region cover."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import nn

from ckconf._torch.modules import remove_forward_hooks
from ckconf.graph.ops import OpFacts, family_named
from ckconf.runtime.spec import KeptOps
from ckconf.runtime.undo import Undo

# Ops that torch breaks up before anything can see them, by the name that users know.
_COMPOSITES = ("aten::linear", "aten::matmul", "aten::scaled_dot_product_attention", "aten::conv")


@cache
def _names(ops: frozenset[str]) -> frozenset[str]:
    composites = (family_named(op) for op in ops if op.startswith(_COMPOSITES) and op != "aten::convolution")
    return ops | {family for family in composites if family is not None}


class _Entry:
    __slots__ = ("calls", "depth", "kept", "names")

    def __init__(self, kept: KeptOps) -> None:
        self.kept = kept
        self.names = _names(kept.ops)
        self.calls = 0
        self.depth = int(kept.inside is None or "" in kept.inside)

    def enter(self, *_: Any) -> None:
        self.depth += 1

    def leave(self, *_: Any) -> None:
        self.depth -= 1


class KeepFilter:
    """Follows one call of a region."""

    def __init__(self, keep: Sequence[KeptOps]) -> None:
        self._entries = [_Entry(kept) for kept in keep]
        self._names_ops = any("::" in name for entry in self._entries for name in entry.names)
        self._scalings = 0
        self._attention_kept: bool | None = None

    def follow_submodules(self, module: nn.Module, undo: Undo) -> None:
        for entry in self._entries:
            for name in filter(None, entry.kept.inside or ()):
                submodule = module.get_submodule(name)
                undo.callback(remove_forward_hooks, submodule, entry.enter, entry.leave)
                submodule.register_forward_pre_hook(entry.enter)
                submodule.register_forward_hook(entry.leave, always_call=True)

    def used(self) -> list[KeptOps]:
        return [entry.kept for entry in self._entries if entry.calls]

    @property
    def in_kept_attention(self) -> bool:
        return bool(self._attention_kept)

    def keeps(self, facts: OpFacts) -> bool:
        # Without a fused kernel, scaled_dot_product_attention arrives in pieces: query and key each
        # scaled by `mul.Scalar` (Python's `*` is `mul.Tensor`), then all from one `bmm` to the next.
        family = facts.family
        if family == "matmul":
            scalings, self._scalings = self._scalings, 0
            if self._attention_kept is not None:
                kept, self._attention_kept = self._attention_kept, None
                return kept or self._matches(facts.names, None)
            if scalings >= 2 and "aten::bmm" in facts.names:
                self._attention_kept = self._matches(frozenset(), "attention")
                family = None
        elif "aten::mul.Scalar" in facts.names:
            self._scalings += 1
        if family is None and not self._names_ops:
            return bool(self._attention_kept)
        return self._matches(facts.names, family) or bool(self._attention_kept)

    def _matches(self, names: frozenset[str], family: str | None) -> bool:
        kept = False
        for entry in self._entries:
            if entry.depth and (family in entry.names or not names.isdisjoint(entry.names)):
                kept |= entry.calls % entry.kept.every == 0
                entry.calls += 1
        return kept
