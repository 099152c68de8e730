"""The user's own model, loss and batches, from a factory function."""

import importlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckconf.jobs.batches import tensors_of
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.settings import Settings, SettingsError, did_you_mean
from ckconf.jobs.workload import Batch, Workload

_CONTRACT = "(model, loss, batches): an nn.Module, a function of (model, batch), and an iterable of batches"


class Parts(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module, Batch], Tensor]
    batches: Iterable[Batch]


class CustomData:
    def __init__(self, batches: Iterable[Batch], *, already_sharded: bool) -> None:
        self._batches, self._already_sharded = batches, already_sharded
        self._first_pass = iter(batches)
        try:
            self._first = next(self._first_pass)
        except StopIteration:
            raise SettingsError("model.factory: it returned no batches.") from None

    @property
    def description(self) -> str:
        shapes = [" x ".join(map(str, tensor.shape)) for tensor in tensors_of(self._first) if tensor.ndim]
        return f"batches of {', '.join(shapes) or type(self._first).__name__}"

    def sample(self) -> Batch:
        return self._first

    def batches(self, rank: int, world_size: int) -> Iterator[Batch]:
        return (
            self._repeated()
            if self._already_sharded
            else itertools.islice(self._repeated(), rank, None, world_size)
        )

    def _repeated(self) -> Iterator[Batch]:
        count = 0
        epoch: Iterator[Batch] = itertools.chain([self._first], self._first_pass)
        while True:
            before = count
            for batch in epoch:
                count += 1
                yield batch
            if count == before:
                raise SettingsError(
                    f"model.factory: its batches ran out after {count}. Lower train.steps, or return "
                    "something that can be iterated again, such as a list or a DataLoader."
                )
            epoch = iter(self._batches)


class CustomWorkload(Workload):
    def __init__(self, settings: Settings, ranks: Ranks, launched_from: Path) -> None:
        if not settings.model.factory:
            raise SettingsError(
                f"model=custom needs model.factory=package.module:function, which returns {_CONTRACT}."
            )
        self.name = settings.model.factory
        self._factory = _locate(self.name, launched_from)
        self._signature = inspect.signature(self._factory)
        offered = {**asdict(settings.data), "rank": ranks.rank, "world_size": ranks.world_size, "meta": False}
        named = {key: value for key, value in offered.items() if key in self._signature.parameters}
        self._arguments = {
            key: value for key, value in named.items() if value is not None or self._requires(key)
        }
        self._arguments |= settings.model.args
        if settings.data.path and "path" not in named:
            raise SettingsError(f"data.path is set, but {self.name} has no parameter named path to take it.")
        try:
            self._signature.bind(**self._arguments)
        except TypeError as error:
            raise SettingsError(
                f"model.factory: {self.name}{self._signature}: {error}. It is given model.args, and those of "
                f"{', '.join(offered)} that it names."
            ) from error

        self._keeps_dtype = settings.model.dtype is None
        self._awaits_real_call = "meta" in named
        self._adopt(self._call(meta=True) if self._awaits_real_call else self._call())

    def build(self, dtype: torch.dtype) -> nn.Module:
        parts = self._call()
        if self._awaits_real_call:
            self._awaits_real_call = False
            self._adopt(parts)
        return parts.model if self._keeps_dtype else parts.model.to(dtype)

    def outline(self, dtype: torch.dtype) -> nn.Module:
        return self._parts.model if self._keeps_dtype else self._parts.model.to(dtype)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._parts.loss(model, batch)

    def _adopt(self, parts: Parts) -> None:
        self._parts = parts
        self.data = CustomData(parts.batches, already_sharded="rank" in self._arguments)

    def _requires(self, key: str) -> bool:
        return self._signature.parameters[key].default is inspect.Parameter.empty

    def _call(self, **extra: Any) -> Parts:
        result = self._factory(**self._arguments | extra)
        if isinstance(result, Mapping):
            result = tuple(result.get(name) for name in Parts._fields)
        if isinstance(result, tuple | list) and len(result) == len(Parts._fields):
            model, loss, batches = result
            one_batch = isinstance(batches, Tensor | Mapping)
            if isinstance(model, nn.Module) and callable(loss) and _is_iterable(batches) and not one_batch:
                return self._usable(Parts(model, loss, batches))
        found = ", ".join(
            type(item).__name__ for item in (result if isinstance(result, tuple | list) else [result])
        )
        raise SettingsError(f"model.factory: {self.name} must return {_CONTRACT}. It returned ({found}).")

    def _usable(self, parts: Parts) -> Parts:
        if type(parts.loss).__module__ == nn.MSELoss.__module__:
            raise SettingsError(
                f"model.factory: the loss is called with (model, batch), and {type(parts.loss).__name__} is "
                "not. Try: lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        if any(map(nn.parameter.is_lazy, parts.model.parameters())):
            raise SettingsError(
                "model.factory: the model has lazy parameters, which have no size yet. Run one forward first."
            )
        return parts


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _locate(factory: str, launched_from: Path) -> Callable[..., Any]:
    module_name, _, attribute = factory.rpartition(":")
    if not module_name or not attribute:
        raise SettingsError(
            f"model.factory: '{factory}' must be package.module:function, or file.py:function."
        )
    folder = launched_from
    if module_name.endswith(".py"):
        file = launched_from / Path(module_name).expanduser()
        folder, module_name = file.parent, file.stem
    # `python -m` looks in the current directory, and an installed script does not.
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))
    try:
        module = importlib.import_module(module_name)
    except (ImportError, TypeError) as error:
        raise SettingsError(
            f"model.factory: cannot import '{module_name}' from {folder}: {error}."
        ) from error
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        hint = did_you_mean(attribute, vars(module))
        raise SettingsError(f"model.factory: {module_name} has no '{attribute}'.{hint}") from error
    if not callable(function):
        raise SettingsError(f"model.factory: {factory} is a {type(function).__name__}, not a function.")
    return function
