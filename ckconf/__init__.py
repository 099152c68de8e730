"""Activation checkpointing and offloading for any PyTorch model, from a YAML policy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckconf.errors import BudgetError, CkconfError, CkconfWarning, PolicyError, RecomputeError

if TYPE_CHECKING:
    from ckconf.api import apply
    from ckconf.memory import Estimate, Measurement, Step, estimate, measure
    from ckconf.planner import plan
    from ckconf.policy import Policy, load_policy
    from ckconf.transform import Handle
    from ckconf.transform.loading import loading
    from ckconf.verification import Verification, verify

__all__ = [
    "BudgetError",
    "CkconfError",
    "CkconfWarning",
    "Estimate",
    "Handle",
    "Measurement",
    "Policy",
    "PolicyError",
    "RecomputeError",
    "Step",
    "Verification",
    "apply",
    "estimate",
    "load_policy",
    "loading",
    "measure",
    "plan",
    "verify",
]

# Imported on first use, so that loading and checking a policy does not wait for torch.
_HOMES = {
    "Estimate": "ckconf.memory",
    "Handle": "ckconf.transform",
    "Measurement": "ckconf.memory",
    "Policy": "ckconf.policy",
    "Step": "ckconf.memory",
    "Verification": "ckconf.verification",
    "apply": "ckconf.api",
    "estimate": "ckconf.memory",
    "load_policy": "ckconf.policy",
    "loading": "ckconf.transform.loading",
    "measure": "ckconf.memory",
    "plan": "ckconf.planner",
    "verify": "ckconf.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckconf' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
