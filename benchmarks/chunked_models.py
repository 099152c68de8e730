"""Trains each of transformers' causal classes, built tiny, with tiles. Updates docs/long-context.md.

Results are saved class by class, and a run goes on from where the last one stopped.
"""

import argparse
import time
import warnings
from collections import Counter
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ckconf
from benchmarks.architectures import NotTiny, Tiny, build, causal_classes
from benchmarks.publish import ROOT, Results, rewrite

_WORDS, _TOKENS, _ROWS = 257, 24, 16  # no other axis has the vocabulary's size
_ROUNDING = 1e-4  # of the norm of all gradients
_TILES = {name: {"rows": _ROWS} for name in ("norms", "mlp", "head")}
POLICIES = {
    "chunked_loss": {"defaults": ["chunked_loss"], "rules": {"head": _TILES["head"]}},
    "long_context": {"defaults": ["long_context"], "rules": _TILES},
}
CHUNKED, WRONG, NOT_BUILT = "chunked", "WRONG", "not built"


class _LogitsWatch(TorchDispatchMode):
    """Sees any tensor that has more than a tile's rows of the vocabulary, and is not a weight's size."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.saw_tile = self.saw_more = False
        self._weights = {weight.numel() for weight in model.parameters()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is Tensor and _WORDS in tensor.shape and not tensor.is_meta:
                size = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
                self.saw_tile |= size == _ROWS * _WORDS
                self.saw_more |= size > _ROWS * _WORDS and size not in self._weights
        return result


def _outcome(tiny: Tiny) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, all gradients, and the random state."""
    tiny.model.zero_grad()
    torch.manual_seed(1)
    loss = tiny.loss(tiny.model, tiny.batch)
    loss.backward()
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in tiny.model.parameters()]
    return loss.detach(), torch.cat([each.flatten() for each in found]), torch.get_rng_state()


def verdicts(name: str) -> dict[str, str]:
    """For each policy: chunked, WRONG, or why the logits were whole or the step refused."""
    try:
        tiny = build(name, tokens=_TOKENS, vocab=_WORDS)
    except NotTiny:
        return dict.fromkeys(POLICIES, NOT_BUILT)
    _outcome(tiny)  # a model may rebuild parts of itself in its first steps, as BigBird does
    state = {key: value.clone() for key, value in tiny.model.state_dict().items()}
    expected, found = _outcome(tiny), {}
    for label, policy in POLICIES.items():
        tiny.model.load_state_dict(state)
        try:
            handle = ckconf.apply(tiny.model, policy)
            with _LogitsWatch(tiny.model) as watch:
                outcome = _outcome(tiny)
        except ckconf.CkconfError as error:
            found[label] = f"refused: {error}"
            continue
        pairs = zip(outcome[:2], expected[:2], strict=True)
        if not (
            all((a - b).norm() <= _ROUNDING * b.norm() for a, b in pairs) and outcome[2].equal(expected[2])
        ):
            found[label] = WRONG
        elif watch.saw_more or not watch.saw_tile:
            found[label] = " ".join(["whole:", *(note for note in handle.notes if "'head'" in note)])
        else:
            found[label] = CHUNKED
    return found


def summary(results: dict[str, dict[str, str]]) -> str:
    built = {name: found for name, found in results.items() if NOT_BUILT not in found.values()}
    library = f"transformers {version('transformers')}"
    lines = [f"Of {len(results)} causal classes in {library}, {len(built)} train when built tiny.", ""]
    for label in POLICIES:
        kinds = {name: found[label].partition(":")[0] for name, found in built.items()}
        counts = Counter(kinds.values())
        others = ", ".join(f"`{name}` ({kind})" for name, kind in kinds.items() if kind != CHUNKED)
        lines.append(
            f"- Under `{label}`, {counts[CHUNKED]} never hold their logits, and {counts[WRONG]} are wrong."
            + f" The others: {others}." * bool(others)
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chunked_models", description=__doc__)
    parser.add_argument("names", nargs="*", help="classes to run again; by default, those with no result")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no class after this long")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    warnings.simplefilter("ignore")
    results = Results(ROOT / "benchmarks" / "results")
    saved = results.load("chunked_models") or {}
    for name in arguments.names or [name for name in causal_classes() if name not in saved]:
        if time.monotonic() < deadline:
            saved[name] = verdicts(name)
            print(name, saved[name], flush=True)
            results.save("chunked_models", f"torch {torch.__version__}", saved)
    print(text := summary(saved))
    rewrite(ROOT / "docs" / "long-context.md", {"models": text})


if __name__ == "__main__":
    main()
