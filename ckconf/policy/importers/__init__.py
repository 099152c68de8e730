"""Another trainer's config file -> a policy that selects the same layers.

Each peer's module has `rules(config)`, the `KEYS` that are its checkpointing settings, and `LANDMARKS`:
other keys that tell its files apart when they have no such setting.
"""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ckconf.policy.faults import Fault, Place, printable
from ckconf.policy.importers import (
    accelerate,
    deepspeed,
    llm_foundry,
    megatron,
    olmo_core,
    torchtitan,
    torchtune,
)
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import SCRIPT_SUFFIXES, read_entries
from ckconf.policy.importers.rules import blocks
from ckconf.policy.loader import load_layers
from ckconf.policy.schema import Policy

PEERS: dict[str, ModuleType] = {
    "torchtitan": torchtitan,
    "olmo-core": olmo_core,
    "torchtune": torchtune,
    "accelerate": accelerate,
    "llm-foundry": llm_foundry,
    "megatron": megatron,
    "nemo": megatron,
    "deepspeed": deepspeed,
}


@dataclass(frozen=True)
class Imported:
    policy: Policy
    notes: tuple[str, ...]  # what was not carried over, or only roughly

    def to_yaml(self) -> str:
        return "".join(f"# {note}\n" for note in self.notes) + self.policy.to_yaml()


def import_config(
    path: Path, *, peer: str | None = None, section: str = "", layers: int | None = None
) -> Imported:
    """`section` narrows to the keys under a dotted name; `layers` is the depth, where the file lacks it."""
    config = PeerConfig(read_entries(path), str(path), section, layers)
    peer = peer or _recognise(config)
    rules = PEERS[peer].rules(config)
    config.drop_the_rest()
    if rules and path.suffix.lower() in SCRIPT_SUFFIXES:
        config.notes.append("the script was read, not run: a setting under a condition counts as set.")
    if not rules:
        config.notes.append("this policy recomputes and offloads nothing.")
    policy = Policy(
        rules=tuple(rules) or (blocks(mode="none", optional=True),),
        description=f"The checkpointing settings of {peer}, imported.",
    )
    # Names from the file went into the rules, so they pass the loader as any policy does.
    policy = load_layers([(str(path), policy.to_dict())])
    return Imported(policy, tuple(dict.fromkeys(map(printable, config.notes))))


def _recognise(config: PeerConfig) -> str:
    by_keys = [name for name, peer in PEERS.items() if config.has(*peer.KEYS)]
    by_landmarks = [name for name, peer in PEERS.items() if config.has(*peer.LANDMARKS)]
    if not by_keys and not by_landmarks:
        raise Fault(
            Place(config.source),
            f"found no checkpointing settings of {', '.join(PEERS)}. If it is theirs, say so with --from.",
        )
    return (by_keys or by_landmarks)[0]
