"""The settings of `ckconf run`. No Hydra application is started, since the script may be one."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from ckconf.cli import policy_group
from ckconf.cli.application import hydra_errors_translated
from ckconf.cli.overrides import prepare_overrides
from ckconf.integrations.scripts.exchange import RunRequest
from ckconf.jobs.settings import (
    SettingsError,
    budget_beside_policy,
    budget_setting,
    choice,
    did_you_mean,
    read_typed,
    require_writable,
    size_setting,
)
from ckconf.policy import Policy
from ckconf.policy.schema import STORES

USAGE = """\
usage: ckconf run [KEY=VALUE ...] -- SCRIPT [ARGUMENT ...]
       ckconf run [KEY=VALUE ...] -- -m MODULE [ARGUMENT ...]
       ckconf run [KEY=VALUE ...] -- COMMAND [ARGUMENT ...]

Runs a training script, and puts a policy on the model that it trains.

  ckpt=NAME|FILE     the policy; change a key of it with ckpt.KEY=VALUE
  budget=SIZE|CARD   plan a policy on the first batch, and save it
  reserve=SIZE       the part of the budget left for what is not a tensor
  offload=cpu|disk   let the plan offload, or none to forbid it; by default, only if it must
  offload_weights=cpu|disk, offload_optimizer=cpu
                     likewise, for weights, and for gradients and optimizer state
  tiling=true        likewise true or false, for tiled modules and a chunked loss
  compile=true       plan for compiled blocks
  model=NAME         if several models train: one's variable, or its class
  out=DIR            write summary.json and policy.yaml there
  offload_dir=DIR    for what is offloaded to disk
  strict=true        fail on any of ckconf's warnings
  --config-dir DIR   look for names in DIR/ckpt first

For example:
  ckconf run ckpt=full -- train.py --lr 1e-4
  ckconf run ckpt=team ckpt.validate.fits=h100 -- trl sft --config sft.yaml
  torchrun --nproc-per-node 8 -m ckconf run budget=70GiB -- train.py
"""

# As `ckconf train` spells them.
_OTHER_NAMES = {"hydra.run.dir": "out", "train.offload_dir": "offload_dir"}


@dataclass
class RunSettings:
    budget: str | None = None
    reserve: str | None = None
    offload: str | None = None
    offload_weights: str | None = None
    offload_optimizer: str | None = None
    solver: str | None = None
    tiling: bool | None = None
    compile: bool = False
    model: str | None = None
    out: str | None = None
    offload_dir: str | None = None
    strict: bool = False


@dataclass
class _Typed:
    """What stands before the script on the command line."""

    overrides: list[str] = field(default_factory=list)
    config_dirs: list[str] = field(default_factory=list)


def read_command_line(argv: Sequence[str]) -> tuple[RunRequest, Path | None, list[str]]:
    """The request, the folder for its results, and the script's own command."""
    typed, command = _split(list(argv))
    policy_overrides, values = [], {}
    for override in typed.overrides:
        key, _, value = override.partition("=")
        name = _OTHER_NAMES.get(key.lstrip("+"), key.lstrip("+~"))
        if name.partition(".")[0] == "ckpt":
            policy_overrides.append(override)
        elif name in RunSettings.__annotations__:
            values[name] = None if value == "null" else value
        else:
            hint = did_you_mean(name, ["ckpt", *RunSettings.__annotations__])
            raise SettingsError(
                f"`ckconf run` has no setting '{name}'.{hint} The script's own go after `--`."
            )
    settings = read_typed(RunSettings, values)
    settings.budget = budget_setting(settings.budget)
    if settings.budget and policy_overrides:
        raise budget_beside_policy(settings.budget, "a policy")
    for key in ("reserve", *STORES, "solver", "tiling", "compile"):
        if getattr(settings, key) and not settings.budget:
            raise SettingsError(f"{key}= is for a plan, and there is no budget=.")
    size_setting("reserve", settings.reserve)
    options = {**STORES, "solver": ("optimal", "chen")}
    request = RunRequest(
        policy=_policy(policy_overrides, typed.config_dirs),
        model=settings.model,
        budget=settings.budget,
        reserve=settings.reserve,
        planner_options={
            key: choice(key, value, words)
            for key, words in options.items()
            if (value := getattr(settings, key))
        }
        | {"tiling": settings.tiling, "compile": settings.compile},
        strict=settings.strict,
        offload_dir=settings.offload_dir and os.path.abspath(os.path.expanduser(settings.offload_dir)),
    )
    out = settings.out or (settings.budget and time.strftime("outputs/%Y-%m-%d/%H-%M-%S"))
    folder = Path(out).expanduser().absolute() if out else None
    if folder:
        require_writable("out", folder / "summary.json")
    return request, folder, command


def _split(words: list[str]) -> tuple[_Typed, list[str]]:
    """The `--` may be left out, and some launchers swallow it."""
    typed = _Typed()
    while words and words[0] != "--":
        option, equals, value = words[0].partition("=")
        if option == "--config-dir" and (equals or len(words) > 1):
            typed.config_dirs.append(value if equals else words.pop(1))
        elif (equals and not option.startswith("-")) or option.startswith("~ckpt"):
            typed.overrides.append(words[0])
        else:
            break
        del words[0]
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise SettingsError("there is nothing to run. Name a script, as in: ckconf run ckpt=full -- train.py")
    if command is words and words[1:2] == ["--"] and not os.path.exists(words[0]):
        raise SettingsError(f"'{words[0]}' is not KEY=VALUE. To choose a policy, write ckpt={words[0]}.")
    return typed, command


def _policy(overrides: Sequence[str], config_dirs: Sequence[str]) -> Policy:
    search_dirs = tuple(os.path.join(os.path.abspath(folder), policy_group.GROUP) for folder in config_dirs)
    with hydra_errors_translated():
        parsed = OverridesParser.create().parse_overrides(prepare_overrides("run", overrides, multirun=False))
        if swept := [each.input_line for each in parsed if each.is_sweep_override()]:
            raise SettingsError(f"{swept[0]}: `ckconf run` takes one value, and runs no sweep.")
        chosen = [str(each.value()) for each in parsed if each.key_or_group == policy_group.GROUP]
        name = chosen[-1] if chosen else "policy"
        try:
            config = OmegaConf.create(
                {"ckpt": policy_group.composed_policy(name, None, search_dirs).to_dict()}
            )
            for each in parsed:
                if each.key_or_group != policy_group.GROUP:
                    value = None if each.is_delete() else each.value()
                    OmegaConf.update(config, each.key_or_group, value, force_add=True)
            composed: Any = OmegaConf.to_container(config.ckpt)
            return policy_group.composed_policy(name, composed, search_dirs)
        finally:
            policy_group.forget_loaded()
