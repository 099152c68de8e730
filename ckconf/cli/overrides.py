"""Turns overrides as people type them into what Hydra takes."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ckconf.jobs.settings import SettingsError, setting_names

# Paths and regexes, which are full of characters that Hydra's grammar reserves.
_TEXT_KEY = re.compile(
    r"ckpt|report|data\.(path|field)|train\.(save|offload_dir)|model\.(name|factory|freeze|lora\.targets)"
    r"|ckpt\.description|ckpt\.rules\..*\.match\.(name|type)"
)
# A policy's keys and a constructor's arguments are there whether or not a file spells them out, and are
# checked by whatever takes them.
_OPEN_KEY = re.compile(r"(ckpt|model\.args)\..+")


def prepare_overrides(verb: str, arguments: Sequence[str], *, multirun: bool) -> list[str]:
    overrides, compared = [], []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        bare_key = key.lstrip("+")
        if key.startswith("~"):
            overrides.append(argument)
        elif not equals:
            if verb != "compare":
                raise SettingsError(
                    f"'{argument}' is not KEY=VALUE. To choose a policy, write ckpt={argument}."
                )
            compared.append(argument)
        elif bare_key == "ckpt" and verb == "compare" and "," in value and not multirun:
            compared += value.strip("[]").split(",")
        elif bare_key == "allocator" and "," in value and value[0] not in "'\"" and not multirun:
            overrides.append(f"++allocator={_quoted(value)}")
        elif bare_key == "ckpt" and value.startswith("["):
            raise SettingsError(f"{argument}: choose one policy. Its `defaults` can merge several.")
        elif bare_key == "ckpt":
            overrides.append(f"ckpt={'none' if value == 'null' else _as_text(value)}")
        else:
            prefixed = _with_prefix(key)
            overrides.append(f"{prefixed}={_as_text(value) if _TEXT_KEY.fullmatch(bare_key) else value}")
    if compared:
        overrides.append(f"policies=[{','.join(_quoted(name.strip()) for name in compared)}]")
    return overrides


def _with_prefix(key: str) -> str:
    """Hydra wants a + before a key that is new, and none before one that is not. Here either will do."""
    bare_key = key.lstrip("+")
    if bare_key == "model":
        return bare_key
    is_known = key != bare_key and bare_key in setting_names()
    return f"++{bare_key}" if is_known or _OPEN_KEY.fullmatch(bare_key) else key


def _as_text(value: str) -> str:
    """`value` as it is if Hydra reads it as text, a list or a sweep; else in quotes."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return _quoted(value)
    # Unquoted, Hydra would take a regex's `\(` for an escape of its own, and 2024 for a number.
    is_changed = not parsed.is_sweep_override() and not value.startswith(("'", '"', "[")) and value != "null"
    return _quoted(value) if is_changed and parsed.value() not in (value, True, False) else value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
