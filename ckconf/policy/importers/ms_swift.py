"""ms-swift: the flags or the YAML of `swift sft`, `megatron sft` and their kin."""

from ckconf.policy.importers import megatron, transformers
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import COMMAND_KEY
from ckconf.policy.importers.rules import blocks
from ckconf.policy.schema import Rule

_OWN_ENGINE, _MEGATRON = (
    tuple(f"{COMMAND_KEY}.{program}.{verb}" for verb in ("sft", "pt", "rlhf"))
    for program in ("swift", "megatron")
)

SIGNS = (
    *_OWN_ENGINE,
    *_MEGATRON,
    *("/tuner_type", "/split_dataset_ratio", "/rlhf_type", "/model_author", "/vit_gradient_checkpointing"),
)
KEYS = ()
COMPLETE = (*_OWN_ENGINE, *_MEGATRON, "/per_device_train_batch_size", "/micro_batch_size")


def rules(config: PeerConfig) -> list[Rule]:
    if config.has(*_MEGATRON, "micro_batch_size", *megatron.SIGNS, *megatron.KEYS):
        if config.has(*_OWN_ENGINE):
            raise config.fault(
                "swift", "the script trains with two engines. Import a copy that has one command."
            )
        return megatron.rules(config, usual_granularity="selective")
    found = transformers.with_default(config, is_on=True)
    if config.names("/fsdp") == ["fsdp2"] and not any(rule.name == "blocks" for rule in found):
        return [blocks(), *found]  # that preset turns on FSDP's checkpointing
    return found
