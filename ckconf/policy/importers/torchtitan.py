"""torchtitan: `[activation_checkpoint]` in TOML, or the same argument in a Python config."""

from pathlib import Path

from ckconf.policy.faults import Fault, Place, quote
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import CLASS_KEY, IMPORT_KEY
from ckconf.policy.importers.functions import Built, Functions, entries_of
from ckconf.policy.importers.rules import (
    blocks,
    chunked_head,
    drop_compiler_budget,
    each_nth_block,
    per_op_blocks,
)
from ckconf.policy.schema import Rule

_SECTION = "activation_checkpoint"
_MODE = f"{_SECTION}.mode"
_OPTION = f"{_SECTION}.selective_ac_option"
_BUDGET = f"{_SECTION}.memory_budget"
_CLASS = f"{_SECTION}.{CLASS_KEY}"
_MODE_OF_CLASS = {"FullAC": "full", "SelectiveAC": "selective", "MemoryBudgetAC": "memory_budget"}

KEYS = (_SECTION, _MODE, _OPTION)
SIGNS = (f"{IMPORT_KEY}.torchtitan", "job.dump_folder", "model.flavor")
COMPLETE = ("/job.dump_folder", "/model.flavor")


def rules(config: PeerConfig) -> list[Rule]:
    built = _built_configs(config) if config.is_python else {}
    if not built:
        if config.is_python and not config.has(*KEYS):
            raise config.fault(
                _SECTION, "no function here sets it, or returns a config that can be followed."
            )
        return _blocks(config)
    config.is_followed = True
    config.mark_explicit(_SECTION)
    found = {name: _rules_of(each, config) for name, each in built.items()}
    (first, expected), *others = found.items()
    if differing := next((name for name, each in others if each != expected), None):
        raise Fault(Place(config.source), f"{first} and {differing} differ. Choose one with --section.")
    return expected


def _built_configs(config: PeerConfig) -> dict[str, Built]:
    """What the function that was asked for returns, or each public one that returns a trainer's config."""
    functions = Functions(Path(config.source))
    names = functions.names()
    if config.section_name:
        asked = [config.section_name] if config.section_name in names else []
    else:
        asked = [name for name in names if not name.startswith("_")]
    return {
        name: result
        for name in asked
        if isinstance(result := functions.result(name), Built)
        and (result.cls is None or _SECTION in result.fields or result.cls.endswith("Trainer.Config"))
    }


def _rules_of(built: Built, config: PeerConfig) -> list[Rule]:
    usual = Built(built.origin, "SelectiveAC.Config" if built.cls == "Trainer.Config" else None)
    view = config.with_entries(list(entries_of(built.fields.get(_SECTION, usual), (_SECTION,))))
    found = _blocks(view)
    view.drop_the_rest()
    loss = built.fields.get("loss", None if built.cls else built)
    if isinstance(loss, Built) and loss.cls is None:
        config.notes.append("not carried over: the loss, if it is chunked: it is known only at run time.")
    is_chunked = isinstance(loss, Built) and (loss.cls or "").startswith("Chunked")
    return [*found, chunked_head()] if is_chunked else found


def _blocks(config: PeerConfig) -> list[Rule]:
    is_set = config.section(_SECTION)
    section_class = config.node(_CLASS)
    if section_class is None and config.has(_SECTION) and not is_set:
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
