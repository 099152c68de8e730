"""OLMo-core: `ac_config` in a training script, or in the config.json of a run."""

from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import IMPORT_KEY
from ckconf.policy.importers.rules import blocks, drop_compiler_budget, per_op_blocks
from ckconf.policy.patterns import glob_to_regex
from ckconf.policy.schema import Match, Rule, Select

_MODE = "ac_config.mode"
_MODES = ("full", "selected_blocks", "selected_modules", "selected_ops", "budget")

KEYS = ("ac_config", _MODE)
SIGNS = (f"{IMPORT_KEY}.olmo_core", "rank_microbatch_size", "/train_module")
COMPLETE = ("/train_module",)


def rules(config: PeerConfig) -> list[Rule]:
    if not config.has(_MODE) and not config.section("ac_config"):
        return []
    mode = config.choice(_MODE, "ac_config.0", words=_MODES, default="full")
    if mode == "selected_blocks":
        interval = config.integer("ac_config.block_interval", least=1)
        if interval is None:
            raise config.fault(_MODE, "'selected_blocks' needs block_interval.")
        return [blocks(select=Select(every=interval))]
    if mode == "selected_modules":
        globs = config.names("ac_config.modules")
        if not globs:
            raise config.fault(_MODE, "'selected_modules' needs modules.")
        return [Rule(name="modules", match=Match(name="|".join(map(glob_to_regex, globs))))]
    if mode == "budget":
        drop_compiler_budget(config, _MODE, "ac_config.activation_memory_budget")
        return []
    return [per_op_blocks(config) if mode == "selected_ops" else blocks()]
