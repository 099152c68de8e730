"""The settings of a run, typed and checked. Their defaults and meanings are in conf/config.yaml."""

import difflib
import importlib
import math
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from ckconf.cards import CARDS, find_card, nearest_cards
from ckconf.errors import CkconfError, PolicyError
from ckconf.policy.schema import STORES
from ckconf.policy.units import parse_size_or_share

T = TypeVar("T")

_MODEL_KEYS = {
    "model.name": ("hf", "timm", "torchvision"),
    "model.pretrained": ("hf", "timm", "torchvision"),
    "model.task": ("hf",),
    "model.factory": ("custom",),
}
_OPTIMIZERS = ("adamw", "adamw_fused", "adamw_8bit", "adam", "adafactor", "muon", "sgd")
_DTYPE_SPELLINGS = {
    "float32": ("fp32", "32", "32-true", "float"),
    "bfloat16": ("bf16", "bf16-mixed"),
    "float16": ("fp16", "16", "16-mixed", "half"),
}


class SettingsError(CkconfError):
    """A setting of the run is wrong, or names something that cannot be used."""


@dataclass(kw_only=True)
class LoraSettings:
    r: int | None
    targets: Any
    alpha: float | None


@dataclass(kw_only=True)
class ModelSettings:
    kind: str
    dtype: str | None
    quantize: str | None
    freeze: str | None
    lora: LoraSettings
    name: str | None = None
    pretrained: bool = False
    task: str | None = None
    factory: str | None = None
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class DataSettings:
    path: str | None
    batch_size: int
    seq_len: int
    image_size: int | None
    field: str = "text"
    images: int | None = None


@dataclass(kw_only=True)
class TrainSettings:
    steps: int
    optimizer: str | None
    lr: float | None
    accumulate: int
    max_grad_norm: float | None
    precision: str
    device: str
    seed: int
    verify: bool
    save: str | bool | None
    offload_dir: str | None


@dataclass(kw_only=True)
class FsdpSettings:
    param_dtype: str | None = None
    reduce_dtype: str | None = None
    reshard: bool = True
    replicas: int = 1
    no_sync: bool = False


@dataclass(kw_only=True)
class Settings:
    model: ModelSettings
    data: DataSettings
    train: TrainSettings
    parallel: str | None
    world_size: int | None
    tensor_parallel: int
    fsdp: FsdpSettings
    target: str | None
    capacity: Any
    allocator: str | None
    budget: Any
    reserve: Any
    solver: str | None
    offload: str | None
    offload_weights: str | None
    offload_optimizer: str | None
    tiling: bool | None
    compile: bool
    policies: list[str]
    measure: bool
    format: str
    report: str | None
    strict: bool


