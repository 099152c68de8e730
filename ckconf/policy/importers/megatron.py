"""Megatron-LM and NeMo: YAML, a launch script's flags, or a Python recipe."""

from dataclasses import replace

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks
from ckconf.policy.schema import Keep, Match, Rule, Select


def _spellings(key: str) -> tuple[str, str]:
    return f"recompute_{key}", f"activations_checkpoint_{key}"  # the second is older NeMo's


_GRANULARITY, _METHOD, _COUNT = map(_spellings, ("granularity", "method", "num_layers"))
_SWITCHES = ("recompute_activations", "checkpoint_activations", "moe_layer_recompute", "cpu_offloading")

KEYS = (
    *_GRANULARITY,
    *_METHOD,
    *_SWITCHES,
    "recompute_modules",
    "offload_modules",
    "cpu_offloading_num_layers",
)
SIGNS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "use_mcore_models")
COMPLETE = ("num_layers", "encoder_num_layers")

# Inner modules come first, so that a later rule may hide them.
_PARTS = {
    rule.name: rule
    for rule in (
        # Megatron means the norms before attention and the MLP, not those of queries and keys.
        Rule(name="norms", match=Match(name=r"(?!.*\.(q|k|kv)_\w*norm$).*", role="norm")),
        Rule(
            name="expert_activations", match=Match(name=r".*\.experts\..*", role="activation"), optional=True
        ),
        Rule(name="experts", match=Match(role="experts"), optional=True),
        Rule(name="shared_experts", match=Match(name=r".*\.shared_experts?"), optional=True),
        Rule(name="attention", match=Match(role="attention")),
        Rule(name="mlp", match=Match(role="mlp")),
        Rule(name="moe", match=Match(type=r"\w*Mo[Ee](Block|Layer)?", role="mlp"), optional=True),
    )
}
_RECOMPUTED = {
    "layernorm": replace(_PARTS["norms"], drop_output=True),
    "moe_act": replace(_PARTS["expert_activations"], drop_output=True),
    "shared_experts": _PARTS["shared_experts"],
    # Most models have no module for the core alone. Keeping the projections leaves just that to run again.
    "core_attn": replace(
        _PARTS["attention"], mode="selective", keep=(Keep(ops=("aten::mm", "aten::addmm")),)
    ),
    "mlp": _PARTS["mlp"],
    "moe": _PARTS["moe"],
}
_OFFLOADED = {
    "norms": ("attn_norm", "mlp_norm"),
    "attention": ("qkv_linear", "core_attn", "attn_proj"),
    "experts": ("expert_fc1", "moe_act", "fused_group_mlp"),
}


def rules(config: PeerConfig, usual_granularity: str | None = None) -> list[Rule]:
    granularity = config.choice(*_GRANULARITY, words=("none", "full", "selective"), default=usual_granularity)
    if config.flag("recompute_activations"):
        granularity = "selective"
    # Before there was a granularity, a switch or a method alone meant whole layers.
    if config.flag("checkpoint_activations") or (not config.has(*_GRANULARITY) and config.node(_METHOD[1])):
        granularity = granularity or "full"
    if granularity == "full":
        for key in ("recompute_modules", "offload_modules"):
            config.drop(key, "whole layers are recomputed")
        return [_whole_layers(config)]
    for key in (*_METHOD, *_COUNT):
        config.drop(key, "it applies only to the granularity 'full'")
    modules = ["moe"] if config.flag("moe_layer_recompute") else []
    if granularity == "selective":
        modules += config.names("recompute_modules") or ["core_attn"]
    else:
        config.drop("recompute_modules", "it applies only to the granularity 'selective'")
    parts = _with_offload(_recomputed(modules, config), config)
    return [parts[name] for name in _PARTS if name in parts] or _offloaded_layers(config)


def _whole_layers(config: PeerConfig) -> Rule:
    method = config.choice(*_METHOD, words=("uniform", "block"), default="uniform")
    count = config.integer(*_COUNT, "checkpoint_num_layers", default=1)
    if method == "uniform":
        if count > 1 and (starts := _stage_starts(config)) and starts.step % count and len(starts) > 1:
            config.notes.append("Megatron starts its groups afresh in each pipeline stage; here they run on.")
        return blocks(group=count if count > 1 else None)
    if count == 0:
        return blocks(mode="none")
    starts = _stage_starts(config)
    if starts is None or len(starts) == 1:
        return blocks(select=Select(first=count, per="parent"))
    if count >= starts.step:
        return blocks()
    indices = tuple(start + index for start in starts for index in range(count))
    return blocks(select=Select(indices=indices, per="parent"))


def _stage_starts(config: PeerConfig) -> range | None:
    """The first layer of each pipeline stage, virtual ones included. None without an even pipeline."""
    stages = config.integer("pipeline_model_parallel_size", least=1, default=1)
    if stages == 1:
        return None
    layers = config.layers("num_layers")
    stages *= (
        config.integer("virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank") or 1
    )
    uneven = config.node("pipeline_model_parallel_layout") or any(
        config.node(f"decoder_{end}_pipeline_num_layers", f"num_layers_in_{end}_pipeline_stage")
        for end in ("first", "last")
    )
    if layers is None or layers % stages or uneven:
        config.drop(
            "pipeline_model_parallel_size",
            "Megatron counts layers within each stage, but the stages are uneven or the depth is unknown "
            "(--layers); here they are counted over the whole model",
        )
        return None
    return range(0, layers, config.integer("num_layers_per_virtual_pipeline_stage") or layers // stages)


def _recomputed(modules: list[str], config: PeerConfig) -> dict[str, Rule]:
    for module in modules:
        if module not in _RECOMPUTED:
            config.notes.append(f"not carried over: {module} in recompute_modules: no role stands for it.")
    parts = {rule.name: rule for module, rule in _RECOMPUTED.items() if module in modules}
    if "mlp" in parts and "moe" in parts:
        del parts["moe"]  # the role takes both kinds
    elif "mlp" in parts and config.node("num_experts", "num_moe_experts"):
        # Megatron's `mlp` is the dense one only, and a model of experts may have none.
        parts |= {"mlp": replace(parts["mlp"], optional=True), "moe": replace(_PARTS["moe"], mode="none")}
    return parts


def _with_offload(parts: dict[str, Rule], config: PeerConfig) -> dict[str, Rule]:
    if not config.flag("fine_grained_activation_offloading", default=True):
        config.drop("offload_modules", "fine_grained_activation_offloading is off")
        return parts
    modules = config.names("offload_modules")
    for name, members in _OFFLOADED.items():
        if chosen := [module for module in modules if module in members]:
            parts[name] = replace(parts.get(name) or replace(_PARTS[name], mode="none"), offload="cpu")
            config.notes.append(
                f"offload_modules {', '.join(chosen)}: rule '{name}' offloads all that it holds."
            )
    for module in modules:
        if not any(module in members for members in _OFFLOADED.values()):
            config.notes.append(f"not carried over: {module} in offload_modules: no role stands for it.")
    if "experts" in parts and "expert_activations" in parts:
        parts["experts"] = replace(parts["experts"], nested=True)
    return parts


def _offloaded_layers(config: PeerConfig) -> list[Rule]:
    """`cpu_offloading`, which Megatron allows only without recomputation."""
    enabled = config.flag("cpu_offloading", default=True)  # on the command line the count alone turns it on
    activations = config.flag("cpu_offloading_activations", default=True)
    count = config.integer("cpu_offloading_num_layers")
    if not (enabled and activations and count):
        return []
    return [blocks(select=Select(first=count, per="parent"), mode="none", offload="cpu")]
