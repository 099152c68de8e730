"""torchtitan: `[activation_checkpoint]` in TOML, or the same argument in a Python config."""

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import CLASS_KEY
from ckconf.policy.importers.rules import blocks, drop_compiler_budget, each_nth_block, per_op_blocks
from ckconf.policy.schema import Rule

_MODE = "activation_checkpoint.mode"
_OPTION = "activation_checkpoint.selective_ac_option"
_BUDGET = "activation_checkpoint.memory_budget"
_CLASS = f"activation_checkpoint.{CLASS_KEY}"
_MODE_OF_CLASS = {"FullAC": "full", "SelectiveAC": "selective", "MemoryBudgetAC": "memory_budget"}

KEYS = ("activation_checkpoint", _MODE, _OPTION)
LANDMARKS = ("job.dump_folder", "model.flavor")


def rules(config: PeerConfig) -> list[Rule]:
    section_class = config.node(_CLASS)
    if (
        section_class is None
        and config.has("activation_checkpoint")
        and not config.node("activation_checkpoint")
    ):
        return []  # activation_checkpoint=None
    default = "selective"
    if section_class:
        default = _MODE_OF_CLASS.get(config.text(section_class).removesuffix(".Config"), default)
    mode = config.choice(_MODE, words=("none", "full", "selective", "memory_budget"), default=default)
    # The option went away, leaving only the per-op recipe, soon after configs moved to Python.
    option = config.integer(_OPTION, words=("op",), default="op" if section_class else 2)
    if not config.flag("activation_checkpoint.preserve_rng_state", default=True):
        config.drop("activation_checkpoint.preserve_rng_state", "random state is always replayed")
    if mode == "memory_budget":
        drop_compiler_budget(config, _MODE if config.has(_MODE) else _CLASS, _BUDGET)
    if mode == "selective":
        return [per_op_blocks(config) if option == "op" else each_nth_block(option)]
    return [blocks()] if mode == "full" else []
