"""Language models and image classifiers from transformers."""

import inspect
import os
import warnings
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckconf.errors import CkconfWarning
from ckconf.jobs import text
from ckconf.jobs.images import IMAGENET_MEAN, IMAGENET_STD, ImageData
from ckconf.jobs.multimodal import as_model_takes, with_images
from ckconf.jobs.quantization import KNOWN_METHODS, quantize
from ckconf.jobs.settings import Settings, SettingsError, choice, did_you_mean, import_extra, required_name
from ckconf.jobs.workload import Batch, Workload, without_weights
from ckconf.memory.tracing.quantized import method_of
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of

# Each task's auto classes, with their tables of architectures. Where a config names no architecture the first
# task that fits is taken: BART also has a masked and a causal form, and BERT a causal one.
_TASKS = {
    "seq2seq-lm": {"AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"},
    "masked-lm": {"AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES"},
    "causal-lm": {
        "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
        "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    },
    "image-classification": {
        "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    },
}
_CHUNK_CHARACTERS = 1 << 20
_MASKLESS = "ckconf_maskless"


def _maskless_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> Any:
    """Holds what flash-attn does, which needs no mask for a window or for padding. It is for shapes alone."""
    if isinstance(query, ShapeTensor):
        info_of(query).tracer.assume("flash-attn holds what torch's own fused attention does with no mask")
    is_causal, dropout = getattr(module, "is_causal", False), options.get("dropout", 0.0)
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=is_causal, enable_gqa=key.shape[1] != query.shape[1]
    )
    return output.transpose(1, 2).contiguous(), None


class TransformersWorkload(Workload):
    def __init__(self, settings: Settings) -> None:
        self._transformers = import_extra("transformers", extra="transformers", needed_by="model=hf")
        self._transformers.logging.disable_progress_bar()
        self._settings = settings
        self._source = required_name(settings.model, example="distilbert/distilgpt2")
        if os.path.basename(self._source) == "config.json":
            self._source = os.path.dirname(self._source)
        self.name = os.path.basename(self._source) if os.path.isabs(self._source) else self._source
        self._config = self._read_config()
        self._quantization = getattr(self._config, "quantization_config", None)
        if self._quantization and method_of(self._quantization) == "mxfp4":  # it trains only dequantized
            self._config.quantization_config = {**self._quantization, "dequantize": True}
            self._quantization = None
        if self._quantization and settings.model.quantize:
            raise SettingsError(
                f"model.quantize: {self.name} is already quantized, by {method_of(self._quantization)}. "
                "Leave model.quantize out."
            )
        task, self._auto_class = self._find_task()
        # Training reads no key/value cache, and filling one holds memory.
        has_cache = task in ("causal-lm", "seq2seq-lm") and hasattr(
            self._config.get_text_config(), "use_cache"
        )
        self._call_options = (
            {"use_cache": False} if has_cache and "use_cache" not in settings.model.args else {}
        )
        self.data = self._images() if task == "image-classification" else self._text(task)

    def build(self, dtype: torch.dtype) -> nn.Module:
        if not self._settings.model.pretrained:
            if self._quantization and method_of(self._quantization) not in KNOWN_METHODS:
                raise self._unknown_format("without the weights its layers cannot be built")
            return self._quantized(self._from_config(dtype))
        return self._auto_class.from_pretrained(
            self._source,
            config=self._config,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=isinstance(self.data, ImageData),  # a head for other classes
        )

    def build_unquantized(self, dtype: torch.dtype) -> nn.Module:
        model: Any = self.build(dtype) if self._settings.model.pretrained else self._from_config(dtype)
        if self._quantization and not self._settings.model.pretrained:
            del model.config.quantization_config
        elif self._quantization and method_of(self._quantization) == "bitsandbytes":
            return model.dequantize(dtype)
        return model

    def outline(self, dtype: torch.dtype) -> nn.Module:
        if self._quantization and method_of(self._quantization) not in KNOWN_METHODS:
            model = self.build(dtype)  # its layers are put in only as their weights load
            if not getattr(model, "is_quantized", False):
                raise self._unknown_format("transformers does not keep it quantized on this machine")
            return model
        return self._quantized(without_weights(lambda: self._from_config(dtype, **self._attention_here())))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self._settings.data.images:
            forward = getattr(model, "get_base_model", lambda: model)().forward
            batch = as_model_takes(batch, frozenset(inspect.signature(forward).parameters))
        return model(**batch, **self._call_options).loss

    def save(self, model: Any, folder: Path) -> None:
        # transformers cannot undo the conversion by which it loads a quantized checkpoint.
        model.save_pretrained(folder, save_original_format=not self._quantization)
        if not isinstance(self.data, ImageData) and self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def encode(self, content: str) -> Tensor:
        if self.tokenizer is None:
            warnings.warn(f"{self.name} has no tokenizer, so tokens are the text's bytes.", CkconfWarning, 1)
            return text.ByteVocabulary(self._config.get_text_config().vocab_size).encode(content)
        # A tokenizer needs about a hundred times a text's size while it works.
        chunks = (
            content[at : at + _CHUNK_CHARACTERS] for at in range(0, len(content) or 1, _CHUNK_CHARACTERS)
        )
        encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        return torch.cat([torch.tensor(encode(chunk), dtype=torch.int32) for chunk in chunks])

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if it comes without one that fits its vocabulary."""
        if not self._has_file("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"):
            return None
        tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
        return tokenizer if tokenizer.vocab_size <= self._config.get_text_config().vocab_size else None

    def _has_file(self, *names: str) -> bool:
        for name in names:
            try:
                if self._transformers.utils.cached_file(self._source, name):
                    return True
            except OSError:  # how transformers says that a file is not there
                continue
        return False

    def _from_config(self, dtype: torch.dtype, **options: Any) -> nn.Module:
        config = deepcopy(self._config)
        return self._auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)

    def _attention_here(self) -> dict[str, str]:
        """An outline is only traced, so it needs neither flash-attn nor a GPU to be built."""
        if "flash" not in str(self._settings.model.args.get("attn_implementation")):
            return {}
        self._transformers.AttentionInterface.register(_MASKLESS, _maskless_attention)
        return {"attn_implementation": _MASKLESS}

    def _quantized(self, model: nn.Module) -> nn.Module:
        if self._quantization:
            quantize(model, self._quantization)
        return model

    def _unknown_format(self, cause: str) -> SettingsError:
        return SettingsError(
            f"model.name: {self.name} is quantized by {method_of(self._quantization)}, a format that is "
            f"unknown to ckconf, and {cause}. Known are {' and '.join(KNOWN_METHODS)}. For the model "
            "unquantized, set model.pretrained=false model.args.quantization_config=null."
        )

    def _read_config(self) -> Any:
        if os.path.isdir(self._source) and not os.path.exists(os.path.join(self._source, "config.json")):
            raise SettingsError(f"model.name: {self._source} holds no config.json.")
        args = self._settings.model.args
        config, unused = self._transformers.AutoConfig.from_pretrained(
            self._source, return_unused_kwargs=True, trust_remote_code=False, **args
        )
        for key in args.keys() & unused.keys():
            hint = did_you_mean(key, config.to_dict())
            raise SettingsError(f"model.args.{key}: {type(config).__name__} has no such key.{hint}")
        config.architectures = config.architectures or []  # where a task has two classes, None is an error
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            # T5's default config has none.
            config.decoder_start_token_id = getattr(config, "pad_token_id", None)
        return config

    def _find_task(self) -> tuple[str, Any]:
        from transformers.models.auto import modeling_auto

        asked = self._settings.model.task
        tasks = [choice("model.task", asked, _TASKS)] if asked else list(_TASKS)
        fitting = [
            (task, auto_class, architectures)
            for task in tasks
            for auto_class, table in _TASKS[task].items()
            if (architectures := getattr(modeling_auto, table).get(self._config.model_type))
        ]
        # Whisper's decoder is listed as a language model, but is not the model that was asked for.
        if self._settings.data.images:  # the causal form of some has no vision tower
            fitting = [entry for entry in fitting if "Image" in entry[1]] or fitting
        if self._config.is_encoder_decoder and not asked:
            fitting = [entry for entry in fitting if entry[0] == "seq2seq-lm"]
        if not fitting:
            raise SettingsError(
                f"model.name: transformers has no {' or '.join(tasks)} form of a '{self._config.model_type}' "
                "model. Give its loss and batches in a factory, and use model=custom."
            )
        saved_as = self._config.architectures
        task, auto_class, _ = next((entry for entry in fitting if entry[2] in saved_as), fitting[0])
        return task, getattr(self._transformers, auto_class)

    def _text(self, task: str) -> text.TextData:
        data, config = self._settings.data, self._config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        rotary = getattr(config, "rope_parameters", None) is not None
        if limit and not rotary and 0 < limit < data.seq_len:
            raise SettingsError(
                f"data.seq_len: {data.seq_len:,} is more than the model's {limit:,} positions."
            )
        objectives: dict[str, text.Objective] = {
            "causal-lm": text.next_token_unshifted,
            "seq2seq-lm": text.continuation,
            "masked-lm": lambda windows, generator: text.masked_tokens(windows, generator, self._mask_id),
        }
        return text.TextData(
            settings=data,
            seed=self._settings.train.seed,
            vocabulary=self,
            window=data.seq_len * (2 if task == "seq2seq-lm" else 1),
            objective=partial(with_images, self._config, data) if data.images else objectives[task],
        )

    @cached_property
    def _mask_id(self) -> int:
        mask_id = getattr(self.tokenizer, "mask_token_id", None)
        return self._config.get_text_config().vocab_size - 1 if mask_id is None else mask_id

    def _images(self) -> ImageData:
        config = getattr(self._config, "vision_config", self._config)
        processor = {}
        if self._has_file("preprocessor_config.json"):
            processor, _ = self._transformers.ImageProcessingMixin.get_image_processor_dict(self._source)
        channels = getattr(config, "num_channels", 3)
        size = getattr(config, "image_size", 224)
        data = ImageData(
            self._settings,
            size=size if isinstance(size, int) else size[0],
            mean=(processor.get("image_mean") or IMAGENET_MEAN)[:channels],
            std=(processor.get("image_std") or IMAGENET_STD)[:channels],
        )
        self._config.num_labels = data.classes
        if self._settings.data.image_size and not self._settings.model.pretrained:
            config.image_size = data.size  # position embeddings follow it
        return data
