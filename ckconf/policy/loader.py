"""The one loader, for the command line and for Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ckconf.errors import PolicyError
from ckconf.policy.document import Allowance, OverLimit, from_data
from ckconf.policy.faults import Fault, Faults, Place, quote
from ckconf.policy.layer import Layer, read_layer, references
from ckconf.policy.merge import Merger
from ckconf.policy.records import Setting
from ckconf.policy.scalars import INVALID, refuse_interpolation
from ckconf.policy.schema import Policy
from ckconf.policy.search import PolicyFile, SearchPath, Shelf
from ckconf.policy.yaml_reader import from_yaml

MAX_FILES = 64

# The `defaults` of a mapping reach what those of a file in the working directory would, and no more.
_MAPPING = PolicyFile(Path("<mapping>"), Shelf(Path()))

PolicyLike = Policy | str | os.PathLike[str] | Mapping[Any, Any]
Folders = Iterable[str | os.PathLike[str]]


def load_policy(policy: PolicyLike, *, search_dirs: Folders = ()) -> Policy:
    """Load a policy from a name, `pack:name`, a path, a mapping or a DictConfig (read unresolved).

    Names are looked up in `search_dirs`, `./conf/ckpt`, the installed packs and the built-in policies, in
    that order. Raises one PolicyError that lists every fault, a line each.
    """
    if isinstance(policy, Policy):
        return policy
    return load_layers([("policy", policy)], search_dirs=search_dirs)


def load_layers(layers: Iterable[tuple[str, PolicyLike]], *, search_dirs: Folders = ()) -> Policy:
    """Merge policies as `defaults` would. Each comes with what to call it if it is not a file.

    The result is named after the first, so overrides go like this:
    `load_layers([("ckpt", "full"), ("command line", {"validate": {"budget": "8GiB"}})])`.
    """
    loader = _Loader(SearchPath([search_dirs] if isinstance(search_dirs, str | os.PathLike) else search_dirs))
    sources = [loader.add(policy, label) for label, policy in layers]
    return loader.merger.policy(sources[0])


class _Loader:
    """Feeds each file to the merger after the files that it extends."""

    def __init__(self, search: SearchPath) -> None:
        self.search = search
        self.faults = Faults()
        self.merger = Merger(self.faults)
        self.allowance = Allowance()
        self.files_read = 0

    def add(self, policy: PolicyLike, label: str) -> str:
        """Merge one policy, and return its source."""
        if isinstance(policy, Policy):
            return self.add(policy.to_dict(), policy.source)
        if isinstance(policy, Mapping):
            self._read(policy, label, ())
            return label
        file = self._locate(policy)
        self._read(file.path, file.label, (file,))
        return file.label

    def _locate(self, policy: object) -> PolicyFile:
        if isinstance(policy, os.PathLike):
            return self.search.file_at(Path(policy))
        if not isinstance(policy, str) or not policy.strip():
            found = quote(policy) if isinstance(policy, str) else type(policy).__name__
            raise PolicyError(
                f"a policy is a name, a path or a mapping, not {found}. 'none' changes nothing."
            )
        if "\n" in policy.strip():
            raise PolicyError(f"{quote(policy)} is YAML text, not a name. Save it and pass the file's path.")
        refuse_interpolation(policy)
        return self.search.find(policy.strip())

    def _read(self, content: Path | Mapping[Any, Any], source: str, chain: tuple[PolicyFile, ...]) -> None:
        """`chain` runs from the outermost file down to this one."""
        try:
            if isinstance(content, Path):
                data = self.allowance.read(content, source)
                root = from_yaml(data, source, self.allowance, self.faults.add)
            else:
                root = from_data(content, source, self.allowance)
            layer = read_layer(root, self.faults)
        except OverLimit:
            raise
        except Fault as fault:
            self._give_up(fault.place, fault.message)
        else:
            self._merge(layer, chain)

    def _merge(self, layer: Layer, chain: tuple[PolicyFile, ...]) -> None:
        entries = list(references(layer))
        if entries and entries[-1].value == "_self_":  # Hydra's word for what always holds here
            entries.pop()
        for entry in entries:
            if entry.value is INVALID:
                self.merger.skip()
            elif entry.value == "_self_":
                self._give_up(
                    entry.place, "defaults: a file always goes on top. Put '_self_' last, or drop it."
                )
            else:
                self._extend(entry, chain)
        self.merger.add(layer)

    def _extend(self, entry: Setting, chain: tuple[PolicyFile, ...]) -> None:
        self.files_read += 1
        if self.files_read > MAX_FILES:
            raise OverLimit(entry.place, f"defaults: more than the limit of {MAX_FILES} files are merged.")
        try:
            file = self.search.find(entry.value, chain[-1] if chain else _MAPPING)
        except PolicyError as error:
            self._give_up(entry.place, f"defaults: {error}")
            return
        if any(file.is_same(earlier) for earlier in chain):
            cycle = " -> ".join(each.label for each in (*chain, file))
            self._give_up(entry.place, f"defaults: a cycle: {cycle}. Remove one of these entries.")
        else:
            self._read(file.path, file.label, (*chain, file))

    def _give_up(self, place: Place, message: str) -> None:
        self.faults.add(place, message)
        self.merger.skip()
