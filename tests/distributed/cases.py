"""The runs that the ranks make. Starting processes is the slow part, so one launch makes them all."""

from dataclasses import dataclass, fields, replace
from itertools import product


def on_blocks(**keys):
    return {"rules": {"blocks": {"match": {"role": "block"}, **keys}}}


POLICIES = {
    "full": "full",
    "selective": "selective",
    "sqrt": "sqrt",
    "disk": "disk",
    "reentrant": on_blocks(mode="reentrant"),
    "disk_only": on_blocks(mode="none", offload="disk"),
    "selective_disk": on_blocks(mode="selective", offload="disk"),
    "selective_sqrt": on_blocks(mode="selective", group="sqrt"),
    "drop_output": on_blocks(drop_output=True),
    "nested": "nested",
    "offload": "offload",
    "weights": {
        "defaults": ["full"],
        "rules": {"all": {"match": {"name": ""}, "mode": "none", "offload_weights": "disk"}},
    },
    "optimizer": "offload_optimizer",
    "trained": {"defaults": ["offload_weights", "offload_optimizer"]},
}


@dataclass(frozen=True)
class Case:
    parallel: str
    model: str = "stack"
    policy: str | None = None
    apply_first: bool = True  # before the parallel wrapper
    option: str | None = None  # "link", "no_sync", "mixed_precision" or a flag of DDP's; `+` joins two
    sized: bool = False  # whether to estimate and measure it too

    def __str__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = ((field.name, value) for field, value in values if value != field.default)
        return "-".join(value if isinstance(value, str) else f"{name}={value}" for name, value in changed)

    @property
    def options(self):
        return set((self.option or "").split("+"))

    @property
    def baseline(self):
        return replace(self, policy=None, apply_first=True)


PARALLEL = ("ddp", "fsdp")
MAIN_POLICIES = ("full", "selective", "sqrt", "disk")
FURTHER_POLICIES = ("reentrant", "disk_only", "selective_disk", "selective_sqrt", "drop_output", "nested")

SIZED = [
    Case(parallel, model, policy, sized=True)
    for parallel, model, policy in product(PARALLEL, ("stack", "perceiver"), MAIN_POLICIES)
]
WITH_COLLECTIVES = [
    Case(parallel, model, policy)
    for parallel, model in [("ddp", "all_reduce"), ("ddp", "functional"), ("fsdp", "all_gather")]
    for policy in ("full", "selective")
]
WITH_UNEQUAL_CHECKS = [Case("ddp", "unwritten", "full"), Case("fsdp", "unwritten", "reentrant")]
READING_A_WEIGHT = Case("fsdp", "post_norm", "selective_sqrt")
APPLIED_LAST = [
    Case(parallel, "perceiver", policy, apply_first=False)
    for parallel, policy in product(PARALLEL, ("sqrt", "reentrant"))
]
WITH_OPTIONS = [
    Case(parallel, model, policy, option=option)
    for parallel, model, option in [
        ("ddp", "routed", "find_unused_parameters"),
        ("ddp", "perceiver", "no_sync"),
        ("fsdp", "stack", "no_sync"),
        ("fsdp", "stack", "mixed_precision"),
    ]
    for policy in ("selective", "sqrt")
]
WITH_WEIGHTS = [
    Case("ddp", "frozen", "weights"),
    Case("ddp", "frozen", "weights", option="link"),
    Case("ddp", "frozen", "weights", apply_first=False),
    Case("ddp", policy="optimizer", option="link"),
    *(Case("ddp", policy="trained", apply_first=first, option="link") for first in (True, False)),
    *(
        Case("ddp", policy="trained", apply_first=False, option=f"link+{flag}")
        for flag in ("no_sync", "gradient_as_bucket_view", "static_graph", "find_unused_parameters")
    ),
]
REFUSED = [
    Case("fsdp", "stack", policy, apply_first=first)
    for policy, first in product(("weights", "optimizer"), (True, False))
]
ON_CPU = [
    *WITH_WEIGHTS,
    *SIZED,
    *WITH_COLLECTIVES,
    *WITH_UNEQUAL_CHECKS,
    READING_A_WEIGHT,
    Case("fsdp", "kept", "sqrt"),
    *APPLIED_LAST,
    *WITH_OPTIONS,
    *(Case("fsdp", policy=policy) for policy in FURTHER_POLICIES),
    Case("ddp", "perceiver", "full", option="static_graph"),
]
ON_GPUS = [
    Case(parallel, "sync_batch_norm", policy)
    for parallel, policy in product(PARALLEL, (*MAIN_POLICIES, "reentrant", "offload"))
]
CASES = {"cpu": ON_CPU + REFUSED, "cuda": ON_GPUS}
