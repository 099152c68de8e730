"""For each architecture, built tiny: how far is the estimate from the measured peak?

python -m benchmarks.estimate_coverage           # goes on from where the last run stopped, then prints totals
python -m benchmarks.estimate_coverage --again   # also repeats those that had a fault
python -m benchmarks.estimate_coverage T5ForConditionalGeneration timm/convnext
"""

import argparse
import json
import time
import warnings
import zlib
from pathlib import Path
from typing import Any

import ckconf
from benchmarks.architectures import NotTiny, _classes_for, build, timm_families
from ckconf.memory import PeakMeter, run_step
from ckconf.transform import applied

RESULTS = Path(__file__).parent / "results" / "estimate_coverage.jsonl"
POLICIES = ("none", "full", "selective")
TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM", "image-text": "IMAGE_TEXT_TO_TEXT"}
TOLERANCE = 0.02
UNSTEADY_STEPS = 2  # in which regions check themselves

Row = dict[str, Any]


def architectures() -> dict[str, str]:
    """Each with its family, in an order that makes any beginning a fair sample."""
    families = {name: task for task, table in TASKS.items() for name in _classes_for(table).values()}
    families |= dict.fromkeys(timm_families(), "timm")
    return dict(sorted(families.items(), key=lambda pair: zlib.crc32(pair[0].encode())))


def examine(name: str) -> Row:
    """For each policy under which it trains, the estimate's error as a share, or why there is no estimate."""
    try:
        model, batch, loss = build(name)
    except NotTiny:
        return {"name": name}
    step, row = ckconf.Step(batch, loss), {"name": name}
    for policy in POLICIES:
        try:  # first, since a real step may fill a cache that a user's model has not yet
            estimated: Any = ckconf.estimate(model, step, policy).peak_bytes
        except ckconf.CkconfError as error:
            estimated = str(error)[:300]
        try:
            measured = _measured(model, step, policy)
        except ckconf.CkconfError:
            continue
        row[policy] = estimated if isinstance(estimated, str) else round(estimated / measured - 1, 4)
    return row


def _measured(model: Any, step: ckconf.Step, policy: str) -> int:
    """As `ckconf.measure`, but only the last step runs under the profiler, which is slow."""
    with applied(model, ckconf.load_policy(policy)):
        for _ in range(0 if policy == "none" else UNSTEADY_STEPS):
            run_step(model, step)
        model.zero_grad()
        with PeakMeter(model, step.batch) as meter:
            run_step(model, step)
    model.zero_grad()
    return meter.measurement.peak_bytes


def is_declined(row: Row) -> bool:
    return any(isinstance(row.get(policy), str) for policy in POLICIES)


def has_fault(row: Row) -> bool:
    return is_declined(row) or any(abs(row.get(policy, 0)) > TOLERANCE for policy in POLICIES)


def summary(rows: dict[str, Row], families: dict[str, str]) -> str:
    lines = ["| models | listed | tried | train when tiny | within 2% | declined |", "| --- " * 6 + "|"]
    for family in (*TASKS, "timm", "all"):
        listed = [name for name in families if family in (families[name], "all")]
        tried = [rows[name] for name in listed if name in rows]
        built = [row for row in tried if "none" in row]
        counts = len(listed), len(tried), len(built), len(built) - sum(map(has_fault, built))
        lines.append(f"| {family} | {' | '.join(map(str, counts))} | {sum(map(is_declined, built))} |")
    return "\n".join([*lines, *(json.dumps(row) for row in rows.values() if has_fault(row))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="examine only these")
    parser.add_argument("--again", action="store_true", help="first repeat those that had a fault")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after about this long")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options, started = parser.parse_args(), time.monotonic()
    warnings.simplefilter("ignore")
    options.results.touch()
    rows = {row["name"]: row for row in map(json.loads, options.results.read_text().splitlines())}
    families = architectures()
    repeats = [name for name, row in rows.items() if options.again and has_fault(row)]
    for name in options.names or [*repeats, *(name for name in families if name not in rows)]:
        if time.monotonic() - started > options.seconds:
            break
        rows[name] = examine(name)
        options.results.write_text("".join(f"{json.dumps(rows[each])}\n" for each in sorted(rows)))
    print(summary(rows, families))


if __name__ == "__main__":
    main()
