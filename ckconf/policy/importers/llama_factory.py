"""LLaMA-Factory: the YAML or the flags of `llamafactory-cli train`."""

from ckconf.policy.importers import transformers
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import COMMAND_KEY
from ckconf.policy.importers.rules import blocks, chunked_head
from ckconf.policy.schema import Rule

_DISABLE = "disable_gradient_checkpointing"

SIGNS = (f"{COMMAND_KEY}.llamafactory_cli", "/finetuning_type", "/cutoff_len", "/use_unsloth_gc", _DISABLE)
KEYS = ("enable_liger_kernel", "use_reentrant_gc")
COMPLETE = ("/do_train", "/train_dataset")


def rules(config: PeerConfig) -> list[Rule]:
    if config.flag("use_mca", "use_hyper_parallel") or config.has("recompute_granularity"):
        raise config.fault(
            "stage", "another engine trains this model. For Megatron's keys, say --from megatron."
        )
    # It turns the model's checkpointing on itself, whatever `gradient_checkpointing: false` says.
    is_on = config.switch("enable_activation_checkpointing", default=True) and not config.switch(_DISABLE)
    rule: Rule | None
    if config.flag("use_unsloth") or (is_on and config.flag("use_unsloth_gc")):
        rule = blocks(offload="cpu")
    elif is_on:
        rule = blocks(mode="reentrant" if config.flag("use_reentrant_gc") else "full")
    elif config.flag("gradient_checkpointing"):
        rule = transformers.own_checkpointing(config)
    else:
        rule = transformers.sharded_checkpointing(config)
    config.node("gradient_checkpointing")
    # The other stages need the logits, so it leaves Liger's fused loss out.
    chunks = config.flag("enable_liger_kernel") and config.names("/stage") in ([], ["pt"], ["sft"])
    return [*filter(None, [rule]), *([chunked_head()] if chunks else [])]
