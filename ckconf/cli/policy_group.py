"""The config group `ckpt`: Hydra is given what ckconf's loader makes of a policy, and never the file.

A file that Hydra read by itself could run code (`_target_`), read the environment (interpolation) and change
other settings (`@package`, `defaults`).
"""

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from ckconf.errors import PolicyError
from ckconf.policy import Policy, SearchPath, load_layers, load_policy

GROUP = "ckpt"
COMMAND_LINE = "the command line"


class PolicySource(ConfigSource):
    """Claims every name in the group, so that none falls through to a source that reads files."""

    @staticmethod
    def scheme() -> str:
        return "ckconf"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", GROUP)

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(f"{GROUP}/")

    def load_config(self, config_path: str) -> ConfigResult:
        policy = _load(config_path.removeprefix(f"{GROUP}/"), tuple(json.loads(self.path)))
        config = OmegaConf.create(policy.to_dict())
        return ConfigResult(self.provider, self.full_path(), config, header={"package": GROUP})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "":
            return [] if results_filter == ObjectType.CONFIG else [GROUP]
        return [] if results_filter == ObjectType.GROUP else sorted(policy_names(json.loads(self.path)))


class PolicySourceFirst(SearchPathPlugin):
    # Hydra cannot forget a plugin, so outside `served` this one does nothing.
    search_dirs: ClassVar[Sequence[str] | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.search_dirs is not None:
            search_path.prepend("ckconf", f"{PolicySource.scheme()}://{json.dumps(self.search_dirs)}")


@contextmanager
def served(config_dirs: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Offer the group to Hydra. Yields the folders that are searched before the usual ones."""
    search_dirs = tuple(os.path.join(folder, GROUP) for folder in config_dirs)
    Plugins.instance().register(PolicySource)
    Plugins.instance().register(PolicySourceFirst)
    PolicySourceFirst.search_dirs = search_dirs
    try:
        yield search_dirs
    finally:
        PolicySourceFirst.search_dirs = None
        forget_loaded()


def forget_loaded() -> None:
    _load.cache_clear()


def policy_names(search_dirs: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(file.path.stem for file in SearchPath(search_dirs).files()))


def composed_policy(choice: str | None, composed: Any, search_dirs: tuple[str, ...]) -> Policy:
    """The chosen policy under whatever overrides changed, merged by a policy's rules and not by Hydra's."""
    reference = choice or "builtin:none"
    chosen = _load(reference, search_dirs)
    if composed is None:
        return chosen
    if not isinstance(composed, Mapping):
        raise PolicyError(
            f"{GROUP}: choose a policy with ckpt=NAME, or `override /ckpt: NAME` under `defaults`."
        )
    changes = _changes(chosen.to_dict() if choice else {}, composed, depth=3)
    if not changes:
        return chosen
    return load_layers([(GROUP, reference), (COMMAND_LINE, changes)], search_dirs=search_dirs)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """What turns `before` into `after`. Below `depth` (rules, a rule, its key) values are replaced whole."""
    changes: dict[str, Any] = dict.fromkeys(before.keys() - after.keys())
    for key, new in after.items():
        old = before.get(key)
        if key not in before or new != old:
            descend = depth > 1 and isinstance(old, Mapping) and isinstance(new, Mapping)
            changes[key] = _changes(old, new, depth - 1) if descend else new  # type: ignore[arg-type]
    return changes


@functools.cache
def _load(reference: str, search_dirs: tuple[str, ...]) -> Policy:
    # Hydra composes several times over, and the file may be a pipe.
    return load_policy(reference, search_dirs=search_dirs)
