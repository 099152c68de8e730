"""`ckconf run`: a script of the user's own, with a policy on the model that it trains."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from ckconf.cli.failures import describe, status_of
from ckconf.cli.interpreter import exit_status, print_uncaught, program_for, wait_for_threads
from ckconf.cli.run_settings import USAGE, read_command_line
from ckconf.cli.status import Status
from ckconf.errors import CkconfError, CkconfWarning
from ckconf.integrations.scripts.attach import Attachment
from ckconf.integrations.scripts.exchange import Exchange, RunRequest
from ckconf.jobs.files import write_text
from ckconf.report.json_text import Document, to_json
from ckconf.report.messages import say
from ckconf.report.summary import closing_lines, summary_of


def run(argv: Sequence[str]) -> int:
    if list(argv[:1]) in (["-h"], ["--help"]):
        sys.stdout.write(USAGE)
        return Status.FINE
    try:
        request, folder, command = read_command_line(argv)
        program = program_for(command)
    except CkconfError as error:
        _say(f"error: {error}")
        return Status.BAD_INPUT

    process = os.getpid()
    with Exchange.opened(request) as exchange:
        with closing(Attachment(str(exchange.folder), is_script=True)):
            status, uncaught = _outcome(program)
            if not status:
                wait_for_threads()
        if os.getpid() != process:  # a fork that has come to the script's end
            sys.stdout.flush()
            os._exit(status)
        reports = exchange.reports()

    status, error_text = _verdict(status, uncaught, reports, request)
    was_interrupted = isinstance(uncaught, KeyboardInterrupt) or status == Status.INTERRUPTED
    for line in closing_lines(reports, has_failed=bool(status)):
        _say(line)
    if folder:
        state = "interrupted" if was_interrupted else "failed" if status else "completed"
        ending = {
            "status": state,
            "error": error_text or (uncaught and _one_line(uncaught)),
            "command": command,
        }
        status = _write_results(folder, reports, ending, is_planned=bool(request.budget)) or status
    if error_text:
        _say(f"error: {error_text}")
    if isinstance(uncaught, KeyboardInterrupt):  # Python then ends by the signal, which stops a shell's loop
        sys.excepthook = lambda *_: None
        raise uncaught
    return int(status)


def _outcome(program: Callable[[], int]) -> tuple[int, BaseException | None]:
    try:
        return program(), None
    except SystemExit as stop:
        return exit_status(stop), None
    except BaseException as error:
        if not _is_ckconfs(error):
            print_uncaught(error)
        return Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1, error


def _is_ckconfs(error: BaseException | None) -> bool:
    return isinstance(error, CkconfError | CkconfWarning)


def _verdict(
    status: int, uncaught: BaseException | None, reports: Sequence[Document], request: RunRequest
) -> tuple[int, str | None]:
    """The exit status, and ckconf's own error. That stands even if the script caught the exception."""
    if failed := next((report for report in reports if report["error"]), None):
        rank = f"rank {failed['rank']}: " if failed["rank"] else ""
        return Status.BAD_INPUT if failed["is_bad_input"] else Status.FAILED, rank + failed["error"]
    if isinstance(uncaught, Exception) and _is_ckconfs(uncaught):
        return status_of(uncaught), describe(uncaught)
    if not reports and not status:
        which = f"no model={request.model}" if request.model else "no model"
        return Status.FAILED, (
            f"{which} was found, so the policy was never applied. A model counts once the script has an "
            "optimizer, and calls the model with gradients passing through it."
        )
    return status, None


def _write_results(folder: Path, reports: Sequence[Document], ending: Document, *, is_planned: bool) -> int:
    """Under a launcher each rank has a command of its own, and so a summary."""
    rank = min((report["rank"] for report in reports), default=int(os.environ.get("RANK") or 0))
    policies = [
        report["policy_yaml"] for report in reports if report["rank"] == 0 and "policy_yaml" in report
    ]
    try:
        name = f"summary-rank{rank}.json" if rank else "summary.json"
        write_text(
            folder / name, to_json(ending | summary_of(reports, has_failed=ending["status"] == "failed"))
        )
        if policies and (not is_planned or reports[-1].get("policy_source") == "plan"):
            write_text(folder / "policy.yaml", policies[-1])
            if is_planned:
                _say(f"the plan is in {folder / 'policy.yaml'}")
    except OSError as error:
        _say(f"error: {describe(error)}")
        return Status.BAD_INPUT
    return Status.FINE


def _one_line(error: BaseException) -> str:
    return traceback.format_exception_only(error)[-1].strip()


def _say(text: str) -> None:
    say(f"ckconf: {text}", sys.stderr)
