"""accelerate: the YAML that `accelerate config` writes."""

import re

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks
from ckconf.policy.schema import Match, Offload, Rule

_ENABLE = "fsdp_activation_checkpointing"
_WRAP = "fsdp_auto_wrap_policy"
_BY_CLASS = "transformer_based_wrap"

KEYS = (_ENABLE,)
LANDMARKS = ("compute_environment", "distributed_type", _WRAP)


def rules(config: PeerConfig) -> list[Rule]:
    if not config.flag(_ENABLE):
        return []
    offload: Offload = "cpu" if config.flag(f"{_ENABLE}_offload") else "none"
    if config.choice(_WRAP, words=(_BY_CLASS, "size_based_wrap", "no_wrap"), default=_BY_CLASS) != _BY_CLASS:
        for key in (_WRAP, "fsdp_min_num_params"):
            config.drop(key, "a policy cannot follow FSDP's wrapping, so it takes the model's blocks")
        return [blocks(offload=offload)]
    classes = config.names("fsdp_transformer_layer_cls_to_wrap")
    if not classes:
        return [blocks(offload=offload)]
    # accelerate also wraps one named class inside another.
    match = Match(type="|".join(map(re.escape, classes)))
    return [Rule(name="blocks", match=match, offload=offload, nested=len(classes) > 1)]
