"""Compiled regions and plans beside `torch.compile` with its own memory budget.

python -m benchmarks.compiled llama --repeats 7
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import torch

import ckconf
from benchmarks import measuring, models, recipes, saved
from benchmarks.turns import seconds_in_turns

RESULTS = Path(__file__).with_name("results") / "compiled.json"

PEERS = {f"budget_{share}": recipes.compiled_blocks(share) for share in (1.0, 0.6, 0.3)}
MODES = ("none", "selective", "full")
PLANS = {
    "plan_55": ("55%", True),
    "plan_35": ("35%", True),
    "eager_55": ("55%", False),
    "eager_35": ("35%", False),
}


def _policy(name: str, workload: models.Workload, step: ckconf.Step) -> Any:
    if name in MODES:
        return {"rules": {"blocks": {"match": {"role": "block"}, "mode": name, "compile": True}}}
    share, compiles = PLANS[name]
    plain = ckconf.estimate(workload.model, step, "none")
    budget = plain.resident_bytes + float(share[:-1]) / 100 * (plain.peak_bytes - plain.resident_bytes)
    return ckconf.plan(workload.model, step, int(budget), compile=compiles, tiling=False, offload="none")


def compare(model: str, names: list[str], repeats: int) -> dict[str, dict[str, Any]]:
    """Step memory is the allocator's peak less what is resident. An estimate's error is of the whole peak."""
    original = models.build(model)
    step = ckconf.Step(original.batch, original.loss)
    workloads, rows = {}, dict[str, dict[str, Any]]()
    for name in ("plain", *names):
        workload, row, estimate, handle = recipes.twin(original), dict[str, Any](), None, None
        if name in PEERS:
            workload = PEERS[name](workload)
        elif name != "plain":
            policy = ckconf.load_policy(_policy(name, workload, step))
            estimate = ckconf.estimate(workload.model, step, policy)
            with warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning):
                handle = ckconf.apply(workload.model, policy)
        start = time.monotonic()
        measuring.warm_up(workload)
        row |= {
            "warm_up_seconds": round(time.monotonic() - start),
            "step_bytes": measuring.step_memory(workload),
        }
        if estimate is not None and handle is not None:
            peak, budget = estimate.resident_bytes + row["step_bytes"], handle.policy.validate.budget
            row |= {"estimate_error": estimate.peak_bytes / peak - 1, "notes": list(map(str, handle.notes))}
            row |= {} if budget is None else {"is_within_budget": peak <= budget}
        workloads[name], rows[name] = workload, row
        row["memory"] = row["step_bytes"] / rows["plain"]["step_bytes"]
    seconds = seconds_in_turns(workloads, repeats) if repeats else {}
    for name, taken in seconds.items():
        rows[name]["extra_time"] = taken / seconds["plain"] - 1
    return rows


def main() -> None:
    known = [*PEERS, *MODES, *PLANS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=models.MODELS)
    parser.add_argument("--candidates", nargs="+", choices=known, default=known)
    parser.add_argument("--repeats", type=int, default=7, help="with 0, nothing is timed")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = saved.load(RESULTS)
    for model in arguments.models:
        results[model] = results.get(model, {}) | compare(model, arguments.candidates, arguments.repeats)
        for name, row in results[model].items():
            shares = (f"{key} {row[key]:+.1%}" for key in ("estimate_error", "extra_time") if key in row)
            print(model, name, f"memory {row['memory']:.1%}", *shares, *row.get("notes", ()), flush=True)
        saved.save(RESULTS, results)


if __name__ == "__main__":
    main()
