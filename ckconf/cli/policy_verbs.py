"""`ckconf check`, `list` and `import`. They need no model, and import neither torch nor Hydra."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ckconf.cli.status import Status
from ckconf.errors import PolicyError
from ckconf.policy import SearchPath, load_policy
from ckconf.policy.check import find_faults
from ckconf.policy.faults import printable
from ckconf.policy.importers import PEERS, import_config
from ckconf.policy.json_schema import json_schema_text
from ckconf.policy.search import PolicyFile, Shelf
from ckconf.report.messages import say, width_of, wrapped

_UNLOADABLE = "cannot be loaded"


def run(verb: str, argv: list[str]) -> int:
    """Run one of the three verbs, and return its exit status."""
    spellings = {"strict=true": ["--strict"], "strict=false": []}  # as the other verbs have it
    words = [word for typed in argv for word in spellings.get(typed.lower().lstrip("+"), [typed])]
    try:
        options = _parser(verb).parse_intermixed_args(words)
    except SystemExit as stop:  # argparse has printed the help or the mistake
        return Status.BAD_INPUT if stop.code else Status.FINE
    try:
        return {"check": _check, "list": _list, "import": _import}[verb](options)
    except PolicyError as error:
        say(f"error: {error}", sys.stderr)
        return Status.BAD_INPUT


def _parser(verb: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ckconf {verb}")
    parser.add_argument("--strict", action="store_true", help="or strict=true: fail on a warning")
    if verb == "import":
        parser.description = "Print another trainer's checkpointing settings as a policy."
        parser.add_argument("file", type=Path, help="its whole config: YAML, TOML, JSON, shell or Python")
        parser.add_argument(
            "--from",
            dest="peer",
            type=str.lower,
            choices=PEERS,
            metavar="PEER",
            help=f"whose config it is: {', '.join(PEERS)}",
        )
        parser.add_argument("--section", default="", metavar="KEY", help="read only what is under this key")
        parser.add_argument("--layers", type=int, metavar="N", help="the model's depth, if the file lacks it")
        return parser
    if verb == "check":
        parser.description = "Report every fault in policy files."
        parser.add_argument("files", nargs="*", metavar="FILE", help="a policy's file or name, or a folder")
        parser.add_argument("--schema", action="store_true", help="print the JSON Schema, for an editor")
    else:
        parser.description = "List the policies that have names, in the order of lookup."
    parser.add_argument(
        "--config-dir",
        dest="search_dirs",
        action="append",
        default=[],
        type=lambda folder: Path(folder, "ckpt"),
        metavar="DIR",
        help="look for names in DIR/ckpt first",
    )
    return parser


def _check(options: argparse.Namespace) -> Status:
    if options.schema:
        sys.stdout.write(json_schema_text())
        return Status.FINE
    policies = [policy for argument in options.files for policy in _policies_at(argument)]
    if not policies:
        raise PolicyError("nothing to check. Name the files, as in: ckconf check conf/ckpt/*.yaml")
    # A fault in a file that several others extend is told once.
    faults = dict.fromkeys(fault for policy in policies for fault in find_faults(policy, options.search_dirs))
    for fault in faults:
        say(fault, sys.stderr)
    print(f"{_counted(len(policies), 'file')} checked, {_counted(len(faults), 'fault')}.")
    return Status.BAD_INPUT if faults else Status.FINE


def _policies_at(argument: str) -> list[Path | str]:
    if not os.path.isdir(argument):
        return [Path(argument) if os.path.exists(argument) else argument]
    if files := Shelf(Path(argument)).files():
        return [file.path for file in files]
    raise PolicyError(printable(f"the folder {argument} holds no .yaml or .yml file."))


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"


def _list(options: argparse.Namespace) -> Status:
    search = SearchPath(options.search_dirs)
    files = search.files()
    width = max(len(file.name) for file in files)
    indent, summaries = " " * (width + 4), {file: _summary(file, options.search_dirs) for file in files}
    for shelf in dict.fromkeys(file.shelf for file in files):
        print(printable(_heading(shelf)))
        for file in (file for file in files if file.shelf == shelf):
            lines = [f"  {file.name:<{width}}  {summaries[file]}".rstrip()]
            lines += [f"{indent}({relation})" for relation in _relations(file, files)]
            for line in lines:
                print(wrapped(printable(line), width_of(sys.stdout), indent))
    for reason in search.broken_packs.values():
        say(printable(f"warning: {reason}"), sys.stderr)
    is_amiss = search.broken_packs or any(each.startswith(_UNLOADABLE) for each in summaries.values())
    return Status.FAILED if options.strict and is_amiss else Status.FINE


def _heading(shelf: Shelf) -> str:
    if shelf.provider:
        return f"pack {shelf.pack} ({shelf.provider})"
    return "built-in" if shelf.pack else str(shelf.directory)


def _summary(file: PolicyFile, search_dirs: list[Path]) -> str:
    try:
        policy = load_policy(file.label if file.shelf.pack else file.path, search_dirs=search_dirs)
    except PolicyError as error:
        return f"{_UNLOADABLE}: {str(error).splitlines()[0]}"
    return " ".join(policy.description.split())


def _relations(file: PolicyFile, files: list[PolicyFile]) -> Iterator[str]:
    """How a file stands to the others of its name."""
    namesakes = [other for other in files if other.name == file.name]
    for other in namesakes:
        if other is file:
            continue
        if other.shelf == file.shelf or (other.shelf.provider and file.shelf.provider):
            yield f"clashes with {other.label}"
        elif namesakes.index(other) > namesakes.index(file):
            yield f"shadows {other.label}"
        elif other is namesakes[0]:
            yield f"shadowed by {other.label}"


def _import(options: argparse.Namespace) -> Status:
    if options.layers is not None and options.layers < 1:
        raise PolicyError("--layers must be 1 or more.")
    imported = import_config(options.file, peer=options.peer, section=options.section, layers=options.layers)
    sys.stdout.write(imported.to_yaml())
    if not sys.stdout.isatty():  # the notes are comments in a file that may never be opened
        for note in imported.notes:
            say(f"note: {note}", sys.stderr)
    if options.strict and imported.notes:
        say("error: strict=true: the policy is not just what the file says.", sys.stderr)
        return Status.FAILED
    return Status.FINE
