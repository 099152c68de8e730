"""What the commands that try a range of seeds share."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.harness.comparing import Verdict

KINDS = ("exact", "refused", "wrong", "crashed", "invalid")


def seeds(description: str | None) -> range:
    """The seeds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last")
    arguments = parser.parse_args()
    return range(arguments.first, arguments.stop)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)


def cause_of(refusal: str) -> str:
    """A refusal's first sentence, without the module, the numbers and what stands in brackets."""
    sentence = re.sub(r"\. [A-Z].*", "", refusal.partition(")")[2].strip(": "), flags=re.DOTALL)
    sentence = sentence.removeprefix("cannot be recomputed exactly: ")
    sentence = re.sub(r"torch\.\w+\[[^]]*\]", "dtype[shape]", sentence)
    return re.sub(r"\b\d[\d.,]*(e[-+]\d+)?", "N", re.sub(r" \([^)]*\)", "", sentence))


class Tally:
    """Counts verdicts by mode and refusals by cause, and prints each fault as it comes."""

    def __init__(self) -> None:
        self.kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self.causes: dict[str, Counter[str]] = defaultdict(Counter)
        self.has_faults = False

    def add(self, seed: int, subject: object, mode: str, verdict: Verdict) -> None:
        self.kinds[mode][verdict.kind] += 1
        if verdict.kind == "refused":
            self.causes[cause_of(verdict.detail)][mode] += 1
        if verdict.is_fault:
            self.has_faults = True
            print(f"seed {seed}: {verdict}\n    {subject}", flush=True)

    def __str__(self) -> str:
        rows = [*sorted(self.kinds.items()), ("all", sum(self.kinds.values(), Counter()))]
        lines = [" " * 30 + "".join(f"{kind:>9}" for kind in KINDS)]
        lines += [f"{mode:30}" + "".join(f"{counts[kind]:9}" for kind in KINDS) for mode, counts in rows]
        for cause, modes in sorted(self.causes.items(), key=lambda item: -item[1].total()):
            shares = ", ".join(f"{mode} {count}" for mode, count in modes.most_common())
            lines.append(f"{modes.total():6} refused: {cause}\n{'':16}{shares}")
        return "\n".join(lines)
