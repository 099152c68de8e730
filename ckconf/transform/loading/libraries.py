"""Adapts the libraries that would need room for a whole model."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import nn

# Their threads would copy the whole checkpoint to the device before its first weight is set.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class Libraries:
    """`note_model` is told of each model that they load, and says whether all of it stays on its devices."""

    def __init__(self, undo: ExitStack, note_model: Callable[[nn.Module, list[torch.device]], bool]) -> None:
        self._undo, self._note_model = undo, note_model
        self._setting = undo.enter_context(ExitStack())
        self._waiting: dict[tuple[str, str], Callable[..., Any]] = {
            ("transformers.modeling_utils", "caching_allocator_warmup"): self._warm_up,
            ("diffusers.models.modeling_utils", "_caching_allocator_warmup"): self._warm_up,
            ("diffusers.loaders.single_file_model", "_caching_allocator_warmup"): self._warm_up,
            ("transformers.integrations.accelerate", "infer_auto_device_map"): _without_spilling,
            ("diffusers.models.model_loading_utils", "infer_auto_device_map"): _without_spilling,
            ("accelerate.big_modeling", "infer_auto_device_map"): _without_spilling,
            ("accelerate.utils.modeling", "load_state_dict"): _read_on_host,
        }

    def adapt(self) -> None:
        """Call as a model is built. Its library has been imported by then, and has not begun to load."""
        for module, name in [key for key in self._waiting if hasattr(sys.modules.get(key[0]), key[1])]:
            self._replace(sys.modules[module], name, self._waiting.pop((module, name)))

    def _replace(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self._undo.enter_context(mock.patch.object(owner, name, replaced))

    def _warm_up(
        self,
        original: Callable[..., None],
        model: nn.Module,
        places: Mapping[str, Any],
        *rest: Any,
        **more: Any,
    ) -> None:
        """The original allocates the size of the whole model at once."""
        self._setting.close()
        devices = _gpus_in(places)
        if not devices or self._note_model(model, devices):
            original(model, places, *rest, **more)
            return
        self._setting.callback(_set_variable, _ONE_AT_A_TIME, os.environ.get(_ONE_AT_A_TIME))
        _set_variable(_ONE_AT_A_TIME, "1")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _without_spilling(original: Callable[..., Mapping[str, Any]], *args: Any, **kwargs: Any) -> Any:
    """`device_map="auto"` would leave to accelerate what has no room, and such a model cannot be trained."""
    places = original(*args, **kwargs)
    gpus = _gpus_in(places) or _gpus_in({key: key for key in kwargs.get("max_memory") or ()})
    spills = not {"cpu", "disk"}.isdisjoint(places.values())
    return {"": gpus[0].index} if spills and gpus else places


def _read_on_host(original: Callable[..., Any], checkpoint_file: str, device_map: Any = None) -> Any:
    """With a map, the whole file goes to the device at once. The caller moves each weight in any case."""
    return original(checkpoint_file)


def _gpus_in(places: Mapping[Any, Any]) -> list[torch.device]:
    named = (torch.device(each) for each in dict.fromkeys(places.values()) if each != "disk")
    indices = (each.index for each in named if each.type == "cuda")
    return [torch.device("cuda", torch.cuda.current_device() if each is None else each) for each in indices]
