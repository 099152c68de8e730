"""The Hydra application behind the verbs that take a model."""

import argparse
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

from hydra import version as hydra_version

# Hydra is pinned to 1.3. Its decorator would read sys.argv itself, and end every error with status 1.
from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from ckconf.cli import policy_group
from ckconf.cli.failures import Outcome
from ckconf.cli.overrides import prepare_overrides
from ckconf.errors import CkconfError
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.settings import (
    SettingsError,
    first_line,
    not_one_of,
    number_outputs,
    read_settings,
    unknown_setting,
)
from ckconf.policy import conf_dir


def run(verb: str, argv: Sequence[str]) -> int:
    ranks = Ranks.from_environment()
    # The parser's lazy help string is one that argparse refuses from Python 3.14 on.
    with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
        parser = get_args_parser()
    parser.prog, parser.usage = f"ckconf {verb}", "%(prog)s [KEY=VALUE ...] [--multirun] [--help]"
    try:
        args = parser.parse_intermixed_args(argv)
        with ranks.joined():
            return _launch(verb, parser, args, ranks)
    except SystemExit as stop:  # argparse's refusals, and --help
        return cast(int, stop.code)


def _launch(verb: str, parser: argparse.ArgumentParser, args: argparse.Namespace, ranks: Ranks) -> int:
    if args.config_path:  # Hydra would look for it beside this file
        args.config_path = os.path.abspath(args.config_path)
    config_dirs = [os.path.abspath(folder) for folder in (args.config_path, args.config_dir) if folder]
    outcome = Outcome(ranks)
    hydra_version.setbase("1.3")

    with (
        policy_group.served(config_dirs) as search_dirs,
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # or Hydra prints errors itself, and exits
    ):

        def task(config: DictConfig) -> float | None:
            with outcome.recording():  # a refusal ends one job of a sweep, and not the sweep
                return _run_job(verb, config, search_dirs, ranks)
            return None

        with outcome.recording(), hydra_errors_translated(tuple(args.overrides)):
            if not args.shell_completion:
                args.overrides = prepare_overrides(verb, args.overrides, multirun=args.multirun)
            if not (args.shell_completion or args.cfg or args.info):
                args.overrides += _hydra_overrides(verb, args.overrides, ranks, scratch)
            _run_hydra(args, parser, task, config_path=str(conf_dir()), config_name="config")
    return outcome.status


def _hydra_overrides(verb: str, given: Sequence[str], ranks: Ranks, scratch: str) -> list[str]:
    """Only training has anything to keep in a run directory, and only its first rank."""
    nowhere = [f"hydra.run.dir='{scratch}'", f"hydra.sweep.dir='{scratch}'", "hydra.job.chdir=false"]
    if not ranks.is_first:
        return [*nowhere, "++hydra.hydra_logging.root.level=WARNING"]
    names_directory = any(
        override.lstrip("+").startswith(("hydra.run.", "hydra.sweep.")) for override in given
    )
    return [] if verb == "train" or names_directory else nowhere


def _run_job(verb: str, config: DictConfig, search_dirs: tuple[str, ...], ranks: Ranks) -> float | None:
    hydra = HydraConfig.get()
    launched_from, in_sweep = Path(hydra.runtime.cwd), hydra.mode == RunMode.MULTIRUN
    with ranks.together(), hydra_errors_translated(), contextlib.chdir(launched_from):
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
        settings = read_settings(values, launched_from)
        if in_sweep:
            number_outputs(settings, hydra.job.num)
        choice = hydra.runtime.choices.get(policy_group.GROUP)
        policy = policy_group.composed_policy(choice, values.get(policy_group.GROUP), search_dirs)

    # These bring in torch, which --help does without.
    from ckconf.cli import verbs
    from ckconf.cli.session import Request

    request = Request(
        verb=verb,
        settings=settings,
        policy=policy,
        policy_is_default=choice == "policy"
        and not any(re.match(r"[+~]*ckpt\b", o) for o in hydra.overrides.task),
        search_dirs=search_dirs,
        launched_from=launched_from,
        run_dir=Path(ranks.gather(hydra.runtime.output_dir)[0]),
        in_sweep=in_sweep,
        ranks=ranks,
    )
    return verbs.run(request)


@contextlib.contextmanager
def hydra_errors_translated(overrides: Sequence[str] = ()) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise _translated(error, overrides) from error


def _translated(error: BaseException, overrides: Sequence[str]) -> CkconfError:
    if isinstance(error.__cause__, CkconfError):
        return error.__cause__
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        return SettingsError(
            f"Hydra cannot read {error.override}. If that is text, quote it twice: '{key}=\"{value}\"'"
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return not_one_of(group, option, error.options)
    if isinstance(error, OmegaConfBaseException):
        return SettingsError(f"{error.full_key or 'settings'}: {first_line(error)}")
    if isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
        missing = f"{error.__cause__.full_key}."  # which ends at the first part that is not there
        for key in (override.partition("=")[0] for override in overrides):
            if f"{key}.".startswith(missing):
                return unknown_setting(key)
    message = str(error).partition("Config search path:")[0].strip()
    if isinstance(error.__cause__, OmegaConfBaseException):
        message = f"{message}: {first_line(error.__cause__)}".lstrip(": ")
    return SettingsError(message)
