"""What `ckconf run` asks of each process, and what each reports back, as files in a private folder."""

import json
import os
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from ckconf.integrations.scripts import FOLDER_VARIABLE
from ckconf.policy import Policy

_REQUEST = "request.pickle"


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    policy: Policy
    model: str | None = None
    budget: str | None = None  # to plan for, in place of `policy`
    reserve: str | None = None
    planner_options: dict[str, Any] = field(default_factory=dict)
    strict: bool = False
    offload_dir: str | None = None


class Exchange:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    @classmethod
    @contextmanager
    def opened(cls, request: RunRequest) -> Iterator["Exchange"]:
        """Within the block, every Python process that starts is attached."""
        startup = str(Path(__file__).with_name("startup"))
        path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
        with (
            tempfile.TemporaryDirectory(prefix="ckconf-run-") as folder,
            mock.patch.dict(os.environ, {FOLDER_VARIABLE: folder, "PYTHONPATH": path}),
        ):
            Path(folder, _REQUEST).write_bytes(pickle.dumps(request))
            yield cls(folder)

    def request(self) -> RunRequest:
        return pickle.loads((self.folder / _REQUEST).read_bytes())

    @staticmethod
    def new_name() -> str:
        """For a report. Names sort by age."""
        return f"{time.time_ns()}-{os.getpid()}"

    def write(self, name: str, report: dict[str, Any]) -> None:
        with suppress(FileNotFoundError):  # the process has outlived the command
            draft = self.folder / f"{name}.draft"
            draft.write_text(json.dumps(report), encoding="utf-8")
            draft.replace(draft.with_suffix(".json"))

    def reports(self) -> list[dict[str, Any]]:
        """One for each model that a process trained, oldest first."""
        return [json.loads(file.read_bytes()) for file in sorted(self.folder.glob("*.json"))]
