"""torchtitan: `[activation_checkpoint]` in TOML, or the same argument in a Python config."""

from ckconf.policy.faults import quote
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import CLASS_KEY
from ckconf.policy.importers.rules import blocks, drop_compiler_budget, each_nth_block, per_op_blocks
from ckconf.policy.schema import Rule

_SECTION = "activation_checkpoint"
_MODE = f"{_SECTION}.mode"
_OPTION = f"{_SECTION}.selective_ac_option"
_BUDGET = f"{_SECTION}.memory_budget"
_CLASS = f"{_SECTION}.{CLASS_KEY}"
_MODE_OF_CLASS = {"FullAC": "full", "SelectiveAC": "selective", "MemoryBudgetAC": "memory_budget"}

KEYS = (_SECTION, _MODE, _OPTION)
LANDMARKS = ("job.dump_folder", "model.flavor")


def rules(config: PeerConfig) -> list[Rule]:
    section_class = config.node(_CLASS)
    if section_class is None and config.has(_SECTION) and not config.section(_SECTION):
        return []  # activation_checkpoint=None
    default = "selective"
    if section_class and not config.has(_MODE):
        name = config.text(section_class).removesuffix(".Config")
        if name not in _MODE_OF_CLASS:
            known = ", ".join(_MODE_OF_CLASS)
            raise config.fault(_SECTION, f"what {quote(name)} does is known only at run time. Use {known}.")
        default = _MODE_OF_CLASS[name]
    mode = config.choice(_MODE, words=("none", "full", "selective", "memory_budget"), default=default)
    # The option went away, leaving only the per-op recipe, soon after configs moved to Python.
    option = config.integer(_OPTION, words=("op",), default="op" if section_class else 2)
    if not config.flag(f"{_SECTION}.preserve_rng_state", default=True):
        config.drop(f"{_SECTION}.preserve_rng_state", "random state is always replayed")
    if mode == "memory_budget":
        drop_compiler_budget(config, _MODE if config.has(_MODE) else _CLASS, _BUDGET)
    if mode == "selective":
        return [per_op_blocks(config) if option == "op" else each_nth_block(option)]
    return [blocks()] if mode == "full" else []
