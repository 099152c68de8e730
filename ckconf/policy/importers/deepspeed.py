"""DeepSpeed: its JSON config."""

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks
from ckconf.policy.schema import Rule

_SECTION = "activation_checkpointing"
_INTERVAL = "pipeline.activation_checkpoint_interval"
_OPTIONS = (
    "cpu_checkpointing",
    "partition_activations",
    "contiguous_memory_optimization",
    "number_checkpoints",
    "synchronize_checkpoint_boundary",
    "profile",
)

KEYS = (_INTERVAL, *(f"{_SECTION}.{option}" for option in _OPTIONS))
SIGNS = COMPLETE = ("/zero_optimization", "/train_micro_batch_size_per_gpu")


def rules(config: PeerConfig) -> list[Rule]:
    offload = "cpu" if config.flag(f"{_SECTION}.cpu_checkpointing") else "none"
    if interval := config.integer(_INTERVAL):
        if interval > 1:
            config.notes.append(
                f"{_INTERVAL}: DeepSpeed counts all the layers of a stage, an embedding too; "
                "here the groups are of blocks, from the first."
            )
        return [blocks(group=interval if interval > 1 else None, offload=offload)]
    if not config.has(_SECTION):
        return []
    config.mark_explicit(_SECTION)
    config.notes.append(
        f"{_SECTION} selects no modules: in DeepSpeed the model's code does. This policy takes every block."
    )
    return [blocks(offload=offload)]
