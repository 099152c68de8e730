"""The text to train on: a plain file, or one field of each record of a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckconf.jobs.settings import SettingsError
from ckconf.policy.faults import quote

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow")
_NOT_SPACE = re.compile(r"\S")
_FIELDS_SHOWN = 8


def read_text(path: str | None, field: str = "text") -> str:
    """Records are joined by an empty line."""
    if path is None:
        from pydoc_data.topics import topics  # what help("with") prints

        return "\n".join(topics[name] for name in sorted(topics))
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise SettingsError(f"data.path: {path} is a table. Save its text as .txt, or its rows as .jsonl.")
    try:
        content = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(
            f"data.path: this model reads a text file, but {path}: {error.strerror}."
        ) from error
    except UnicodeDecodeError as error:
        raise SettingsError(
            f"data.path: {path} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8."
        ) from error
    return "\n\n".join(_fields(content, path, field)) if suffix in _JSON_SUFFIXES else content


def _fields(content: str, path: str, field: str) -> Iterator[str]:
    """A record may span lines, and an array of records counts as its records."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(content, end):
        try:
            value, end = decoder.raw_decode(content, start.start())
            for record in value if isinstance(value, list) else [value]:
                yield _text_of(record, field)
        except json.JSONDecodeError as error:
            raise SettingsError(
                f"data.path: {path}:{error.lineno}: not JSON, at column {error.colno}: "
                f"{error.msg.removesuffix(' at').lower()}."
            ) from None
        except (ValueError, RecursionError) as error:
            line = content.count("\n", 0, start.start()) + 1
            raise SettingsError(f"data.path: {path}:{line}: {error}") from None


def _text_of(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        raise ValueError(
            f'found {quote(json.dumps(record))} where a record such as {{"{field}": ...}} belongs.'
        )
    if isinstance(text := record.get(field), str):
        return text.encode(errors="replace").decode()  # an emoji that was cut in half cannot be tokenized
    if field in record:
        raise ValueError(f"'{field}' is {quote(json.dumps(text))}, and not text.")
    texts = [name for name, value in record.items() if isinstance(value, str)]
    way_out = (
        f"Choose a field, as in data.field={max(texts, key=lambda name: len(record[name]))}."
        if texts
        else "For chats and pairs, use your own trainer under `ckconf run`."
    )
    others = ", ".join(list(record)[:_FIELDS_SHOWN]) or "none"
    raise ValueError(f"the record has no field '{field}'; it has {others}. {way_out}")