def read_settings(config: Mapping[str, Any], launched_from: Path) -> Settings:
    """Check a composed config, less its policy. Inputs are found from where the command was given."""
    # Any other top-level key is the user's own, there to be interpolated.
    known = {key: value for key, value in config.items() if key in Settings.__annotations__}
    settings = _typed(Settings, known, prefix="")

    model, data, train = settings.model, settings.data, settings.train
    _require_positive(
        {
            "model.lora.r": model.lora.r,
            "model.lora.alpha": model.lora.alpha,
            "data.batch_size": data.batch_size,
            "data.seq_len": data.seq_len,
            "data.image_size": data.image_size,
            "data.images": data.images,
            "train.steps": train.steps,
            "train.lr": train.lr,
            "train.accumulate": train.accumulate,
            "train.max_grad_norm": train.max_grad_norm,
            "world_size": settings.world_size,
            "tensor_parallel": settings.tensor_parallel,
            "fsdp.replicas": settings.fsdp.replicas,
        }
    )
    for key, kinds in _MODEL_KEYS.items():
        if getattr(model, key.removeprefix("model.")) and model.kind not in kinds:
            raise unknown_setting(key)
    if data.images and model.kind != "hf":
        raise SettingsError("data.images goes with model=hf.")
    if not 0 <= train.seed < 2**32:
        raise SettingsError(f"train.seed: {train.seed} must be from 0 to {2**32 - 1}.")
    if model.lora.r is None and (model.lora.targets or model.lora.alpha):
        raise SettingsError("model.lora needs a rank. Add model.lora.r=8.")

    model.dtype = model.dtype and _dtype("model.dtype", model.dtype)
    train.precision = _dtype("train.precision", train.precision)
    train.optimizer = _optional_choice("train.optimizer", train.optimizer, _OPTIMIZERS)
    model.quantize = _optional_choice("model.quantize", model.quantize, ("nf4", "int8"))
    _read_parallel(settings)
    settings.target = _target(settings.target)
    settings.budget = budget_setting(settings.budget)
    settings.capacity = size_setting("capacity", settings.capacity)
    if isinstance(settings.capacity, float):
        raise SettingsError("capacity: a percentage is for budget=. Write a size, such as 20GiB.")
    size_setting("reserve", settings.reserve)
    for key, stores in STORES.items():
        setattr(settings, key, getattr(settings, key) and choice(key, getattr(settings, key), stores))
    settings.format = choice("format", settings.format, ("text", "json"))

    if settings.report is not None:
        settings.report = os.path.expanduser(settings.report)
    if data.path is not None:
        data.path = os.path.normpath(launched_from / Path(data.path).expanduser())
        if not os.path.exists(data.path):
            raise SettingsError(f"data.path: {data.path} does not exist.")
    if model.kind == "hf" and model.name:
        folder = os.path.normpath(launched_from / Path(model.name).expanduser())
        if os.path.exists(folder):
            model.name = folder
        elif model.name.startswith((".", "/", "~")) or model.name.count("/") > 1:  # no ID looks like that
            raise SettingsError(f"model.name: {folder} does not exist.")
    return settings


def overridden(settings: Settings, changes: Mapping[str, Any], launched_from: Path) -> Settings:
    """As if each change had been added to the command line."""
    config = asdict(settings)
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, config)[name] = value
    return read_settings(config, launched_from)


def _read_parallel(settings: Settings) -> None:
    fsdp = settings.fsdp
    fsdp.param_dtype = fsdp.param_dtype and _dtype("fsdp.param_dtype", fsdp.param_dtype)
    fsdp.reduce_dtype = fsdp.reduce_dtype and _dtype("fsdp.reduce_dtype", fsdp.reduce_dtype)
    settings.parallel = _optional_choice("parallel", settings.parallel, ("ddp", "fsdp"))
    if fsdp != FsdpSettings() or settings.tensor_parallel > 1:
        if settings.parallel == "ddp":
            raise SettingsError(
                "parallel: the keys of fsdp and tensor_parallel go with parallel=fsdp, not ddp."
            )
        settings.parallel = "fsdp"


def number_outputs(settings: Settings, job: int) -> None:
    """In a sweep, `report=page.html` is page-0.html, page-1.html and so on, or only the last would stay."""

    def numbered(setting: str) -> str:
        path = Path(setting)
        if path.is_dir() or not path.suffix:
            return str(path / str(job))
        return str(path.with_stem(f"{path.stem}-{job}"))

    if settings.report:
        settings.report = numbered(settings.report)
    if isinstance(settings.train.save, str):
        settings.train.save = numbered(settings.train.save)


def setting_names(schema: Any = Settings, prefix: str = "") -> list[str]:
    names: list[str] = []
    for name, kind in schema.__annotations__.items():
        names += setting_names(kind, f"{prefix}{name}.") if is_dataclass(kind) else [prefix + name]
    return names


