"""Turns what a job raises into a message and an exit status."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckconf.cli.status import Status
from ckconf.errors import BudgetError, CkconfError, CkconfWarning, RecomputeError
from ckconf.jobs.ranks import Ranks, SharedFailure
from ckconf.report.messages import say

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")


class DivergedError(CkconfError):
    """Training has made the loss or the weights NaN or infinite."""


class Outcome:
    """The worst status of a command's jobs."""

    def __init__(self, ranks: Ranks) -> None:
        self.status = Status.FINE
        self._ranks = ranks
        self._wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except SharedFailure as failure:
            self._record(failure.error, speak=self._ranks.is_first)
            self._ranks.gather(None)  # torchrun ends every rank once one has left, so wait for the message
        except Exception as error:
            self._record(error, speak=True)
            if self._ranks.launched:  # the others may be waiting for this rank, and its leaving ends them
                from ckconf.runtime.ranks import announce_refusal

                announce_refusal(error)
                sys.exit(self.status)

    def _record(self, error: Exception, *, speak: bool) -> None:
        self.status = max(self.status, status_of(error))
        if speak and self._wants_traceback:
            traceback.print_exception(error)
        elif speak:
            rank = "" if self._ranks.is_first else f" on rank {self._ranks.rank}"
            say(f"error{rank}: {describe(error)}", sys.stderr)


def status_of(error: Exception) -> Status:
    failed = isinstance(error, BudgetError | RecomputeError | DivergedError | CkconfWarning)
    return Status.FAILED if failed or _is_out_of_memory(error) else Status.BAD_INPUT


def describe(error: Exception) -> str:
    if isinstance(error, SharedFailure):
        return describe(error.error)
    if isinstance(error, CkconfWarning):
        return f"strict=true: {error}"
    if isinstance(error, CkconfError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    lines = [f"{type(error).__name__}: {str(error).strip()}"]
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(_LIBRARIES) and "-packages" not in f.filename]
    lines.append(f"  at {(own or frames)[-1].filename}:{(own or frames)[-1].lineno}")
    if _is_out_of_memory(error):
        return "\n".join([*lines, "`ckconf estimate budget=SIZE` finds the largest batch that fits."])
    return "\n".join([*lines, "Set HYDRA_FULL_ERROR=1 to see how it got there."])


def _is_out_of_memory(error: Exception) -> bool:
    if "torch" not in sys.modules:  # a mistake in the settings is reported without importing it
        return isinstance(error, MemoryError)
    from ckconf._torch.failures import is_out_of_memory

    return is_out_of_memory(error)
