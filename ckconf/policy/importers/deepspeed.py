"""DeepSpeed: its JSON config."""

from typing import Final

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.rules import blocks, with_keys
from ckconf.policy.schema import Match, Rule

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
_ZERO = "zero_optimization"
# Each section, the flag that it replaced, ckconf's key, and the first stage that has it.
_OFFLOADS = (
    ("offload_param", "cpu_offload_param", "offload_weights", 3),
    ("offload_optimizer", "cpu_offload", "offload_optimizer", 1),
)
_NOT_ON_DISK = {"offload_weights": "trained weights wait", "offload_optimizer": "the state waits"}
_ENDS: Final = ("embedding", "head")

KEYS = (_INTERVAL, *(f"{_SECTION}.{option}" for option in _OPTIONS))
SIGNS = COMPLETE = ("/zero_optimization", "/train_micro_batch_size_per_gpu")


def rules(config: PeerConfig) -> list[Rule]:
    found, keys = _checkpointing(config), _offloading(config)
    if not keys:
        return found
    config.notes.append(
        f"{_ZERO}: a policy offloads in place of DeepSpeed, on one GPU or under DDP, and shards nothing. "
        "Run it without this config."
    )
    ends = (Rule(name=role, match=Match(role=role), mode="none", optional=True) for role in _ENDS)
    return with_keys(found, blocks(mode="none"), *ends, **keys)


def _offloading(config: PeerConfig) -> dict[str, str]:
    """Stage 3 alone offloads parameters, and stage 0 nothing."""
    stage, keys = config.integer(f"{_ZERO}.stage", words=("auto",), default=0), {}
    for section, older, key, least in _OFFLOADS:
        device = config.choice(f"{_ZERO}.{section}.device", words=("none", "cpu", "nvme", "auto"))
        if device is None and config.flag(f"{_ZERO}.{older}"):
            device = "cpu"
        if device in (None, "none"):
            continue
        if device == "auto" or (stage != "auto" and stage < least):
            cause = "the launcher fills it in" if device == "auto" else f"it has no effect in stage {stage}"
            for name in (f"{section}.device", older):
                config.drop(f"{_ZERO}.{name}", cause)
            continue
        keys[key] = "disk" if (device, key) == ("nvme", "offload_weights") else "cpu"
        if device == "nvme":
            config.drop(f"{_ZERO}.{section}.nvme_path", "a policy names no folder; set `offload_dir`")
            config.notes.append(f"{section}: {_NOT_ON_DISK[key]} in host memory here, and not on a disk.")
    if "offload_optimizer" in keys:
        config.drop(f"{_ZERO}.offload_optimizer.ratio", "to offload a part, give the rule a `select`")
    elif keys:
        config.notes.append("offload_param: only frozen weights move, unless `offload_optimizer` is set too.")
    return keys


def _checkpointing(config: PeerConfig) -> list[Rule]:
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
