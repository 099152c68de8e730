"""What the self-checks after the warm-up add to the time of a long run.

    python -m benchmarks.checks [--steps 1000] [--tokens 128]

A small Llama takes each step twice, timed in CPU time: once as ckconf runs it, and once with the warm-up but
with neither the checked steps nor the tests for a call that looks new. One model serves both, since two
copies differ in speed by as much as the checks cost. Each of the two runs has a schedule of its own.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import transformers

import ckconf
from ckconf.runtime.replay import schedule


@contextmanager
def later_checks(are_on: bool) -> Iterator[None]:
    """Patches either way, since patching a class makes Python forget its cached look-ups."""
    with ExitStack() as stack:
        for owner, name, nothing in (
            (schedule, "is_checked_step", lambda step: False),
            (schedule.CallCheck, "follow", lambda check, event: None),
            (schedule, "_kinds_of", lambda values, depth: None),
        ):
            stack.enter_context(patch.object(owner, name, getattr(owner, name) if are_on else nothing))
        yield


def step_times(policy: str, steps: int, tokens: int) -> tuple[list[float], list[float]]:
    """With the checks, and without."""
    config = transformers.LlamaConfig(
        hidden_size=128, intermediate_size=352, num_hidden_layers=2, num_attention_heads=4, vocab_size=128
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(128, (1, tokens))
    ckconf.apply(model, policy)
    times: tuple[list[float], list[float]] = [], []
    for step in range(steps):
        for which in (step % 2, 1 - step % 2):
            model.zero_grad()
            with later_checks(which == 0):
                start = time.process_time()
                model(ids, labels=ids, use_cache=False).loss.backward()
                times[which].append(time.process_time() - start)
    return times


def margin_of_median(values: list[float]) -> float:
    """Half the width of its 95% confidence interval, from the order statistics."""
    ordered, middle, reach = sorted(values), len(values) // 2, int(0.98 * len(values) ** 0.5)
    return (ordered[min(middle + reach, len(values) - 1)] - ordered[middle - reach]) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--policies", nargs="+", default=["full", "selective"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| policy | ms a step | a checked step | the checked steps | the tests in every call | in all |")
    print("| --- " * 6 + "|")
    for policy in arguments.policies:
        ours, bare = (
            times[schedule.WARMUP_STEPS :] for times in step_times(policy, arguments.steps, arguments.tokens)
        )
        usual = statistics.median(bare)
        added: dict[bool, list[float]] = {True: [], False: []}
        for step, (one, other) in enumerate(zip(ours, bare, strict=True), schedule.WARMUP_STEPS + 1):
            added[schedule.is_checked_step(step)].append((one - other) / usual)
        one_check, every_call = statistics.median(added[True]), statistics.median(added[False])
        checks = one_check * len(added[True]) / arguments.steps
        shares = " | ".join(f"{share:+.2%}" for share in (one_check, checks, every_call, checks + every_call))
        print(f"| `{policy}` | {usual * 1e3:.1f} | {shares} ± {margin_of_median(added[False]):.2%} |")


if __name__ == "__main__":
    main()
