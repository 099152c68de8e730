"""accelerate: the YAML that `accelerate config` writes."""

import re

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks
from ckconf.policy.schema import Match, Offload, Rule

_ENABLE = "fsdp_activation_checkpointing"
_BY_CLASS = "transformer_based_wrap"

SIGNS = COMPLETE = ("/compute_environment", "/distributed_type")
KEYS = (_ENABLE,)


def rules(config: PeerConfig) -> list[Rule]:
    return [fsdp_rule(config)] if config.flag(_ENABLE) else []


def fsdp_rule(config: PeerConfig) -> Rule:
    """The modules that FSDP wraps. In a trainer's `fsdp_config`, the keys may lack their prefix."""

    def spellings(key: str) -> tuple[str, str]:
        return f"fsdp_{key}", f"fsdp_config.{key}"

    offload: Offload = "cpu" if config.flag(*spellings("activation_checkpointing_offload")) else "none"
    wrap = spellings("auto_wrap_policy")
    if config.choice(*wrap, words=(_BY_CLASS, "size_based_wrap", "no_wrap"), default=_BY_CLASS) != _BY_CLASS:
        for key in (*wrap, *spellings("min_num_params")):
            config.drop(key, "a policy cannot follow FSDP's wrapping, so it takes the model's blocks")
        return blocks(offload=offload)
    classes = config.names(*spellings("transformer_layer_cls_to_wrap"))
    if not classes:
        return blocks(offload=offload)
    # accelerate also wraps one named class inside another.
    match = Match(type="|".join(map(re.escape, classes)))
    return Rule(name="blocks", match=match, offload=offload, nested=len(classes) > 1)
