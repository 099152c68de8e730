"""One call of a wrapped module while torch.compile traces it. The compiler does the recomputing.

Its graph is functional, so state changes once and needs no replay, and backward recomputes from a copy of
the state as it was. The compiler guards on whatever this code reads, so it reads nothing that differs
between blocks: they then share one compilation.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ckconf._torch.compiler import (
    allow_side_effects_under_checkpoint,
    backend_is_eager,
    never_compiled,
    runs_while_tracing,
)
from ckconf._torch.saved_inputs import save_copies_of_changing_inputs
from ckconf.errors import CkconfWarning
from ckconf.graph.keep import KeepFilter
from ckconf.graph.ops import facts_of
from ckconf.runtime.modes import MODES
from ckconf.runtime.region import Region
from ckconf.runtime.replay.probe import SMALL_BYTES
from ckconf.runtime.spec import KeptOps, RegionSpec

_Keep = tuple[tuple[tuple[str, ...], int], ...]


class CompiledSpec(NamedTuple):
    """A `RegionSpec` as plain constants."""

    recomputes: bool
    keep: _Keep
    caveat: str
    # The error for `fullgraph`, if it compiles itself outside the user's graph to keep its whole rule.
    leaves_graph: str


def compiled_spec(spec: RegionSpec) -> CompiledSpec:
    mode = MODES[spec.mode]
    anywhere = [entry for entry in spec.keep if entry.inside is None]
    ignored = {
        "`offload`": spec.offload != "none",
        "`group`": spec.group is not None,
        "`drop_output`": spec.drop_output,
        "`keep` entries with `in`": len(anywhere) < len(spec.keep),
        mode.lost_when_compiled: bool(mode.lost_when_compiled),
    }
    listed = ", ".join(feature for feature, used in ignored.items() if used)
    caveat = listed and (
        f"rule '{spec.rule}': torch.compile does without {listed}, because a compiled graph decides by "
        "itself what it saves. To keep the whole rule, give it `compile: true`."
    )
    keep = tuple((tuple(sorted(entry.ops)), entry.every) for entry in anywhere)
    leaves_graph = (
        f"rule '{spec.rule}': with `compile: true` its modules leave your graph to keep {listed}, which "
        "`fullgraph=True` forbids. Drop `fullgraph=True`, or take `compile` off the rule and do without that."
        if spec.compile and listed
        else ""
    )
    return CompiledSpec(mode.recomputes_when_compiled, keep, caveat, leaves_graph)


def trace_region(spec: CompiledSpec, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if spec.caveat:
        _warn(spec.caveat)
    if not spec.recomputes:
        return forward(*args, **kwargs)
    if backend_is_eager():
        _warn('under `backend="eager"` regions save no memory, as it would repeat writes. Use "aot_eager".')
        return forward(*args, **kwargs)

    # Closed over, so that a keyword of the model's cannot be taken for one of checkpoint's.
    def run() -> Any:
        allow_side_effects_under_checkpoint(False)
        return forward(*args, **kwargs)

    save_copies_of_changing_inputs(SMALL_BYTES)
    allow_side_effects_under_checkpoint(True)
    options: Any = {"context_fn": partial(_selective_contexts, spec.keep)} if spec.keep else {}
    # A graph makes no such check. The keyword tells it from a plain checkpoint's in torch's cache on disk.
    return checkpoint(run, use_reentrant=False, determinism_check="none", **options)


@never_compiled
def note_uncompiled(region: Region) -> None:
    region.notify(
        "runs uncompiled, with its whole rule, as torch.compile met a graph break in a wrapped module. "
        "`fullgraph=True` shows where. To compile the rest, compile that module's submodules instead"
    )


@runs_while_tracing
def _warn(message: str) -> None:
    warnings.warn(message, CkconfWarning, stacklevel=1)


def _selective_contexts(keep: _Keep) -> Any:
    entries = [KeptOps(ops=frozenset(ops), every=every) for ops, every in keep]
    filters = {False: KeepFilter(entries), True: KeepFilter(entries)}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        facts = facts_of(op)
        kept = not facts.ignorable and filters[context.is_recompute].keeps(facts)
        must_save = (kept and not facts.writes) or facts.family == "collective"
        return CheckpointPolicy.MUST_SAVE if must_save else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
