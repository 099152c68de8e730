"""Every mode and key of a policy, in one table."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

TILE_MODES = frozenset({"tiled", "chunked_loss"})
ROUNDING_MODES = TILE_MODES | {"reentrant"}  # they may sum in another order; the others are bitwise


@dataclass(frozen=True, kw_only=True)
class Places:
    """Regexes for the names of a model's blocks, of the parts inside them, and of its head."""

    block: str
    part: str
    head: str


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The keys that each of the `Places` gets. One without keys is left as it is."""

    block: dict[str, Any] | None = None
    part: dict[str, Any] | None = None
    head: dict[str, Any] | None = None

    @property
    def keys(self) -> dict[str, dict[str, Any]]:
        return {place: keys for place, keys in vars(self).items() if keys is not None}

    @property
    def modes(self) -> set[str]:
        return {keys["mode"] for keys in self.keys.values()}

    @property
    def is_bitwise(self) -> bool:
        return not (self.modes & ROUNDING_MODES or self.compiles)

    @property
    def compiles(self) -> bool:
        return any(keys.get("compile") for keys in self.keys.values())

    @property
    def insists_on_tiles(self) -> bool:
        return any(keys["mode"] == "tiled" and not keys.get("optional") for keys in self.keys.values())

    @property
    def offloads_weights(self) -> bool:
        """Frozen ones. Beside `offload_optimizer`, the key has the trained ones to move."""
        return any("offload_weights" in k and "offload_optimizer" not in k for k in self.keys.values())

    @property
    def offloads_trained_weights(self) -> bool:
        """Under autocast, one that is used twice is then cast twice, and its gradient rounds otherwise."""
        return any({"offload_weights", "offload_optimizer"} <= keys.keys() for keys in self.keys.values())

    def with_full_for_tiles(self) -> "Rule":
        """What this trains exactly, the tile modes should too."""
        tiled = [place for place, keys in self.keys.items() if keys["mode"] in TILE_MODES]
        return replace(self, **{place: {"mode": "full", "optional": True} for place in tiled})

    def policy(self, places: Places, rows: int) -> dict[str, Any]:
        """A policy with a rule named after each place, and `rows` in a tile."""
        rules = {}
        for place, keys in self.keys.items():
            needed = {"rows": rows} if keys["mode"] in TILE_MODES else {"nested": True}
            rules[place] = {"match": {"name": getattr(places, place)}, **needed, **keys}
        return {"rules": rules}


def freeze_matrices(model: nn.Module) -> None:
    """Gives `offload_weights` something to move, and leaves the vectors to be trained."""
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim > 1:
            parameter.requires_grad_(False)


_TILES_IF_POSSIBLE = {"mode": "tiled", "optional": True}
_CHUNKED = {"mode": "chunked_loss"}
_TRAINED_AWAY = {"offload_weights": "cpu", "offload_optimizer": "cpu"}

RULES = {
    "full": Rule(block={"mode": "full"}),
    "full-cpu": Rule(block={"mode": "full", "offload": "cpu", "drop_output": True}),
    "full-disk": Rule(block={"mode": "full", "offload": "disk"}),
    "full-dropped": Rule(block={"mode": "full", "drop_output": True, "group": 2}),
    "selective": Rule(block={"mode": "selective"}),
    "selective-attention": Rule(block={"mode": "selective", "keep": ["attention"]}),
    "selective-disk": Rule(block={"mode": "selective", "offload": "disk"}),
    "selective-dropped": Rule(
        block={"mode": "selective", "keep": ["aten::bernoulli_"], "drop_output": True, "group": 2}
    ),
    "reentrant": Rule(block={"mode": "reentrant"}),
    "reentrant-disk": Rule(block={"mode": "reentrant", "offload": "disk"}),
    "none-disk": Rule(block={"mode": "none", "offload": "disk"}),
    "tiled": Rule(part={"mode": "tiled"}),
    "tiled-optional": Rule(part=_TILES_IF_POSSIBLE),
    "tiled-disk": Rule(part={**_TILES_IF_POSSIBLE, "offload": "disk"}),
    "chunked_loss": Rule(head=_CHUNKED),
    "long_context": Rule(block={"mode": "full", "offload": "cpu"}, part=_TILES_IF_POSSIBLE, head=_CHUNKED),
    "selective-tiles": Rule(block={"mode": "selective"}, part=_TILES_IF_POSSIBLE, head=_CHUNKED),
    "full-weights": Rule(block={"mode": "full", "offload_weights": "disk", "group": 2}),
    "selective-weights": Rule(block={"mode": "selective", "keep": [], "offload_weights": "cpu"}),
    "tiles-weights": Rule(
        block={"mode": "none", "offload_weights": "cpu"},
        part=_TILES_IF_POSSIBLE,
        head={**_CHUNKED, "offload_weights": "cpu"},
    ),
    "selective-trained": Rule(block={"mode": "selective", **_TRAINED_AWAY}),
    "tiles-trained": Rule(
        block={"mode": "full", **_TRAINED_AWAY}, part=_TILES_IF_POSSIBLE, head={**_CHUNKED, **_TRAINED_AWAY}
    ),
}

# Apart, since a run under one of these takes a hundred times as long.
_COMPILE = {"compile": True}
COMPILED_RULES = {
    "compiled-none": Rule(block={"mode": "none", **_COMPILE}),
    "compiled-full": Rule(block={"mode": "full", **_COMPILE}),
    "compiled-dropped": Rule(block={"mode": "full", "drop_output": True, "group": 2, **_COMPILE}),
    "compiled-selective": Rule(block={"mode": "selective", "offload": "disk", **_COMPILE}),
    "compiled-tiles": Rule(
        block={"mode": "full", **_COMPILE}, part=_TILES_IF_POSSIBLE, head={**_CHUNKED, **_COMPILE}
    ),
}
