"""The verbs that take a model."""

from collections.abc import Callable

from ckconf.cli.comparing import compare
from ckconf.cli.inspecting import estimate, explain
from ckconf.cli.planning import plan
from ckconf.cli.session import Request, Session
from ckconf.cli.training import train
from ckconf.cli.verifying import verify

_VERBS: dict[str, Callable[[Session], float | None]] = {
    "train": train,
    "explain": explain,
    "estimate": estimate,
    "verify": verify,
    "plan": plan,
    "compare": compare,
}


def run(request: Request) -> float | None:
    """Returns what a sweeper would minimize, if the verb has such a figure."""
    session = Session(request)
    with session.running():
        return _VERBS[request.verb](session)
