"""A document as versioned JSON. This imports no torch."""

import json
import math
from typing import Any

VERSION = 1

Document = dict[str, Any]


def to_json(document: Document, *, one_line: bool = False) -> str:
    return json.dumps(_finite({"version": VERSION, **document}), indent=None if one_line else 2) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a run that diverged must still be readable."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
