"""Decides, op by op, what the `keep` entries of a selective region cover."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from ckconf.graph.ops import OpFacts, family_named

# Ops that torch breaks up before anything can see them, by the name that users know.
_COMPOSITES = ("aten::linear", "aten::matmul", "aten::scaled_dot_product_attention", "aten::conv")
# What a CPU's dropout does besides drawing: it makes room for the mask, scales it and applies it.
_AROUND_A_MASK = ("aten::empty_like", "aten::div_", "aten::mul")


@dataclass(frozen=True, kw_only=True)
class KeptOps:
    """One entry of `keep`, with its regex already resolved to submodules."""

    ops: frozenset[str]  # families, and names such as "aten::topk"
    inside: tuple[str, ...] | None = None  # names for the region's get_submodule(); None is anywhere
    every: int = 1
    label: str | None = None  # the entry as the user wrote it; None for the default families


@cache
def _names(ops: frozenset[str]) -> frozenset[str]:
    composites = (family_named(op) for op in ops if op.startswith(_COMPOSITES) and op != "aten::convolution")
    return ops | {family for family in composites if family is not None}


class _Entry:
    __slots__ = ("calls", "inside", "kept", "names")

    def __init__(self, kept: KeptOps) -> None:
        self.kept = kept
        self.names = _names(kept.ops)
        self.calls = 0
        self.inside = None if kept.inside is None or "" in kept.inside else frozenset(kept.inside)


class KeepFilter:
    """Follows one call of a region. If it `is_compiled`, attention's dropout is held as its mask alone."""

    def __init__(self, keep: Sequence[KeptOps], *, is_compiled: bool = False) -> None:
        self._is_compiled = is_compiled
        self._entries = [_Entry(kept) for kept in keep]
        self._names_ops = any("::" in name for entry in self._entries for name in entry.names)
        self._scalings = 0
        self._attention_kept: bool | None = None

    def used(self) -> list[KeptOps]:
        return [entry.kept for entry in self._entries if entry.calls]

    def keeps(self, facts: OpFacts, running: Collection[str] = ()) -> bool:
        """Whether the call's next op is kept. `running` names the submodules that it is inside."""
        # Without a fused kernel, scaled_dot_product_attention arrives in pieces: query and key each
        # scaled by `mul.Scalar` (Python's `*` is `mul.Tensor`), then all from one `bmm` to the next.
        family = facts.family
        if family == "matmul":
            scalings, self._scalings = self._scalings, 0
            if self._attention_kept is not None:
                kept, self._attention_kept = self._attention_kept, None
                return kept or self._matches(facts.names, None, running)
            if scalings >= 2 and "aten::bmm" in facts.names:
                self._attention_kept = self._matches(frozenset(), "attention", running)
                family = None
        elif "aten::mul.Scalar" in facts.names:
            self._scalings += 1
        elif self._is_compiled and facts.name in _AROUND_A_MASK:
            return self._matches(facts.names, None, running)
        if family is None and not self._names_ops:
            return bool(self._attention_kept)
        return self._matches(facts.names, family, running) or bool(self._attention_kept)

    def _matches(self, names: frozenset[str], family: str | None, running: Collection[str]) -> bool:
        kept = False
        for entry in self._entries:
            is_inside = entry.inside is None or not entry.inside.isdisjoint(running)
            if is_inside and (family in entry.names or not names.isdisjoint(entry.names)):
                kept |= entry.calls % entry.kept.every == 0
                entry.calls += 1
        return kept
