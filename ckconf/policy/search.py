"""Names -> files: the user's folders, then installed packs, then the built-in policies."""

import functools
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ckconf.errors import PolicyError
from ckconf.policy.faults import quote, suggest

ENTRY_POINT_GROUP = "ckconf.policies"
BUILTIN = "builtin"
SUFFIXES = (".yaml", ".yml")
LOCAL_DIR = Path("conf", "ckpt")


def conf_dir() -> Path:
    """The Hydra config that ships with ckconf: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


@dataclass(frozen=True)
class Shelf:
    """A folder of policies."""

    directory: Path
    pack: str | None = None  # None for a folder of the user's
    provider: str = ""  # a pack's distribution and version

    def files(self) -> list["PolicyFile"]:
        paths = sorted(path for suffix in SUFFIXES for path in self.directory.glob(f"[!.]*{suffix}"))
        return [PolicyFile(path, self) for path in paths if os.path.isfile(path)]

    def find(self, name: str) -> "PolicyFile | None":
        names = [name] if has_suffix(name) else [name + suffix for suffix in SUFFIXES]
        found = [PolicyFile(path, self) for each in names if os.path.isfile(path := self.directory / each)]
        if len(found) > 1:
            raise PolicyError(f"{quote(name)} is both {found[0].label} and {found[1].label}. Remove one.")
        return found[0] if found else None


@dataclass(frozen=True)
class PolicyFile:
    path: Path
    shelf: Shelf

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def label(self) -> str:
        """How messages name the file. It loads the file too."""
        if self.shelf.pack:
            return f"{self.shelf.pack}:{os.path.relpath(self.path, self.shelf.directory)}"
        return str(self.path)

    def is_same(self, other: "PolicyFile") -> bool:
        return os.path.realpath(self.path) == os.path.realpath(other.path)


def has_suffix(reference: str) -> bool:
    return reference.lower().endswith(SUFFIXES)


class SearchPath:
    def __init__(self, search_dirs: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.builtin = Shelf(conf_dir() / "ckpt", BUILTIN)
        # In a clone ./conf/ckpt is the built-in folder, and keeps that folder's place behind the packs.
        folders = {os.path.realpath(folder): Path(folder) for folder in (*search_dirs, LOCAL_DIR)}
        folders.pop(os.path.realpath(self.builtin.directory), None)
        self.local = [Shelf(folder) for folder in folders.values()]
        self.broken_packs: dict[str, str] = {}  # name -> why; filled along with `packs`

    @functools.cached_property
    def packs(self) -> list[Shelf]:
        shelves = []
        for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
            provider = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
            directory = _package_directory(entry.value)
            if entry.name == BUILTIN:
                self.broken_packs[provider] = (
                    f"{provider} names a pack '{BUILTIN}', which is reserved. Rename it."
                )
            elif directory is None:
                self.broken_packs[entry.name] = (
                    f"pack {quote(entry.name)} of {provider} points to {quote(entry.value)}, which is not "
                    "an installed folder. Its entry point must name the package that holds the files."
                )
            else:
                shelves.append(Shelf(directory, entry.name, provider))
        return shelves

    def files(self) -> list[PolicyFile]:
        """Every policy with a name, in the order of lookup."""
        return [file for shelf in (*self.local, *self.packs, self.builtin) for file in shelf.files()]

    def find(self, reference: str, referrer: PolicyFile | None = None) -> PolicyFile:
        """The file for a name, `pack:name` or path. `referrer` is the file whose `defaults` holds it."""
        qualified = re.fullmatch(r"([\w.-]{2,}):(.+)", reference)  # one letter is a Windows drive
        if qualified and not os.path.isfile(reference):
            return self._in_pack(*qualified.groups())
        if has_suffix(reference) or reference.startswith(".") or os.path.isabs(reference):
            return self._at_path(reference, referrer)
        for tier in self._tiers(reference, referrer):
            found = [file for shelf in tier if (file := shelf.find(reference))]
            found = [file for file in found if not (referrer and file.is_same(referrer))]
            if len(found) > 1:
                choices = " or ".join(f"{file.shelf.pack}:{reference}" for file in found)
                raise PolicyError(f"several packs offer {quote(reference)}. Write {choices}.")
            if found:
                return found[0]
        try:
            return self._at_path(reference, referrer)
        except PolicyError:
            folders = ", ".join(str(shelf.directory) for shelf in self.local)
            places = f"{folders}, the installed packs or" if folders else "the installed packs or"
            names = dict.fromkeys(file.name for file in self.files())
            raise PolicyError(
                f"no policy named {quote(reference)} in {places} the built-in ones. "
                + suggest(reference, names)
            ) from None

    def _tiers(self, name: str, referrer: PolicyFile | None) -> Iterator[list[Shelf]]:
        """Where to look, in order. Lazy, since finding the packs reads every installed distribution."""
        if referrer and referrer.shelf.pack:
            # What a pack means must not depend on the files of whoever installs it.
            yield from ([referrer.shelf], [self.builtin])
            yield self.packs
            return
        local = self.local
        if referrer and referrer.name == name:  # it extends what it shadows
            folder = os.path.realpath(referrer.path.parent)
            folders = [os.path.realpath(shelf.directory) for shelf in local]
            local = local[folders.index(folder) + 1 :] if folder in folders else local
        yield from ([shelf] for shelf in local)
        yield self.packs
        yield [self.builtin]

    def _in_pack(self, pack: str, name: str) -> PolicyFile:
        shelves = [self.builtin] if pack == BUILTIN else [shelf for shelf in self.packs if shelf.pack == pack]
        if not shelves:
            known = [*(str(shelf.pack) for shelf in self.packs), BUILTIN]
            missing = f"no pack named {quote(pack)} is installed. {suggest(pack, known)}"
            raise PolicyError(self.broken_packs.get(pack, missing))
        if len(shelves) > 1:
            providers = " and ".join(shelf.provider for shelf in shelves)
            raise PolicyError(f"{providers} both name a pack {quote(pack)}. Uninstall one.")
        if file := shelves[0].find(name):
            return file
        names = [file.name for file in shelves[0].files()]
        raise PolicyError(f"the pack {quote(pack)} has no policy {quote(name)}. {suggest(name, names)}")

    def _at_path(self, reference: str, referrer: PolicyFile | None) -> PolicyFile:
        if referrer is None:
            return self.file_at(Path(reference))
        if file := Shelf(referrer.path.parent).find(reference):
            return PolicyFile(file.path, referrer.shelf)
        raise _no_file(referrer.path.parent / reference)

    def file_at(self, path: Path) -> PolicyFile:
        """The file that the user, not a policy, asked for: it may have any suffix, or be a pipe."""
        path = Path(os.path.expanduser(path))
        if os.path.exists(path) and not os.path.isdir(path):
            return PolicyFile(path, Shelf(path.parent))
        for shelf in (Shelf(Path()), *self.local):
            if file := shelf.find(str(path)):
                return file
        raise _no_file(path)


def _no_file(path: Path) -> PolicyError:
    if os.path.isdir(path):
        return PolicyError(f"{quote(str(path))} is a folder. Name a policy file in it.")
    siblings = Shelf(path.parent).files() if os.path.isdir(path.parent) else []
    hint = suggest(path.name, [file.path.name for file in siblings]) if siblings else "Check the path."
    return PolicyError(f"there is no file {quote(str(path))}. {hint} A name, unlike a path, takes no suffix.")


def _package_directory(dotted: str) -> Path | None:
    top, *below = parts = dotted.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    # Only the top level is looked up: find_spec imports the parents of a dotted name.
    spec = importlib.util.find_spec(top)
    folders = (Path(root, *below) for root in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if folder.is_dir()), None)
