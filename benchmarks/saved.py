"""Figures that are saved as they come, so that a long run can be interrupted."""

import json
import os
from pathlib import Path
from typing import Any


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, figures: dict[str, Any]) -> None:
    """A line for each key, and never half a file."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in figures.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    os.replace(path.with_suffix(".tmp"), path)
