"""Makes any model's settings tiny, going by what authors call them.

Like settings get like values, so the relations between them hold: a width is still heads times head size.
"""

import dataclasses
import re
from typing import Any

WIDTH, HEADS, LAYERS, EXPERTS, IMAGE = 32, 2, 3, 4, 64
HEAD = WIDTH // HEADS
SPECIAL_TOKENS = 40  # ids below this one

_DEPTH = (
    r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(\w*(encoder|decoder)_)?layers|(\w+_)?depths?|blocks_per_stage"
    r"|num_block_repeats|stage_num\w+"
)
_NO_DEPTH = r".*(feat_extract|kv_shared|nextn|mtp|min_depth|max_depth|dense_layers|per_layer).*"
_WIDTH = (
    r".*(size|dim|dimension|width|channel|chs|units|rank|feature|filter|feat)s?(_per_\w+|_global|_mlp|_list)?"
    r"|d_\w+|n_embd|dim_\w+"
)
_NO_WIDTH = r".*(patch_size|im(a?g)e?_size|kernel|window|chunk|block_size|batch|mel|pos\w*_emb\w*_size).*"
# The first pattern that matches a whole name gives the most that the setting may be.
_LIMITS = [
    (r".*(per_tok(en)?|top_?k|selected_experts)|moe_k", 2),
    (r"attn_layer_period|num_groups", 2),
    (r"attn_layer_offset", 1),
    (r"upsample_groups", WIDTH),
    (r"n_groups?|topk_group|\w+_n_groups|num_kv_shared_layers|first_k_dense_replace|num_dense_layers", 1),
    (r"(\w+_)?(n|num)_(\w+_)?experts|zero_expert_num", EXPERTS),
    (r"qk_(rope|nope)_head_dim|rotary_dim", HEAD // 2),
    (r".*(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|.*(d_state|state_size)", HEAD),
    (r"(mamba_(n|num)_heads)", 2 * HEADS),
    (r".*heads?(_per_stage|_per_layer)?", HEADS),
    (
        r".*(intermediate|ffn|mlp|feed_?forward|inner|_ff|dff|d_ssm).*(?<!layers)(?<!indices)(?<!ratios)",
        2 * WIDTH,
    ),
    (r"(\w+_)?(image|img)_size", IMAGE),
    (r"(\w+_)?chunk_size|sliding_window(_size)?|attention_window(_size)?|num_queries", 16),
    (r"max_source_positions", 64),
    (r"max_(\w+_)?position_embeddings|n_positions", 1024),
]


class Shrinker:
    """Shrinks one model's settings. A special token gets the same id wherever it is named."""

    def __init__(self, vocab: int, *, widths: bool = True) -> None:
        self._vocab = vocab
        self._widths = widths
        self._tokens: dict[int, int] = {}

    def settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        depths = {value for key, value in settings.items() if type(value) is int and _is_depth(key)}
        stages = len(settings["depths"]) if isinstance(settings.get("depths"), (list, tuple)) else None
        shrunk = {key: self._setting(key, value, depths - {stages}) for key, value in settings.items()}
        if stages and settings.get("num_layers") == stages:
            shrunk["num_layers"] = stages
        if settings.get("num_key_value_heads") not in (None, settings.get("num_attention_heads")):
            shrunk["num_key_value_heads"] = 1
        return shrunk

    def _setting(self, key: str, value: Any, depths: set[int]) -> Any:
        if type(value) is int:
            return self._number(key, value)
        if isinstance(value, (list, tuple)):
            if len(value) > LAYERS and len(value) in depths and not _is_depth(key):
                value = type(value)(_one_of_each(list(value)))
            elif re.search(r"(layers?|block|attn|visual)_(ind\w+|ids|idxs)$|_layers?$", key) and depths:
                return type(value)(each for each in value if type(each) is not int or each < LAYERS)
            if _is_depth(key) and all(type(each) is int for each in value):
                return type(value)(min(each, 2) for each in value)
            return type(value)(self._setting(key, each, set()) for each in value)
        if hasattr(value, "sub_configs"):  # one of transformers' configs, whose fields are already derived
            vars(value).update(self.settings(vars(value)))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return dataclasses.replace(value, **self.settings(fields))
        elif isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return self.settings(value)
        return value

    def _number(self, key: str, value: int) -> int:
        if re.fullmatch(r".*token_(ids?|index)|\w+_(index|id)", key) and value >= SPECIAL_TOKENS:
            return self._tokens.setdefault(value, SPECIAL_TOKENS - 1 - len(self._tokens))
        if re.search(r"vocab(_size)?(_per_layer_input|_base)?$", key):
            return self._vocab
        if _is_depth(key) or key == "d":
            return min(value, LAYERS)
        if not self._widths:
            return value
        if key == "patch_size" and value > 8:
            return 8
        for pattern, most in _LIMITS:
            if re.fullmatch(pattern, key):
                return min(value, most)
        is_width = re.fullmatch(_WIDTH, key) and not re.fullmatch(_NO_WIDTH, key)
        return min(value, WIDTH) if is_width else value


def _is_depth(key: str) -> bool:
    return bool(re.fullmatch(_DEPTH, key)) and not re.fullmatch(_NO_DEPTH, key)


def _one_of_each(layers: list[Any]) -> list[Any]:
    """`LAYERS` entries of a list that has one for each layer, with as many of its kinds as fit."""
    firsts = [place for place, kind in enumerate(layers) if layers.index(kind) == place]
    others = [place for place in range(len(layers)) if place not in firsts]
    return [layers[place] for place in sorted((firsts + others)[:LAYERS])]
