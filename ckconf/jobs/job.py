"""A run's settings, made into a model and a step."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckconf.devices.local import named_device, require_present
from ckconf.devices.target import target_for
from ckconf.errors import CkconfError, CkconfWarning
from ckconf.jobs.batches import map_tensors, rows_of
from ckconf.jobs.custom import CustomWorkload
from ckconf.jobs.finetune import add_lora, freeze
from ckconf.jobs.gpt import GPTWorkload
from ckconf.jobs.hf import TransformersWorkload
from ckconf.jobs.optimizers import MakeOptimizer, optimizer_for
from ckconf.jobs.parallel import Mesh
from ckconf.jobs.quantization import config_for, format_of, quantize
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.resnet import ResNetWorkload
from ckconf.jobs.settings import Settings, SettingsError, choice, first_line, overridden
from ckconf.jobs.vision import TimmWorkload, TorchvisionWorkload
from ckconf.jobs.workload import Batch, Workload
from ckconf.memory import Estimate, Step, estimate
from ckconf.policy import Policy
from ckconf.report.results import Subject


class Job:
    def __init__(self, settings: Settings, ranks: Ranks, launched_from: Path) -> None:
        self.settings, self.ranks, self._launched_from = settings, ranks, launched_from
        with _blaming_the_device():
            self.device = named_device(
                settings.train.device, ranks.local_rank, has_peers=ranks.world_size > 1
            )
        self.target = settings.target or self.device.type
        self.mesh = Mesh.of(settings, ranks)
        self.world_size, self.parallel = self.mesh.world_size, self.mesh.name
        self._dtype: torch.dtype = getattr(torch, settings.model.dtype or "float32")

        workloads: dict[str, Callable[[Settings], Workload]] = {
            "gpt": GPTWorkload,
            "resnet": ResNetWorkload,
            "hf": TransformersWorkload,
            "timm": TimmWorkload,
            "torchvision": TorchvisionWorkload,
            "custom": partial(CustomWorkload, ranks=ranks, launched_from=launched_from),
        }
        seed_everything(settings.train.seed)
        with self._blaming_the_name():
            self.workload = workloads[choice("model.kind", settings.model.kind, workloads)](settings)
            self.outline = self._fine_tuned(self.workload.outline(self._dtype))

    @property
    def subject(self) -> Subject:
        parameters, train = list(self.outline.parameters()), self.settings.train
        return Subject(
            model=self.workload.name,
            parameters=sum(p.numel() for p in parameters),
            trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
            dtype=format_of(self.outline)
            or str(max(parameters, key=Tensor.numel).dtype).removeprefix("torch."),
            data=self.workload.data.description,
            batch_size=rows_of(self.workload.data.sample()),
            accumulate=train.accumulate,
            autocast=None if train.precision == "float32" else train.precision,
            optimizer=train.optimizer,
            device=self.target,
            world_size=self.world_size,
            parallel=self.parallel,
        )

    def step(self, batch: Batch) -> Step:
        train = self.settings.train
        return Step(
            batch,
            loss=self.workload.loss,
            optimizer=self._optimizer,
            autocast=None if train.precision == "float32" else getattr(torch, train.precision),
            accumulate=train.accumulate,
            max_grad_norm=train.max_grad_norm,
            no_sync=self.mesh.kind == "ddp" or self.settings.fsdp.no_sync,
        )

    @cached_property
    def _optimizer(self) -> MakeOptimizer | None:
        train = self.settings.train
        is_fine_tune = self.settings.model.pretrained and self.settings.model.lora.r is None
        rate = train.lr or (5e-5 if is_fine_tune else 1e-3)
        return optimizer_for(train.optimizer, self.outline, rate) if train.optimizer else None

    def sample_step(self) -> Step:
        """A step to estimate, which needs no data."""
        return self.step(self.placed(self.workload.data.sample(), device=None))

    def estimate(self, policy: Policy, step: Step | None = None, *, card: str | None = None) -> Estimate:
        """For the job's target, or for `card`."""
        where: dict[str, Any] = self.placement | ({"target": card} if card else {})
        return estimate(self.outline, step or self.sample_step(), policy, **where)

    def rebuilt(self, changes: Mapping[str, Any]) -> tuple[nn.Module, Step]:
        """The outline and the step that these overrides would give, for `advise`."""
        if "train.optimizer" in changes and not str(self.settings.train.optimizer).startswith("adam"):
            raise SettingsError("train.optimizer: another optimizer would be another method.")
        with warnings.catch_warnings(action="ignore"):
            other = Job(
                overridden(self.settings, changes, self._launched_from), self.ranks, self._launched_from
            )
        return other.outline, other.sample_step()

    @property
    def placement(self) -> dict[str, Any]:
        """Where the step is to run, as `estimate` and `plan` take it."""
        return {
            "target": self.target,
            "world_size": self.world_size,
            "parallel": self.distribute if self.mesh.kind == "fsdp" else self.parallel,
            "capacity": self.settings.capacity,
            "allocator": self.settings.allocator,
        }

    def require_runnable(self) -> None:
        """Estimates may be for any machine, and real steps only for this one."""
        with _blaming_the_device():
            require_present(self.device)
        if self.mesh.kind == "fsdp" and (name := self.settings.train.optimizer) in (
            "adafactor",
            "adamw_8bit",
        ):
            raise SettingsError(
                f"train.optimizer: {name} fails on FSDP2's shards. Use adamw, or parallel=ddp."
            )
        if self.mesh.kind == "fsdp" and format_of(self.outline):
            raise SettingsError(
                "parallel: quantized weights can be estimated under fsdp, but train only under ddp."
            )
        if self.settings.data.images:
            raise SettingsError("data.images is for estimates. To train on images, use model=custom.")
        if self.settings.allocator is not None:
            raise SettingsError(
                "allocator= is for estimates. For a real step, set PYTORCH_CUDA_ALLOC_CONF before it starts."
            )
        if target_for(self.target, torch.device("meta")).kind != self.device.type:
            raise SettingsError(
                f"target={self.target} is for estimates, and this step would run on {self.device}. "
                "Drop target, or set train.device."
            )

    @cached_property
    def model(self) -> nn.Module:
        """The real model, still on the CPU unless a factory put it elsewhere."""
        model = self.build() if _is_meta(self.outline) else self.outline
        if _is_meta(model):
            raise SettingsError(
                f"{self.workload.name} has weights on the meta device, so it can only be estimated."
            )
        return model

    def build(self, *, quantized: bool = True) -> nn.Module:
        seed_everything(self.settings.train.seed)
        with self._blaming_the_name():
            build = self.workload.build if quantized else self.workload.build_unquantized
            return self._fine_tuned(build(self._dtype), quantized)

    def distribute(self, model: nn.Module) -> nn.Module:
        return self.mesh.distribute(self.workload, self.device, model)

    def batches(self) -> Iterator[Batch]:
        return self.workload.data.batches(*self.mesh.readers(self.ranks))

    def placed(self, batch: Batch, device: torch.device | None) -> Batch:
        """The batch on a device, with its floats in the dtype that was asked for."""

        def place(tensor: Tensor) -> Tensor:
            casts = self.settings.model.dtype and tensor.is_floating_point()
            return tensor.to(device=device, dtype=self._dtype if casts else None)

        return map_tensors(place, batch)

    def _fine_tuned(self, model: nn.Module, quantized: bool = True) -> nn.Module:
        settings = self.settings.model
        if settings.quantize and quantized:
            quantize(model, config_for(self.settings))
            if settings.lora.r is None:
                frozen = (
                    "quantized weights are frozen, so only the others train. For QLoRA add model.lora.r=16."
                )
                warnings.warn(f"model.quantize: {frozen}", CkconfWarning, stacklevel=1)
        if settings.lora.r is not None:
            model = add_lora(model, settings.lora)
        if settings.freeze is not None:
            freeze(model, settings.freeze)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            cause = "model.freeze leaves" if settings.freeze else f"{self.workload.name} has"
            raise SettingsError(f"{cause} no parameter to train.")
        return model.train()

    @contextmanager
    def _blaming_the_name(self) -> Iterator[None]:
        """A library that cannot find or build a model raises whatever it likes."""
        try:
            yield
        except CkconfError:
            raise
        except Exception as error:
            if self.settings.model.name is None:
                raise
            raise SettingsError(
                f"model.name: cannot load '{self.settings.model.name}': {first_line(error)}"
            ) from error


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _is_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


@contextmanager
def _blaming_the_device() -> Iterator[None]:
    try:
        yield
    except CkconfError as error:
        raise SettingsError(f"train.device: {error}") from None
