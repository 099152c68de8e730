"""Image classifiers from timm and torchvision."""

from typing import Any

import torch
from torch import nn

from ckconf.jobs.images import ImageData
from ckconf.jobs.settings import Settings, SettingsError, did_you_mean, import_extra, required_name
from ckconf.jobs.workload import ImageClassifier, without_weights


class TimmWorkload(ImageClassifier):
    data: ImageData

    def __init__(self, settings: Settings) -> None:
        self._timm = import_extra("timm", extra="timm", needed_by="model=timm")
        self._settings = settings.model
        self.name = required_name(settings.model, example="resnet50")
        # A prefix such as hf-hub: names a source that timm's own list doesn't cover.
        if ":" not in self.name and not self._timm.is_model(self.name):
            hint = did_you_mean(self.name, self._timm.list_models())
            raise SettingsError(f"model.name: timm has no model '{self.name}'.{hint}")

        self._args = dict(self._settings.args)
        config = self._create_on_meta().pretrained_cfg
        if settings.data.image_size and config.get("fixed_input_size"):
            self._args.setdefault("img_size", settings.data.image_size)
        size = self._args.get("img_size", config["input_size"][-1])
        self.data = ImageData(settings, size=size, mean=config["mean"], std=config["std"])
        self._args.setdefault("num_classes", self.data.classes)

    def build(self, dtype: torch.dtype) -> nn.Module:
        return self._timm.create_model(self.name, pretrained=self._settings.pretrained, **self._args).to(
            dtype
        )

    def outline(self, dtype: torch.dtype) -> nn.Module:
        return self._create_on_meta().to(dtype)

    def _create_on_meta(self) -> Any:
        return without_weights(lambda: self._timm.create_model(self.name, pretrained=False, **self._args))


class TorchvisionWorkload(ImageClassifier):
    data: ImageData

    def __init__(self, settings: Settings) -> None:
        self._models = import_extra("torchvision.models", extra="torchvision", needed_by="model=torchvision")
        self._settings = settings.model
        self.name = required_name(settings.model, example="resnet50").lower()
        classifiers = self._models.list_models(self._models)
        if self.name not in classifiers:
            hint = did_you_mean(self.name, classifiers)
            raise SettingsError(f"model.name: torchvision has no image classifier '{self.name}'.{hint}")

        self._weights = self._models.get_model_weights(self.name).DEFAULT
        preset = self._weights.transforms()
        self.data = ImageData(settings, size=preset.crop_size[0], mean=preset.mean, std=preset.std)
        self._args = {"num_classes": self.data.classes, **self._settings.args}
        if self.data.size != preset.crop_size[0] and hasattr(without_weights(self._create), "image_size"):
            if self._settings.pretrained:
                raise SettingsError(
                    f"data.image_size: the weights of {self.name} are for {preset.crop_size[0]} pixels. "
                    "Drop the setting, or add model.pretrained=false."
                )
            self._args.setdefault("image_size", self.data.size)

    def build(self, dtype: torch.dtype) -> nn.Module:
        model = self._create()
        if self._settings.pretrained:
            pretrained = self._models.get_model(self.name, weights=self._weights).state_dict()
            # The head is the one part whose shape follows the classes, and starts afresh.
            shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
            fitting = {
                name: tensor for name, tensor in pretrained.items() if shapes.get(name) == tensor.shape
            }
            model.load_state_dict(fitting, strict=False)
        return model.to(dtype)

    def outline(self, dtype: torch.dtype) -> nn.Module:
        return without_weights(self._create).to(dtype)

    def _create(self) -> nn.Module:
        return self._models.get_model(self.name, **self._args)
