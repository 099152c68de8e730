"""Sizes and percentages as people write them."""

import re
from decimal import Decimal

from ckconf.errors import PolicyError
from ckconf.policy.faults import quote

_BINARY = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
SIZE_UNITS = {**_BINARY, "TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
_BY_LOWERCASE = {unit.lower(): size for unit, size in SIZE_UNITS.items()} | {"byte": 1, "bytes": 1}

# No device holds a million megabytes, so from here on a bare number can only be bytes.
LEAST_BARE_BYTES = 10**6

NUMBER = r"(?:[0-9]{1,24}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][-+]?[0-9]{1,2})?"


def parse_size(size: str | int) -> int:
    """Bytes for `20GiB` or `512 mb`. An int is bytes already; pass what a user typed as a str."""
    if isinstance(size, int) and not isinstance(size, bool) and size >= 0:
        return size
    text = str(size).strip()
    found = re.fullmatch(rf"({NUMBER})\s*([A-Za-z]*)", re.sub(r"(?<=[0-9])_(?=[0-9])", "", text))
    if not found:
        raise PolicyError(f"{quote(text)} is not a size. {_number_hint(text)}Write it like 20GiB or 1.5 GB.")
    number, unit = found.groups()
    if not unit:
        if 0 < Decimal(number) < LEAST_BARE_BYTES:
            raise PolicyError(f"{number} has no unit. Write {number}GiB, {number}MiB or {number}B.")
        unit = "B"
    if unit.lower() not in _BY_LOWERCASE:
        prefix = unit[0].upper()
        choices = f"{number}{prefix}iB or {number}{prefix}B" if prefix in "KMGT" else ", ".join(SIZE_UNITS)
        raise PolicyError(f"{quote(unit)} is not a unit of size. Write {choices}.")
    return int(Decimal(number) * _BY_LOWERCASE[unit.lower()])


def parse_percent(text: str) -> float:
    """The fraction for `30%`."""
    text = str(text).strip()
    found = re.fullmatch(rf"({NUMBER})\s*(%?)", text)
    if not found:
        raise PolicyError(f"{quote(text)} is not a percentage. {_number_hint(text)}Write it like 30%.")
    number = Decimal(found[1])
    if number and not found[2]:
        meant = number * 100 if number < 1 else number
        raise PolicyError(f"{text} has no percent sign. Did you mean {meant.normalize():f}%?")
    return float(number / 100)


def parse_size_or_share(text: str) -> int | float:
    """Bytes for a size, and a fraction for a percentage."""
    return parse_percent(text) if "%" in text else parse_size(text)


def format_size(size: int) -> str:
    """A size rounded for reading: `1.50 GiB`."""
    for unit, unit_size in _BINARY.items():
        if abs(size) >= unit_size:
            count = size / unit_size
            return f"{count:.{2 if abs(count) < 10 else 1}f} {unit}"
    return f"{size} B"


def exact_size(size: int) -> str:
    """The text with the fewest digits that `parse_size` reads back as `size`, in the largest such unit."""
    units = sorted(SIZE_UNITS, key=lambda unit: (unit.endswith("iB"), SIZE_UNITS[unit]), reverse=True)
    numbers = {unit: f"{(Decimal(size) / SIZE_UNITS[unit]).normalize():f}" for unit in units}
    unit = min(units, key=lambda unit: (SIZE_UNITS[unit] > max(size, 1), len(numbers[unit].replace(".", ""))))
    return numbers[unit] + unit


def exact_percent(fraction: float) -> str:
    """The text that `parse_percent` reads back as `fraction`."""
    return f"{(Decimal(str(fraction)) * 100).normalize():f}%"


def _number_hint(text: str) -> str:
    if "," in text:
        return "A comma may mean decimals or thousands: use a point, or leave it out. "
    return "It cannot be negative. " if text.startswith("-") else ""
