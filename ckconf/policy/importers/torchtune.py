"""torchtune: a recipe's YAML."""

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks, chunked_head, each_nth_block, offloading
from ckconf.policy.schema import Rule

_ENABLE = "enable_activation_checkpointing"
_OFFLOAD = "enable_activation_offloading"

KEYS = (_ENABLE, _OFFLOAD, "ac_mode")
SIGNS = ("checkpointer._component_", "model._component_")
COMPLETE = ("model._component_",)

_CHUNKED_LOSSES = ("LinearCrossEntropyLoss", "CEWithChunkedOutputLoss")


def rules(config: PeerConfig) -> list[Rule]:
    is_chunked = any(name.endswith(_CHUNKED_LOSSES) for name in config.names("/loss._component_"))
    return [*_blocks(config), *([chunked_head()] if is_chunked else [])]


def _blocks(config: PeerConfig) -> list[Rule]:
    enabled = config.flag(_ENABLE)
    mode = config.choice("ac_mode", words=("none", "full", "selective"))
    is_offloaded = config.flag(_OFFLOAD)
    if enabled and mode:
        for key in (_ENABLE, "ac_mode", "ac_option", _OFFLOAD):
            config.drop(key, f"with both {_ENABLE} and ac_mode set, torchtune checkpoints nothing; unset one")
        return []
    rule = blocks() if enabled or mode == "full" else None
    if mode == "selective":
        interval = config.integer("ac_option")
        if interval is None:
            raise config.fault("ac_mode", "'selective' needs ac_option.")
        rule = each_nth_block(interval)
    elif mode:
        config.node("ac_option")  # torchtune ignores it too
    return [offloading(config, rule, _OFFLOAD)] if is_offloaded else list(filter(None, [rule]))
