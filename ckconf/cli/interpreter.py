"""Runs a script, a module or a command as `python` or a shell would."""

import builtins
import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from ckconf.jobs.settings import SettingsError

# The frames that lie between the script's own.
_HIDDEN_FRAMES = ("ckconf.cli.", "ckconf.integrations.scripts.attach", "runpy")


def program_for(command: Sequence[str]) -> Callable[[], int]:
    """Python code runs in this process, so that signals and a debugger reach it as they would without."""
    first, *rest = command
    if (
        first in ("python", "python3", sys.executable)
        and rest
        and (rest[0] in ("-m", "-c") or rest[0][:1] != "-")
    ):
        first, *rest = rest
    if first in ("-m", "-c"):
        if not rest:
            raise SettingsError(f"{first} needs {'a module' if first == '-m' else 'code'} after it.")
        return partial(_run_module if first == "-m" else _run_code, *rest)
    if first.startswith("-"):
        raise SettingsError(
            f"for Python's option {first}, begin the command with python: -- python {first} ..."
        )
    path = first if os.path.exists(first) else shutil.which(first)
    if path is None:
        raise SettingsError(f"{first} is neither a file nor a command.")
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        return partial(_run_folder, path, *rest)
    if path.endswith(".py") or not os.access(path, os.X_OK):
        return partial(_run_file, path, *rest)
    return partial(_run_process, [os.path.abspath(path), *rest])


def print_uncaught(error: BaseException) -> None:
    """As Python prints an exception that ends a program."""
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not str(entry.tb_frame.f_globals.get("__name__")).startswith(_HIDDEN_FRAMES):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    sys.excepthook(type(error), error.with_traceback(entry), entry)


def exit_status(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


def wait_for_threads() -> None:
    """As Python does before it exits. A join would hang on a pool's threads, which wait for the exit."""
    if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
        threading._shutdown()  # type: ignore[attr-defined]


def _begin(folder: str, argv: Sequence[str]) -> None:
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _execute(source: str | bytes, filename: str, **attributes: object) -> int:
    # Unlike runpy's, this `__main__` lasts, as exit handlers and threads that pickle need it to.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(attributes, __builtins__=builtins)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(main))
    return 0


def _run_file(path: str, *arguments: str) -> int:
    _begin(os.path.dirname(os.path.realpath(path)), [path, *arguments])
    file = os.path.join(os.getcwd(), path)
    loader = SourceFileLoader("__main__", file)
    return _execute(Path(file).read_bytes(), file, __file__=file, __cached__=None, __loader__=loader)


def _run_code(code: str, *arguments: str) -> int:
    _begin("", ["-c", *arguments])
    return _execute(code, "<string>")


def _run_module(name: str, *arguments: str) -> int:
    _begin(os.getcwd(), ["-m", *arguments])
    try:
        exists = importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        exists = False
    if not exists:
        sys.exit(f"{sys.executable}: No module named {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return 0


def _run_folder(path: str, *arguments: str) -> int:
    _begin(path, [path, *arguments])
    runpy.run_path(path, run_name="__main__")
    return 0


def _run_process(command: Sequence[str]) -> int:
    """A terminal sends Ctrl-C to the command itself; a scheduler's SIGTERM is handed on."""
    with subprocess.Popen(command) as process:
        handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: lambda *_: process.terminate()}
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}  # type: ignore[arg-type]
        try:
            status = process.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    return status if status >= 0 else 128 - status
