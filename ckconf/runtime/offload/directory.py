"""A private directory that goes when its process does, however that ends."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from ckconf.errors import CkconfWarning

# Waits for the end of its input, which comes even if the trainer is killed. A signal handler would
# miss SIGKILL, and would keep SIGTERM from ending a rank that hangs in a collective.
_JANITOR = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"

_MOUNTS = Path("/proc/self/mounts")
_LARGE_TEMPORARY_FILES = Path("/var/tmp")


class PrivateDirectory:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        warn_if_in_ram(parent, "offload")
        self.path = Path(tempfile.mkdtemp(prefix=f"ckconf-{os.getpid()}-", dir=parent)).absolute()
        self._owner = self.path.stat().st_uid
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Ctrl-C and of signals to the process group
        )

    def make_again(self) -> None:
        """The directory is empty between steps, so a cleaner of temporary files may have removed it."""
        self.path.mkdir(mode=0o700, parents=True)

    def check_owner(self) -> None:
        """Once it has been removed, anyone may make a directory of its name."""
        if self.path.lstat().st_uid != self._owner:
            raise PermissionError(errno.EACCES, f"{self.path.name} now belongs to another user")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with self._janitor:
            self._janitor.kill()


def default_parent() -> Path:
    """The temporary directory, or /var/tmp where the system, not the user, has put that in RAM."""
    usual = Path(tempfile.gettempdir())
    if "TMPDIR" not in os.environ and _is_in_ram(usual) and os.access(_LARGE_TEMPORARY_FILES, os.W_OK):
        return _LARGE_TEMPORARY_FILES
    return usual


def warn_if_in_ram(directory: Path, key: str) -> None:
    if _is_in_ram(directory):
        warnings.warn(
            f"{key}: disk writes to {directory}, which is held in RAM, so the files still take host "
            "memory. Set the offload directory, or TMPDIR, to a directory on a disk.",
            CkconfWarning,
            stacklevel=3,
        )


def _is_in_ram(directory: Path) -> bool:
    if not _MOUNTS.exists():
        return False
    mounts = (os.fsdecode(line).split(" ") for line in _MOUNTS.read_bytes().splitlines())
    kinds = {Path(point): kind for _, point, kind, *_ in mounts}
    directory = directory.resolve()
    kind = next((kinds[path] for path in (directory, *directory.parents) if path in kinds), None)
    return kind in ("tmpfs", "ramfs")
