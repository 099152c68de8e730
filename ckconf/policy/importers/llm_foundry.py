"""llm-foundry: a training YAML."""

import re
from dataclasses import replace

from ckconf.policy.document import Node
from ckconf.policy.faults import Fault, quote
from ckconf.policy.importers.config import MAX_LAYERS, PeerConfig
from ckconf.policy.schema import Match, Rule, Select

_TARGET = "activation_checkpointing_target"
_BLOCKS = ("blocks", Match(role="block"))

# A regex for the names in llm-foundry's registries -> the rule's name and match.
_TARGETS = {
    "mptblock": _BLOCKS,
    "(grouped_query|multihead|multiquery)_attention": ("attention", Match(role="attention")),
    "mptmlp|mptglu|te_ln_mlp|torch_dmoe|mb_d?moe": ("mlp", Match(role="mlp")),
    "(low_precision_|triton_)?(layer|rms)norm": ("norms", Match(role="norm")),
    "norm_attn_norm": ("norm_attn_norm", Match(type=".*NormAttentionNorm")),
}


def _fsdp(key: str) -> tuple[str, str]:
    return f"fsdp_config.{key}", f"fsdp.{key}"


COMPLETE = ("device_train_microbatch_size", "global_train_batch_size")
KEYS = (*_fsdp("activation_checkpointing_reentrant"), _TARGET)
SIGNS = (*COMPLETE, *KEYS, "model.attn_config.attn_impl", "/train_loader")


def rules(config: PeerConfig) -> list[Rule]:
    enabled = config.switch(*_fsdp("activation_checkpointing"))
    reentrant = config.flag(*_fsdp("activation_checkpointing_reentrant"), default=True)
    offloaded = config.flag(*_fsdp("activation_cpu_offload"))
    if not enabled and not offloaded:
        config.drop(_TARGET, "fsdp_config.activation_checkpointing is off")
        return []
    found = [
        replace(
            rule,
            mode="none" if not enabled else "reentrant" if reentrant else "full",
            offload="cpu" if offloaded else "none",
        )
        for target, which in _targets(config).items()
        for rule in _rules_for(target, which, config)
    ]
    if len({rule.name for rule in found}) < len(found):  # two names for one role
        found = [replace(rule, name=f"{rule.name}_{number}") for number, rule in enumerate(found, 1)]
    # Whole blocks go last, so that they may override the parts inside them.
    return sorted(found, key=lambda rule: rule.match.role == "block")


def _targets(config: PeerConfig) -> dict[str, Node | None]:
    """Each target's name, and the blocks in which it is checkpointed; None is all of them."""
    node = config.node(_TARGET)
    if node and isinstance(node.value, dict):
        return dict(node.value)
    return dict.fromkeys(config.names(_TARGET) or ["mptblock"])


def _rules_for(target: str, which: Node | None, config: PeerConfig) -> list[Rule]:
    known = (found for names, found in _TARGETS.items() if re.fullmatch(names, target.lower()))
    name, match = next(known, (target, Match(type=re.escape(target))))
    rule = Rule(name=name, match=match)
    if which is None:
        return [rule]
    layers = config.layers("n_layers", "num_hidden_layers")
    spans = _spans(which, config)
    if match.role == "norm":  # several to a block, so their positions are not the blocks'
        numbers = "|".join(map(str, _indices(spans, layers, which)))
        return [replace(rule, match=replace(match, name=rf"(.*\.)?({numbers})\..*"))] if numbers else []
    # `first` and `last` need no depth, and still hold if it changes.
    ends = {end: max((n[0] for kind, n in spans if kind == end), default=0) for end in ("first", "last")}
    selects = {
        "first": Select(first=ends["first"]) if ends["first"] else None,
        "last": Select(last=ends["last"]) if ends["last"] else None,
    }
    if indices := _indices([span for span in spans if span[0] not in ends], layers, which):
        selects["listed"] = Select(indices=indices)
    chosen = {label: select for label, select in selects.items() if select}
    return [
        replace(rule, name=name if len(chosen) == 1 else f"{name}_{label}", select=select)
        for label, select in chosen.items()
    ]


Span = tuple[str, list[int]]  # such as ("range", [2, 5])


def _spans(which: Node, config: PeerConfig) -> list[Span]:
    if isinstance(which.value, list):
        words = [config.text(item) for item in which.value]
        words = [
            f"range-{word}-{int(word) + 1}" if re.fullmatch("[0-9]{1,9}", word) else word for word in words
        ]
    else:
        text = config.text(which).replace(" ", "")
        words = [f"first-{text}"] if text.isdigit() else text.split(",")
    spans = []
    for word in words:
        if not re.fullmatch(r"(first|middle|last|range-[0-9]{1,9})-[0-9]{1,9}", word):
            raise Fault(
                which.place, f"{_TARGET}: {quote(word)} is not first-n, middle-m, last-k or range-i-j."
            )
        kind, *numbers = word.split("-")
        spans.append((kind, [int(number) for number in numbers]))
    return spans


def _indices(spans: list[Span], layers: int | None, which: Node) -> tuple[int, ...]:
    indices: set[int] = set()
    for kind, numbers in spans:
        size = numbers[0]
        if kind == "range":
            start, stop = numbers
        elif kind == "first":
            start, stop = 0, size
        elif layers is None:
            message = f"{kind}-{size} depends on the number of blocks, which the file lacks. Pass --layers N."
            raise Fault(which.place, f"{_TARGET}: {message}")
        else:
            start = max(layers - size if kind == "last" else (layers - 1) // 2 - size // 2, 0)
            stop = start + size
        indices.update(range(start, min(stop, layers or MAX_LAYERS)))
    return tuple(sorted(indices))
