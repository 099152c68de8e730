"""Results as JSON. Programs read these keys: add to them freely, but rename or remove only with VERSION."""

from dataclasses import asdict
from typing import Any

from ckconf.memory.limits import Fit
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room
from ckconf.policy import Policy
from ckconf.report.json_text import Document
from ckconf.report.results import Candidate, Subject, saving
from ckconf.transform import Assignment


def subject_document(subject: Subject) -> Document:
    return {"subject": asdict(subject)}


def policy_keys(policy: Policy) -> list[tuple[str, Any, str]]:
    """Each key that the policy spells out, with its value and the file that set it."""
    data = policy.to_dict()
    keys = (
        [("description", policy.description, policy.origin(None, "description"))]
        if policy.description
        else []
    )
    for name, rule in data["rules"].items():
        keys += [(f"rules.{name}.{key}", value, policy.origin(name, key)) for key, value in rule.items()]
    return keys + [
        (f"validate.{key}", value, policy.origin(None, key))
        for key, value in data.get("validate", {}).items()
    ]


def assignment_document(*assignments: Assignment, policy: Policy | None = None) -> Document:
    """Of one policy, on one model or several."""
    policy, rulings = policy or assignments[0].policy, [r for each in assignments for r in each.placements]
    rules = [
        {
            "name": rule.name,
            "mode": rule.mode,
            "offload": rule.offload,
            "offload_weights": rule.offload_weights,
            "offload_optimizer": rule.offload_optimizer,
            "modules": [ruling.name for ruling in rulings if ruling.rule.name == rule.name],
        }
        for rule in policy.rules
    ]
    return {
        "policy": policy.to_dict(),
        "policy_source": policy.source,
        "origins": {key: origin for key, _, origin in policy_keys(policy)},
        "rules": rules,
        "notes": [note for each in assignments for note in each.notes],
    }


def peaks_document(
    estimate: Estimate | None, baseline: Estimate | None, budget: Room | None, fit: Fit | None = None
) -> Document:
    """`fits` is of the budget and the capacity together, and null if there is neither."""
    spares = [budget.spare(estimate.peak_bytes)] if budget and estimate else []
    spares += [fit.spare] if fit else []
    return {
        "baseline_peak_bytes": baseline and baseline.peak_bytes,
        "estimated_peak_bytes": estimate and estimate.peak_bytes,
        "estimated_reserved_bytes": estimate and estimate.reserved_bytes,
        "saving": estimate and baseline and saving(estimate.peak_bytes, baseline),
        "budget_bytes": budget and budget.budget,
        "reserve_bytes": budget.reserve if budget else fit and fit.room.reserve,
        "card": fit and fit.room.card,
        "capacity_bytes": fit and fit.room.capacity,
        "fits": min(spares) >= 0 if spares else None,
        "spare_bytes": min(spares, default=None),
    }


def largest_document(trial: Candidate) -> Document:
    own, plain = trial.largest, trial.baseline_largest
    return {
        "largest_batch": own and own.batch,
        "baseline_largest_batch": plain and plain.batch,
        "longest_sequence": own and own.length,
        "baseline_longest_sequence": plain and plain.length,
        "longest_sequence_host_bytes": own and own.sequence and own.sequence.estimate.host_bytes,
    }


def estimate_document(estimate: Estimate) -> Document:
    return {
        "peak_bytes": estimate.peak_bytes,
        "reserved_bytes": estimate.reserved_bytes,
        "by_device": dict(estimate.by_device),
        "target": estimate.target,
        "world_size": estimate.world_size,
        "capacity_bytes": estimate.capacity_bytes,
        "fits": estimate.fits,
        "peak_phase": estimate.peak_phase,
        "resident_bytes": estimate.resident_bytes,
        "activation_bytes": estimate.activation_bytes,
        "host_bytes": estimate.host_bytes,
        "disk_bytes": estimate.disk_bytes,
        "flops": estimate.flops,
        "recomputed_flops": estimate.recomputed_flops,
        "step_seconds": estimate.step_seconds,
        "copy_wait_seconds": estimate.copy_wait_seconds,
        "by_kind": dict(estimate.by_kind),
        "by_module": dict(estimate.by_module),
        "assumptions": list(estimate.assumptions),
        "advice": list(estimate.advice),
    }


def trial_document(trial: Candidate, baseline: Estimate, budget: Room | None) -> Document:
    return {
        "name": trial.name,
        **peaks_document(trial.estimate, baseline, budget, trial.fit),
        "measured_peak_bytes": trial.measured_peak_bytes,
        "step_seconds": trial.step_seconds,
        "estimate": trial.estimate and estimate_document(trial.estimate),
        "error": trial.problem,
    }
