"""Another trainer's config file -> a policy that selects the same layers."""

from dataclasses import dataclass
from pathlib import Path

from ckconf.policy.faults import printable
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import SCRIPT_SUFFIXES, read_entries
from ckconf.policy.importers.peers import PEERS, recognise, require_certain
from ckconf.policy.importers.rules import blocks
from ckconf.policy.loader import load_layers
from ckconf.policy.schema import Policy

__all__ = ["PEERS", "Imported", "import_config"]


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
    name = peer or recognise(config)
    rules = PEERS[name].rules(config)
    if peer is None:
        require_certain(config, name)
    if not config.is_followed:
        config.drop_the_rest()
        if rules and path.suffix.lower() in SCRIPT_SUFFIXES:
            config.notes.append("the script was read, not run: a setting under a condition counts as set.")
    if not rules:
        config.notes.append("this policy recomputes and offloads nothing.")
    policy = Policy(
        rules=tuple(rules) or (blocks(mode="none", optional=True),),
        description=f"The checkpointing settings of {name}, imported.",
    )
    # Names from the file went into the rules, so they pass the loader as any policy does.
    policy = load_layers([(str(path), policy.to_dict())])
    return Imported(policy, tuple(dict.fromkeys(map(printable, config.notes))))
