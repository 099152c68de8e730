"""Exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    FINE = 0
    FAILED = 1
    BAD_INPUT = 2
    # As a shell reports SIGINT, SIGPIPE and SIGTERM.
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143
