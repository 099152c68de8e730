"""Train with each stack and built-in policy on two ranks, and write the table in docs/distributed.md."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.publish import ROOT, markdown, rewrite
from tests.distributed.stacks import STACKS, Case, Outcome, launch

# `policy` is the commented starting point, which equals `full`.
POLICIES = sorted(
    {path.stem for path in (ROOT / "conf" / "ckpt").glob("*.yaml")} - {"none", "policy", "compiled"}
)
CASES = [Case(*each) for each in product(STACKS, POLICIES, ((), ("lora",)))]


def _cell(outcomes: list[Outcome]) -> str:
    if all(each.refusal for each in outcomes):
        return "refused"
    distance = max(each.distance for each in outcomes)
    savings = " / ".join("n/a" if each.saving is None else f"{each.saving:.0%}" for each in outcomes)
    return f"{f'{distance:.0e}' if distance else 'bitwise'}, {savings}"


def table(outcomes: dict[Case, Outcome]) -> str:
    def cell(stack: str, policy: str) -> str:
        return _cell([outcomes[Case(stack, policy, options)] for options in ((), ("lora",))])

    rows = ([f"`{policy}`", *(cell(stack, policy) for stack in STACKS)] for policy in POLICIES)
    return markdown(["policy", *STACKS.values()], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stacks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=Case.of, help="such as zero3/full/lora; the docs stay as they are"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="the table is a CPU's")
    arguments = parser.parse_args()
    cases, outcomes, failures = arguments.cases or CASES, {}, 0
    with tempfile.TemporaryDirectory() as directory:
        outcome_of = launch(arguments.device, cases, Path(directory))
    for case in cases:
        try:
            outcome = outcomes[case] = outcome_of(case)
        except AssertionError as error:
            print(f"{case}: FAILED\n{error}")
            failures += 1
            continue
        faults = [f"FAILED: {fault}" for fault in outcome.faults(case, arguments.device)]
        print(
            f"{case}: {_cell([outcome])}",
            *faults,
            *outcome.warnings,
            *filter(None, [outcome.refusal]),
            sep="\n  ",
        )
        failures += bool(faults)
    print(f"{len(cases) - failures} of {len(cases)} cases pass")
    if not (arguments.cases or failures) and arguments.device == "cpu":
        rewrite(ROOT / "docs" / "distributed.md", {"stacks": table(outcomes)})
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
