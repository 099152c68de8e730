"""A tiny, seeded instance of any architecture of transformers or timm, with a batch and a loss.

    model, batch, loss = build("LlamaForCausalLM")    # or build("timm/convnext"); then loss(model, batch)

Sizes are found by name, and inputs by trying the usual ones. A few configs need `_SETTINGS` besides.
"""

import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.shrinking import EXPERTS, HEAD, HEADS, IMAGE, SPECIAL_TOKENS, WIDTH, Shrinker

ROWS, TOKENS, VOCAB = 2, 48, 101
MOST_PARAMETERS, LARGEST_IMAGE = 30_000_000, 512

# For each model type, the first of these that has a class for it.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "")
_SMALL_VARIANTS = r"test_ zepto atto femto pico nano xxs xxt micro tiny _t_ _ti xs b0 18 small _s".split()  # noqa: SIM905

# For settings that the defaults leave as None, for a checkpoint to give.
_IF_MISSING = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "num_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "moe_intermediate_size": WIDTH,
    "vocab_size": VOCAB,
}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_SHARED_BLOCKS = ["linear_attention", "hybrid", "hybrid"]
# By model type: what the rules cannot know.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cvt": {"depth": (1, 2, 3)},
    "dbrx": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "efficientnet": {"hidden_dim": 256, "width_coefficient": 0.2, "depth_coefficient": 1.0},
    "emu3": {"vocabulary_map": {"<image>": 1}},
    "falcon_h1": {"mamba_d_head": HEAD},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 2 * HEADS},
    "mistral4": {"head_dim": HEAD, "qk_head_dim": HEAD},
    "reformer": {
        "axial_pos_embds_dim": (HEAD, HEAD),
        "axial_pos_embds": False,
        "local_attn_chunk_length": 16,
        "lsh_attn_chunk_length": 16,
        "num_buckets": 4,
    },
    "sam_prompt_encoder": {"image_embedding_size": IMAGE // 8},
    "sam_vision_model": {"num_pos_feats": WIDTH // 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _SHARED_BLOCKS, "attention_hidden_size": 2 * WIDTH},
    "zamba2": {
        "layers_block_type": _SHARED_BLOCKS,
        "hybrid_layer_ids": [1, 2],
        "attention_hidden_size": 2 * WIDTH,
        "mamba_headdim": WIDTH,
    },
}

Batch = dict[str, Tensor]


class Tiny(NamedTuple):
    model: nn.Module
    batch: Batch
    loss: Callable[[nn.Module, Batch], Tensor]


class NotTiny(Exception):
    """The architecture cannot be made tiny by these rules, or takes none of the usual inputs."""


def causal_classes() -> list[str]:
    """Every class of `AutoModelForCausalLM`."""
    return list(dict.fromkeys(_classes_for("CAUSAL_LM").values()))


def transformers_classes() -> list[str]:
    """One class for each model type, with a language-model head if it has one."""
    from transformers.models.auto import modeling_auto

    tasks = [
        match[1] for name in vars(modeling_auto) if (match := re.match(r"MODEL_FOR_(\w+)_MAPPING_N", name))
    ]
    chosen: dict[str, str] = {}
    for task in (*_TASKS, *tasks):
        chosen = _classes_for(task) | chosen
    return sorted(set(chosen.values()))


def timm_families() -> list[str]:
    import timm

    return [f"timm/{family}" for family in timm.list_modules()]


def build(name: str, *, tokens: int = TOKENS, vocab: int = VOCAB) -> Tiny:
    """The model in train mode. A language model's batch has `labels`, and its loss is its own."""
    attempts = _timm(name[5:]) if name.startswith("timm/") else _transformers(name, tokens, vocab)
    first = None
    for make, batches in attempts:
        try:
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in make().parameters())
            if size > MOST_PARAMETERS:
                raise NotTiny(f"{size:,} parameters")
            torch.manual_seed(0)
            tried = make().float().train()
            batch = _first_that_runs(tried, batches(tried))
            torch.manual_seed(0)
            return Tiny(make().float().train(), batch, loss_of)  # afresh, as a run leaves state behind
        except Exception as error:
            first = first or error
    raise NotTiny(f"{name}: {first!r}") from first


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """The model's own loss, or else one that depends on each of its outputs."""
    output = model(batch["x"]) if "x" in batch else model(**batch)
    if isinstance(getattr(output, "loss", None), Tensor):
        return output.loss.mean()
    results = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
    return torch.stack([each.float().nan_to_num(0, 0, 0).sin().mean() for each in results]).sum()


