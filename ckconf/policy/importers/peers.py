"""The trainers whose configs can be imported, and how a file shows whose it is.

Each one's module has `rules(config)` and three lists of keys:
- `SIGNS`, which only its files have;
- `KEYS`, its checkpointing settings, less those that other trainers spell the same;
- `COMPLETE`, which show that the file is a whole config, so that a setting left out has its default.
"""

from types import ModuleType

from ckconf.policy.faults import Fault, Place
from ckconf.policy.importers import (
    accelerate,
    axolotl,
    deepspeed,
    llama_factory,
    llm_foundry,
    megatron,
    ms_swift,
    olmo_core,
    torchtitan,
    torchtune,
    transformers,
    trl,
)
from ckconf.policy.importers.config import PeerConfig
from ckconf.policy.importers.formats import INCLUDE_KEY

PEERS: dict[str, ModuleType] = {
    "transformers": transformers,
    "trl": trl,
    "axolotl": axolotl,
    "llama-factory": llama_factory,
    "ms-swift": ms_swift,
    "torchtitan": torchtitan,
    "olmo-core": olmo_core,
    "torchtune": torchtune,
    "accelerate": accelerate,
    "llm-foundry": llm_foundry,
    "megatron": megatron,
    "nemo": megatron,
    "deepspeed": deepspeed,
}

# A trainer's files may have the keys of one that it is built on.
_BUILT_ON = {
    "trl": {"transformers"},
    "axolotl": {"transformers", "trl"},
    "llama-factory": {"transformers"},
    "ms-swift": {"transformers", "megatron"},
}
_INCLUDES = (INCLUDE_KEY, "/defaults", "/config", "/yaml_cfg", "/config_name")


def recognise(config: PeerConfig) -> str:
    """The one trainer that the file can be for. Raises `Fault` in place of a guess."""
    peers = {name: peer for name, peer in PEERS.items() if name != "nemo"}
    found = (
        {name for name, peer in peers.items() if config.has(*peer.SIGNS)}
        or {name for name, peer in peers.items() if config.has(*peer.KEYS)}
        or {name for name, peer in peers.items() if config.whole_file().has(*peer.SIGNS)}
    )
    found -= {base for name in found for base in _BUILT_ON.get(name, ())}
    if len(found) > 1:
        raise _doubt(config, f"it has keys of both {' and '.join(sorted(found))}.")
    if not found:
        raise _doubt(config, f"no key tells whose config it is: {', '.join(PEERS)}.")
    return found.pop()


def require_certain(config: PeerConfig, name: str) -> None:
    """After the peer's `rules`. A default stands only if nothing else can be setting the key."""
    if entry := config.conditional_setting():
        raise Fault(
            entry.node.place,
            f"{entry.path[-1]} is set under a condition. To count it as set, say --from {name}.",
        )
    if config.is_explicit or config.has(*PEERS[name].KEYS):
        return
    if config.is_python or config.has(*_INCLUDES) or not config.has(*PEERS[name].COMPLETE):
        raise _doubt(
            config,
            f"it looks like {name}'s, but does not say whether to checkpoint, and something else may.",
            "To take the trainer's default, name it with --from.",
        )


def _doubt(config: PeerConfig, cause: str, way_out: str = "Name the trainer with --from.") -> Fault:
    return Fault(Place(config.source), f"{cause} {way_out}")
