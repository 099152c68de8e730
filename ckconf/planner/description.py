"""Says what a planned policy was planned for."""

from collections.abc import Sequence

from torch import nn

from ckconf.memory import Estimate, Step
from ckconf.memory.room import Room
from ckconf.memory.state import Holdings
from ckconf.policy import Rule, format_size
from ckconf.policy.schema import STORES, TILING_MODES, WEIGHT_KEYS
from ckconf.transform.tree import build_tree

_SHAPES_SHOWN = 3
_WORDS = {
    "tiling": "tiling, which rounds otherwise",
    "offload": "offloading",
    "offload_weights": "`offload_weights`",
    "offload_optimizer": "`offload_optimizer`",
}


def describe(
    model: nn.Module, step: Step, found: Estimate, room: Room, extra_time: float | None, rules: Sequence[Rule]
) -> str:
    shapes = dict.fromkeys(
        "x".join(map(str, each.shape)) for each in Holdings(step.batch).tensors if each.dim()
    )
    optimizer = getattr(step.optimizer, "func", step.optimizer)  # of a partial
    setting = [
        f"{build_tree(model).cls.__name__} on {found.target}",
        shapes and f"a batch of {' and '.join(list(shapes)[:_SHAPES_SHOWN])}",
        step.accumulate > 1 and f"{step.accumulate} batches a step",
        step.autocast and f"{str(step.autocast).removeprefix('torch.')} autocast",
        optimizer and (optimizer.__name__ if isinstance(optimizer, type) else "an optimizer"),
        found.parallel and f"{found.world_size} ranks ({found.parallel})",
    ]
    margin = room.nbytes - room.taken_by(found)
    than = " than compiled with no budget" * any(rule.compile for rule in rules)
    sentences = [
        f"Planned for {', '.join(part for part in setting if part)}.",
        f"The estimated peak of {format_size(found.peak_bytes)} leaves a margin of {format_size(margin)}.",
        extra_time == 0 and ("Nothing is recomputed." if rules else "The model fits as it is."),
        extra_time and f"Forward and backward should take {extra_time:.1%} longer{than}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def needed(rules: Sequence[Rule], left_out: Sequence[str]) -> str:
    """A sentence for each option that the rules use though nobody asked for it."""
    uses = {key: any(getattr(rule, key) != "none" for rule in rules) for key in STORES}
    uses["tiling"] = any(rule.mode in TILING_MODES for rule in rules)
    used = [option for option in left_out if uses[option]]
    # Beside offloaded weights, the options before them are used to offload fewer.
    last = used[-1:] if any(option in WEIGHT_KEYS for option in used) else used
    others = ", and ".join(_WORDS[option] for option in used if option not in last)
    sentences = [f" Nothing fits without {_WORDS[option]}." for option in last]
    sentences += [f" To need less of that, it also uses {others}."] * bool(others)
    sentences += [" Given `offload_weights`, a plan may be faster."] * (last == ["offload_weights"])
    return "".join(sentences)
