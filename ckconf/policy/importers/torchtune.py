"""torchtune: a recipe's YAML."""

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks, each_nth_block
from ckconf.policy.schema import Rule

_ENABLE = "enable_activation_checkpointing"
_OFFLOAD = "enable_activation_offloading"

KEYS = (_ENABLE, _OFFLOAD, "ac_mode")
LANDMARKS = ("checkpointer._component_", "model._component_")


def rules(config: PeerConfig) -> list[Rule]:
    enabled = config.flag(_ENABLE)
    mode = config.choice("ac_mode", words=("none", "full", "selective"))
    offload = "cpu" if config.flag(_OFFLOAD) else "none"
    if enabled and mode:
        for key in (_ENABLE, "ac_mode", "ac_option", _OFFLOAD):
            config.drop(key, f"with both {_ENABLE} and ac_mode set, torchtune checkpoints nothing; unset one")
        return []
    if offload == "cpu":
        config.notes.append(
            f"{_OFFLOAD}: only what the blocks hold is offloaded, not what lies outside them."
        )
    if mode == "selective":
        interval = config.integer("ac_option")
        if interval is None:
            raise config.fault("ac_mode", "'selective' needs ac_option.")
        return [each_nth_block(interval, offload=offload)]
    if mode:
        config.node("ac_option")  # torchtune ignores it too
    if enabled or mode == "full":
        return [blocks(offload=offload)]
    return [blocks(mode="none", offload=offload)] if offload == "cpu" else []
