"""Text that a terminal shows and does not obey: a policy's description is a stranger's."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], str(text))
