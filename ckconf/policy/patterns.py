"""A policy's regexes: checked when they are read, and matched under a time limit."""

import functools
import math
import re
import warnings

import regex

from ckconf.errors import PolicyError
from ckconf.policy.faults import quote

MAX_PATTERN_LENGTH = 4096
MAX_UNROLLED_LENGTH = 50_000
MATCH_SECONDS = 0.25

# What YAML makes of a regex's escapes between double quotes.
_YAML_ESCAPES = {"\a": r"\a", "\b": r"\b", "\t": r"\t", "\n": r"\n", "\v": r"\v", "\f": r"\f", "\r": r"\r"}


def fullmatch(pattern: str, text: str) -> bool:
    """Whether `pattern` matches the whole of `text`. Raises PolicyError if it backtracks without end."""
    try:
        return _compiled(pattern).fullmatch(text, timeout=MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise PolicyError(
            f"the regex {quote(pattern)} backtracks too much: it was stopped after {MATCH_SECONDS} s on "
            f"{quote(text)}. Remove repetition inside repetition, as in (a+)+ or (a|.)*."
        ) from None


def check_pattern(pattern: str) -> None:
    """Raise PolicyError unless `pattern` is a regex in the dialect of `re`, and within the limits."""
    _refuse_oversize(pattern)
    _refuse_typing_slips(pattern)
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise _not_a_regex(pattern, error) from None


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    """By the `regex` package, because `re` has no timeout."""
    check_pattern(pattern)
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise _not_a_regex(pattern, error) from None


def _not_a_regex(pattern: str, error: Exception) -> PolicyError:
    if re.fullmatch(r"[\w.*?]*", pattern):
        meant = quote(glob_to_regex(pattern))
        return PolicyError(f"{quote(pattern)} is a glob, but a regex belongs here. Try {meant}.")
    return PolicyError(
        f"{quote(pattern)} is not a regex: {error}. Put a backslash before a literal ( ) [ * + or ?."
    )


def glob_to_regex(glob: str) -> str:
    """A readable regex for what `fnmatch.fnmatchcase` matches; fnmatch.translate's is not for people."""

    def translate(token: re.Match[str]) -> str:
        if members := token["members"]:
            return f"[{'^' if token['negated'] else ''}{re.escape(members).replace(re.escape('-'), '-')}]"
        return {"*": ".*", "?": "."}.get(token[0][0]) or re.escape(token[0])

    return re.sub(r"\*+|\[(?P<negated>!)?+(?P<members>.[^\]]*)\]|.", translate, glob, flags=re.DOTALL)


def _refuse_typing_slips(pattern: str) -> None:
    for char in pattern:
        if escape := _YAML_ESCAPES.get(char):
            name = "a backspace" if char == "\b" else "a control character"
            raise PolicyError(
                f"the regex holds {name}, which is what {escape} means between double quotes. "
                "Write the regex on one line, in single quotes."
            )
        if char in "\u2018\u2019\u201c\u201d":
            raise PolicyError(f"{quote(pattern)} holds a curly quote. Use straight single quotes.")
        if not char.isprintable():
            raise PolicyError(f"the regex {quote(pattern)} holds an invisible character. Remove it.")


def _refuse_oversize(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise PolicyError(f"the regex is longer than the limit of {MAX_PATTERN_LENGTH} characters. Split it.")
    # Compiling has no timeout, and writes a repeat out once more than its least count. At worst all
    # the repeated groups lie inside one another.
    repeats = re.findall(r"(\)?)(?:\+|\{(\d+))", pattern.replace(" ", ""))
    of_groups = math.prod(int(count or 1) + 1 for group, count in repeats if group)
    of_characters = max((int(count or 1) + 1 for group, count in repeats if not group), default=1)
    if len(pattern) * of_characters * of_groups > MAX_UNROLLED_LENGTH:
        raise PolicyError(
            f"with its repeats written out, {quote(pattern)} may pass the limit of {MAX_UNROLLED_LENGTH} "
            "characters. Use * for them."
        )
