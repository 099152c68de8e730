"""`ckconf verify`, and `train.verify=true`."""

from ckconf.cli.planning import chosen_policy
from ckconf.cli.session import Session
from ckconf.devices.local import usable_bytes
from ckconf.errors import BudgetError, CkconfError, RecomputeError
from ckconf.jobs.batches import resized, rows_of
from ckconf.jobs.workload import Batch
from ckconf.memory import estimate, largest_batch
from ckconf.policy import Policy
from ckconf.report.documents import assignment_document
from ckconf.report.json_text import Document
from ckconf.transform import applied
from ckconf.verification import verify as verify_steps


def verify(session: Session) -> None:
    job = session.job
    job.require_runnable()
    trial = session.trial(chosen_policy(session).policy)
    assert trial.assignment is not None
    session.terminal.assignment(trial.assignment)
    job.model.to(job.device)
    result = verification(session, trial.policy, next(job.batches()))
    if session.settings.report:
        session.write_page([session.estimated(trial)], trial.policy)
    session.emit(result | assignment_document(trial.assignment))
    require_same(result)


def verification(session: Session, policy: Policy, batch: Batch) -> Document:
    """Compares a step on the job's model with and without the policy."""
    job = session.job
    size = _size_that_fits(session, policy, batch)
    if size < rows_of(batch):
        session.terminal.notes(
            [f"verifying on a batch of {size}, since {rows_of(batch)} would not fit with no policy"]
        )
    step = job.step(job.placed(resized(batch, size), job.device))
    with applied(job.model, policy, offload_dir=session.settings.train.offload_dir):
        result = verify_steps(job.model, step)
    if result.ok:
        session.terminal.line("Verified", str(result).removeprefix("ok: "), "green")
    return {"ok": result.ok, "message": str(result), "region": result.region, "batch_size": size}


def require_same(result: Document) -> None:
    if not result["ok"]:
        raise RecomputeError(result["message"])


def _size_that_fits(session: Session, policy: Policy, batch: Batch) -> int:
    job, budget = session.job, session.budget(policy)
    room = budget.spare(0) if budget else usable_bytes(job.device)
    step = job.step(job.placed(batch, device=None))
    try:
        if estimate(job.outline, step, Policy(), target=job.target).peak_bytes <= room:
            return rows_of(batch)
        return largest_batch(job.outline, step, Policy(), budget=max(room, 0), target=job.target).size
    except BudgetError:
        return 1
    except CkconfError:  # a model that cannot be estimated can still be verified
        return rows_of(batch)