def unknown_setting(key: str) -> SettingsError:
    if kinds := _MODEL_KEYS.get(key):
        return SettingsError(f"{key} goes with {' or '.join(f'model={kind}' for kind in kinds)}.")
    names = setting_names()
    # Most often a key has only lost its section: batch_size for data.batch_size.
    meant = [name for name in names if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f" Did you mean {meant[0]}?" if meant else did_you_mean(key, names)
    return SettingsError(f"there is no setting '{key}'.{hint} `ckconf train --help` lists them.")


def read_typed(schema: type[T], values: Mapping[str, Any]) -> T:
    return _typed(schema, values, prefix="")


def size_setting(key: str, typed: Any) -> int | float | None:
    """Bytes, or a share of the peak with no policy."""
    try:
        return None if typed is None else parse_size_or_share(str(typed))
    except PolicyError as error:
        raise SettingsError(f"{key}: {error}") from error


def budget_setting(typed: Any) -> Any:
    """A card by its own name, or a size or a share as it was typed."""
    if card := find_card(str(typed)):
        return card.name
    if isinstance(typed, str) and typed[:1].isalpha():
        raise SettingsError(
            f"budget: '{typed}' is not a size, such as 20GiB, or a card. {nearest_cards(typed)}"
        )
    size_setting("budget", typed)
    return typed


def budget_beside_policy(budget: Any, policy: str) -> SettingsError:
    return SettingsError(
        f"budget= plans a policy, and ckpt chooses one. Drop either; to hold {policy} to a budget, "
        f"write ckpt.validate.{'fits' if budget in CARDS else 'budget'}={budget}."
    )


def read_args(schema: type[T], args: Mapping[str, Any]) -> T:
    return _typed(schema, args, prefix="model.args.")


def required_name(model: ModelSettings, *, example: str) -> str:
    if not model.name:
        raise SettingsError(f"model={model.kind} needs a name, as in model.name={example}.")
    return model.name


def choice(key: str, value: str, options: Collection[str]) -> str:
    if value.lower() in options:
        return value.lower()
    raise not_one_of(key, value, options)


def not_one_of(key: str, value: str, options: Collection[str]) -> SettingsError:
    return SettingsError(
        f"{key}: '{value}' is not one of {', '.join(options)}.{did_you_mean(value, options)}"
    )


def did_you_mean(value: str, options: Collection[str]) -> str:
    nearest = difflib.get_close_matches(value, options, n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_writable(key: str, file: Path) -> None:
    """Makes the file's folder."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "a") if file.exists() else tempfile.TemporaryFile(dir=file.parent):
            pass
    except OSError as error:
        raise SettingsError(f"{key}: cannot write {file}: {error.strerror}.") from error


def import_extra(module: str, *, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"{needed_by} needs {module} ({error}). Install it with: pip install 'ckconf[{extra}]'"
        ) from error


def _typed(schema: type[T], values: Mapping[str, Any], *, prefix: str) -> T:
    values = _with_whole_numbers(schema, values)
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except OmegaConfBaseException as error:
        key = f"{prefix}{error.full_key or 'settings'}"
        if not isinstance(error, ConfigKeyError):
            raise SettingsError(f"{key}: {first_line(error)}.") from error
        if schema is Settings:
            raise unknown_setting(key) from error
        raise SettingsError(f"{key}: this model takes only {', '.join(setting_names(schema))}.") from error


def _with_whole_numbers(schema: Any, value: Any) -> Any:
    """Hydra and YAML read `1e3` as a float."""
    if is_dataclass(schema) and isinstance(value, Mapping):
        return {
            key: _with_whole_numbers(schema.__annotations__.get(key), each) for key, each in value.items()
        }
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema in (int, int | None) else value


def _target(typed: str | None) -> str | None:
    if card := find_card(typed or ""):
        return card.name
    try:
        return _optional_choice("target", typed, ("cpu", "cuda"))
    except SettingsError:
        hint = did_you_mean(str(typed), ("cpu", "cuda")) or f" {nearest_cards(str(typed))}"
        raise SettingsError(f"target: '{typed}' is not one of cpu, cuda or a card.{hint}") from None


def _optional_choice(key: str, value: str | None, options: tuple[str, ...]) -> str | None:
    chosen = choice(key, value or "none", (*options, "none"))
    return None if chosen == "none" else chosen


def _dtype(key: str, value: str) -> str:
    spelling = value.lower().removeprefix("torch.")
    name = next((name for name, others in _DTYPE_SPELLINGS.items() if spelling in others), spelling)
    return choice(key, name, _DTYPE_SPELLINGS)


def _require_positive(values: Mapping[str, float | None]) -> None:
    for key, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise SettingsError(f"{key}: {value} must be a number above 0.")