def _first_that_runs(model: nn.Module, batches: Iterator[Batch]) -> Batch:
    failure: Exception = NotTiny("it takes none of the usual inputs")
    for attempt, batch in enumerate(batches):
        try:
            batch = _with_placeholders(model, batch)
            loss_of(model, batch).backward()
            if not all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None):
                raise NotTiny("its gradients are not finite")
            return batch
        except Exception as error:
            failure = failure if attempt else error
        finally:
            model.zero_grad()
    raise failure


def _with_placeholders(model: Any, batch: Batch) -> Batch:
    """Text beside an image or a sound needs a token for each of its features. The model says how many."""
    if "input_ids" not in batch or not batch.keys() & {"pixel_values", "input_features"}:
        return batch
    try:
        with torch.no_grad():
            model(**batch)
    except ValueError as error:
        found = re.search(r"(Image|Audio) features and .* tokens: 0, features:? (\d+)", str(error))
        if found is None:
            raise
        ids, count = batch["input_ids"].clone(), int(found[2]) // ROWS
        is_placeholder = (torch.arange(ids.shape[1]) - 1).remainder(ids.shape[1]).lt(count).expand_as(ids)
        ids[is_placeholder] = getattr(model.config, f"{found[1].lower()}_token_id")
        has_types = "mm_token_type_ids" in inspect.signature(model.forward).parameters
        return batch | {"input_ids": ids} | ({"mm_token_type_ids": is_placeholder.int()} if has_types else {})
    return batch


def _classes_for(task: str) -> dict[str, str]:
    from transformers.models.auto import modeling_auto

    names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES")
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items()}


def _transformers(name: str, tokens: int, vocab: int) -> Iterator[tuple[Any, Any]]:
    import transformers

    def make(widths: bool, fill: bool) -> nn.Module:
        cls = getattr(transformers, name)
        with torch.device("cpu"):
            config = cls.config_class()
        vars(config).update(Shrinker(vocab, widths=widths).settings(vars(config)))
        for each in _configs(config):
            if fill:
                vars(each).update((k, v) for k, v in _IF_MISSING.items() if vars(each).get(k, v) is None)
            _fit_together(each, is_causal=name in causal_classes())
            vars(each).update(_SETTINGS.get(each.model_type or config.model_type, {}))
        return cls(config)

    for widths, fill in ((True, False), (True, True), (False, True)):
        yield partial(make, widths, fill), partial(_batches, tokens=tokens, vocab=vocab)


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from _configs(value)


def _fit_together(config: Any, *, is_causal: bool) -> None:
    """Settings that follow from others, or that the defaults leave for a checkpoint to give."""
    settings = vars(config)
    if is_causal and "is_decoder" in settings:
        settings["is_decoder"] = True
    for key in ("pad_token_id", "decoder_start_token_id"):
        if settings.get(key) is None:
            settings[key] = 0
    if "head_dim" in settings and "qk_rope_head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
    if isinstance(rope := settings.get("rope_parameters"), dict) and "rope_type" in rope:
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
    if "stage_names" in settings and "depths" not in settings and "num_hidden_layers" in settings:
        names = settings["stage_names"] = settings["stage_names"][: settings["num_hidden_layers"] + 1]
        count = len(settings.get("_out_indices") or [0])
        settings["_out_indices"] = list(range(len(names)))[-count:]
        settings["_out_features"] = names[-count:]


