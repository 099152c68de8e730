"""The `ckconf` command. Each verb imports only what it needs: `check` must not wait for torch."""

import difflib
import gc
import io
import os
import sys
from collections.abc import Sequence

from ckconf.cli.status import Status
from ckconf.cli.termination import Terminated
from ckconf.report.messages import say

__all__ = ["main"]

_MODEL_VERBS = ("train", "explain", "estimate", "verify", "plan", "compare")
_TRACING_VERBS = ("explain", "estimate", "plan")
_POLICY_VERBS = ("check", "list", "import")

_USAGE = """\
usage: ckconf VERB [KEY=VALUE ...]

With a model (`ckconf train --help` lists the keys):
  train      validate a policy, train with it, and measure the peak
  explain    which modules each rule takes, and which file set each key
  estimate   the peak without and with a policy, and whether it fits
  verify     check that a policy changes no loss, gradient or other state
  plan       print the fastest policy that fits budget=SIZE or budget=CARD
  compare    set several policies side by side

With a script of your own, unedited (`ckconf run --help`):
  run [KEY=VALUE ...] -- SCRIPT [ARGUMENT ...]

Without a model:
  check FILE...   report every fault in policy files
  list            the policies that have names, and where they come from
  import FILE     print another tool's checkpointing settings as a policy

For example:
  ckconf train +ckpt=selective model=resnet
  ckconf estimate ckpt=long_context model=hf model.name=FOLDER budget=rtx4090
  ckconf compare none full sqrt report=memory.html
  ckconf run ckpt=full -- train.py --lr 1e-4
  ckconf plan budget=60% > conf/ckpt/mine.yaml

Exit status: 0 fine, 1 a validation failed, 2 bad input. With strict=true, on
any verb, a warning is a failure.
"""


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        argv = sys.argv[1:]
        if argv and argv[0] in _TRACING_VERBS:
            _spare_the_collector()
    if argv and argv[0] in (*_MODEL_VERBS, "run"):
        from ckconf.cli.requirements import hydra_fault

        if fault := hydra_fault():
            say(f"error: {fault}", sys.stderr)
            return Status.BAD_INPUT
    if list(argv[:1]) == ["run"]:  # the streams and Ctrl-C are then the script's
        from ckconf.cli import running

        return running.run(argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name or description may hold what it cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(argv))
        sys.stdout.flush()
        return int(status)
    except Terminated as stop:
        say(f"\nTerminated by {stop}", sys.stderr)
        return Status.TERMINATED
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return Status.INTERRUPTED
    except BrokenPipeError:
        # As in `ckconf explain | head`. Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.PIPE_CLOSED


def _spare_the_collector() -> None:
    """Walking the libraries' objects takes seconds, and with no real step there is little to free."""
    gc.set_threshold(50_000, 20, 100)


def _dispatch(argv: list[str]) -> int:
    if not argv:
        sys.stderr.write(_USAGE)
        return Status.BAD_INPUT
    verb, *arguments = argv
    if verb in _POLICY_VERBS:
        from ckconf.cli import policy_verbs

        return policy_verbs.run(verb, arguments)
    if verb in _MODEL_VERBS:
        from ckconf.cli import application

        return application.run(verb, arguments)
    if verb in ("-h", "--help", "help"):
        sys.stdout.write(_USAGE)
        return Status.FINE
    if verb == "--version":
        from importlib.metadata import version

        print(f"ckconf {version('ckconf')}")
        return Status.FINE

    verbs = (*_MODEL_VERBS, "run", *_POLICY_VERBS)
    nearest = difflib.get_close_matches(verb, verbs, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Begin with one of {', '.join(verbs)}."
    say(f"error: '{verb}' is not a verb. {hint}", sys.stderr)
    return Status.BAD_INPUT
