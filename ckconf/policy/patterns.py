"""A policy's regexes: checked when they are read, and matched under a time limit."""

import functools
import math
import re
import warnings

import regex

from ckconf.errors import PolicyError
from ckconf.policy.faults import quote

MAX_PATTERN_LENGTH = 4096
MAX_REPEATS = 10_000
MATCH_SECONDS = 0.25

# What YAML makes of a regex's escapes between double quotes.
_YAML_ESCAPES = {"\a": r"\a", "\b": r"\b", "\t": r"\t", "\n": r"\n", "\v": r"\v", "\f": r"\f", "\r": r"\r"}


def fullmatch(pattern: str, text: str) -> bool:
    """Whether `pattern` matches the whole of `text`. Raises PolicyError if it backtracks without end."""
    try:
        return compile_pattern(pattern).fullmatch(text, timeout=MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise PolicyError(
            f"the regex {quote(pattern)} backtracks too much: it was stopped after {MATCH_SECONDS} s on "
            f"{quote(text)}. Remove repetition inside repetition, as in (a+)+ or (a|.)*."
        ) from None


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    _refuse_typing_slips(pattern)
    _refuse_oversize(pattern)
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)  # the dialect is that of `re`; `regex` is here for its timeout
        return regex.compile(pattern)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        if re.fullmatch(r"[\w.*?]*", pattern):
            raise PolicyError(
                f"{quote(pattern)} is a glob, but a regex belongs here. Try {quote(glob_to_regex(pattern))}."
            ) from None
        raise PolicyError(
            f"{quote(pattern)} is not a regex: {error}. Put a backslash before a literal ( ) [ * + or ?."
        ) from None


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
    # Compiling writes repeats out in full, and has no timeout. The product bounds any nesting of them.
    counts = [max(int(count), 1) for count in re.findall(r"\{(\d+)", pattern.replace(" ", ""))]
    if math.prod(counts) > MAX_REPEATS:
        raise PolicyError(
            f"the repeat counts in {quote(pattern)} multiply to more than the limit of {MAX_REPEATS}. "
            "Use + or * for them."
        )