def _batches(model: Any, tokens: int, vocab: int) -> Iterator[Batch]:
    """Every mix of the usual inputs that `forward` names, the fullest first."""

    def setting(*keys: str, default: Any) -> Any:
        found = (vars(config).get(key) for key in keys for config in _configs(model.config))
        return next((value for value in found if value), default)

    size = setting("image_size", default=IMAGE)
    if isinstance(size, int) and size > LARGEST_IMAGE:
        raise NotTiny(f"it takes images of {size} pixels a side")
    image = (setting("num_channels", default=3), *(size if isinstance(size, (list, tuple)) else (size, size)))
    video = (setting("num_frames", default=4), *image)
    bins = setting("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = min(2 * setting("max_source_positions", default=64), 3000)
    names = inspect.signature(model.forward).parameters
    longest = setting("max_position_embeddings", default=tokens)
    ids = torch.randint(SPECIAL_TOKENS, vocab, (ROWS, min(tokens, longest)))
    shapes = {
        "pixel_values": [image, video, (2, *image), (1, *image)],
        "pixel_values_videos": [video],
        "input_features": [(128, bins), (bins, frames)],
        "input_values": [(1, 4000), (8000,), (setting("max_length", default=128), bins)],
        "past_values": [(length := setting("context_length", default=64), 1), (length,)],
    }
    texts = [key for key in ("input_ids", "decoder_input_ids", "qformer_input_ids") if key in names]
    choices = [[{key: ids}, {}] for key in texts]
    choices += [[*({key: torch.randn(ROWS, *s)} for s in shapes[key]), {}] for key in shapes if key in names]
    if "bbox" in names:
        choices.append([{}, {"bbox": torch.randint(WIDTH, (*ids.shape, 4)).sort().values}])
    if grid := next((key for key in ("image_grid_thw", "grid_thw") if key in names), None):
        # Images as one row for each patch, 4 by 4 of them.
        patch = setting("temporal_patch_size", default=1) * 3 * setting("patch_size", default=8) ** 2
        patches = {
            "pixel_values" if "pixel_values" in names else "hidden_states": torch.randn(ROWS * 16, patch)
        }
        patches[grid] = torch.tensor([[1, 4, 4]] * ROWS)
        choices = [*choices[: len(texts)], [patches, {}]]
    predicts_tokens = "labels" in names and model.get_output_embeddings() is not None
    for labels in ({"labels": ids}, {}) if predicts_tokens else ({},):
        for parts in itertools.product(*choices):
            if batch := {key: value for part in parts for key, value in part.items()}:
                yield batch | labels


def _timm(family: str) -> Iterator[tuple[Any, Any]]:
    import timm

    def smallness(variant: str) -> int:
        return next((place for place, hint in enumerate(_SMALL_VARIANTS) if hint in variant), 99)

    module = importlib.import_module(f"timm.models.{family}")
    variants = sorted(timm.list_models(module=family), key=smallness)

    def make(variant: str, widths: bool | None, size: int) -> nn.Module:
        def build_tiny(cls: Any, *args: Any, **settings: Any) -> nn.Module:
            parameters = inspect.signature(cls).parameters
            defaults = {
                key: each.default for key, each in parameters.items() if each.default is not each.empty
            }
            shrunk = Shrinker(VOCAB, widths=bool(widths)).settings(defaults | settings)
            changed = {key: v for key, v in shrunk.items() if key in settings or v != defaults[key]}
            sized = {"img_size": size} if "img_size" in parameters else {}
            return timm.models.build_model_with_cfg(cls, *args, **changed | sized)

        with (
            nullcontext() if widths is None else mock.patch.object(module, "build_model_with_cfg", build_tiny)
        ):
            return timm.create_model(variant, num_classes=10)

    def batches(model: nn.Module, size: int) -> Iterator[Batch]:
        yield {"x": torch.randn(ROWS, 3, size, size)}

    for variant in variants[:2]:
        native = timm.models.get_pretrained_cfg(variant).input_size[-1]
        for size, widths in itertools.product((IMAGE, native), (True, False, None)):
            yield partial(make, variant, widths, size), partial(batches, size=size)
