"""axolotl: a training YAML."""

from dataclasses import replace

from ckconf.policy.importers import transformers
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks, chunked_head, with_keys
from ckconf.policy.schema import Keep, Match, Offload, Rule

_SELECTIVE = "selective_checkpointing"
_STORES: dict[object, Offload] = {False: "none", "disk": "disk", "offload_disk": "disk"}  # else the host

SIGNS = ("/base_model", "/sequence_len", "/sample_packing", "/val_set_size", "/dataset_prepared_path")
KEYS = (
    "layer_offloading",
    "tiled_mlp",
    "chunked_cross_entropy",
    "cut_cross_entropy",
    "liger_fused_linear_cross_entropy",
)
COMPLETE = ("/base_model",)


def rules(config: PeerConfig) -> list[Rule]:
    found = list(filter(None, [_blocks(config)]))
    if config.flag("tiled_mlp"):
        found = [replace(rule, nested=True) for rule in found]
        found.append(Rule(name="mlp", match=Match(role="mlp"), mode="tiled"))
    if config.flag("layer_offloading"):
        plain = blocks(mode="none")
        passed_over = [replace(plain, name="other_blocks")] * any(rule.select for rule in found)
        found = with_keys(found, *passed_over, plain, offload_weights="cpu")
    if _chunks_its_loss(config):
        found.append(chunked_head())
    for key in ("tiled_mlp_num_shards", "chunked_cross_entropy_num_chunks"):
        config.drop(key, "ckconf chooses a tile's size; to set it, give the rule `rows`")
    return found


def _blocks(config: PeerConfig) -> Rule | None:
    switch = config.switch("/gradient_checkpointing", words=("offload", "offload_disk"))
    offload = config.switch("/activation_offloading", words=("legacy", "disk", "hidden_states"))
    if not switch:
        config.drop(_SELECTIVE, "it needs gradient_checkpointing")
        if offload:
            config.drop("activation_offloading", "it needs gradient_checkpointing")
        return transformers.sharded_checkpointing(config)
    config.node("fsdp_config.activation_checkpointing", "fsdp_activation_checkpointing")  # the same blocks
    rule = transformers.own_checkpointing(config)
    rule = replace(rule, offload=_STORES.get(offload if switch is True else switch, "cpu"))
    selective = config.section(_SELECTIVE)
    if selective is None or not (isinstance(selective.value, dict) or config.flag(_SELECTIVE)):
        return rule
    saved = config.names(f"{_SELECTIVE}.save") or ["attention"]
    config.notes.append(f"{_SELECTIVE}: axolotl recomputes sliding-window attention; here all of it is kept.")
    return replace(
        rule,
        mode="selective",
        keep=(Keep(ops=tuple(op if op == "attention" or "::" in op else f"aten::{op}" for op in saved)),),
        offload="cpu" if config.flag(f"{_SELECTIVE}.offload") else rule.offload,
    )


def _chunks_its_loss(config: PeerConfig) -> bool:
    """A plugin's keys count only if the plugin is loaded."""
    plugins = {name.rpartition(".")[2] for name in config.names("/plugins")}
    chunks = config.flag("chunked_cross_entropy")
    for plugin, key, default in (
        ("CutCrossEntropyPlugin", "cut_cross_entropy", True),
        ("LigerPlugin", "liger_fused_linear_cross_entropy", False),
    ):
        if plugin in plugins:
            chunks |= config.flag(key, default=default)
        elif config.flag(key):
            config.notes.append(f"{key}: axolotl ignores it without {plugin}; here the loss is chunked.")
            chunks = True
    return chunks
