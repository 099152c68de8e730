"""transformers' `TrainingArguments`, whose keys the trainers that build on it share."""

from dataclasses import replace

from ckconf.policy.importers.accelerate import fsdp_rule
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks, chunked_head, offloading
from ckconf.policy.schema import Rule, Select

_NAMES = ("activation_checkpointing", "gradient_checkpointing")  # the first wins

SIGNS = ("per_device_train_batch_size", "use_liger_kernel", "activation_checkpointing_kwargs")
KEYS = ()
COMPLETE = ()  # the same file may be for TRL, which has another default


def rules(config: PeerConfig) -> list[Rule]:
    return with_default(config, is_on=False)


def with_default(config: PeerConfig, *, is_on: bool) -> list[Rule]:
    """`is_on` is whether the trainer checkpoints when the file does not say."""
    own = config.without("fsdp_config", "deepspeed")
    if switch := next((name for name in _NAMES if own.node(name)), None):
        is_on = own.switch(switch)
    if own.switch(*(f"no_{name}" for name in _NAMES)):
        is_on = False
    rule = own_checkpointing(config) if is_on else sharded_checkpointing(config)
    if config.flag("activation_offloading", "fsdp_config.activation_cpu_offload"):
        rule = offloading(config, rule, "activation_offloading")
    chunks = config.flag("use_liger_kernel") and config.flag(
        "liger_kernel_config.fused_linear_cross_entropy", default=True
    )
    return [*filter(None, [rule]), *([chunked_head()] if chunks else [])]


def own_checkpointing(config: PeerConfig) -> Rule:
    """What `activation_checkpointing_enable` does with the file's keyword arguments."""

    def option(key: str) -> list[str]:
        return [f"{name}_kwargs.{key}" for name in _NAMES]

    every = config.integer(*option("every_n_layers"), least=1, default=1)
    rule = blocks(
        mode="reentrant" if config.flag(*option("use_reentrant")) else "full",
        offload="cpu" if config.flag(*option("offload")) else "none",
    )
    return replace(rule, select=Select(every=every)) if every > 1 else rule


def sharded_checkpointing(config: PeerConfig) -> Rule | None:
    for name in _NAMES:
        config.node(f"{name}_kwargs")  # of no effect here
    for key in ("fsdp_config", "fsdp"):
        if (node := config.section(key)) and str(node.value).endswith((".json", ".yaml", ".yml")):
            raise config.fault(key, f"whether to checkpoint is in {node.value}. Write its keys in a copy.")
    if config.flag("fsdp_config.activation_checkpointing", "fsdp_activation_checkpointing"):
        config.mark_explicit("fsdp_config")
        return fsdp_rule(config)
    return None
