"""Says what to do when the logits, attention's scores or an MLP hold the peak."""

from collections import Counter
from collections.abc import Mapping

from torch import nn

from ckconf import runtime
from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.memory.tracing.ledger import NEVER
from ckconf.memory.tracing.trace import Product, Trace
from ckconf.policy import format_size
from ckconf.runtime.modes.tiling.sizes import head_tile_rows, module_tile_rows

_LARGE_SHARE = 0.2  # of the peak
_FEWEST_TILES = 2  # with fewer, the sums of the weights' gradients may take more than tiles save
_GROWING = ("activations", "recomputed activations", "temporaries")


def tiling_advice(fake: FakeModel, trace: Trace, regions: list[runtime.Region]) -> str | None:
    if (
        sum(each.nbytes for each in trace.at_peak if each.kind in _GROWING)
        < _LARGE_SHARE * trace.levels.max()
    ):
        return None  # which spares the search for roles
    named = fake.roles.named
    done = [region.spec.path for region in regions if region.spec.mode in ("tiled", "chunked_loss")]
    heads = {path: head for path, head in named("head").items() if path not in done}
    if advice := _about_logits(trace, heads, regions) or _about_scores(fake, trace):
        return advice
    mlps = [path for path in named("mlp") if path not in done]
    routed = named("experts") if mlps else {}
    return _about_mlps(trace, [path for path in mlps if not any(_is_in(e, path) for e in routed)], regions)


def _about_logits(trace: Trace, heads: Mapping[str, nn.Module], regions: list[runtime.Region]) -> str | None:
    for path, head in heads.items():
        first = _first_product(trace, path)
        if first is None or first.rows < _FEWEST_TILES * head_tile_rows(first.width, list(head.parameters())):
            continue
        if (held := _logits_bytes(trace, path, first)) >= _LARGE_SHARE * trace.levels.max():
            rule = _adding("head", "chunked_loss", path, regions)
            return f"The logits and their copies hold {_share(held, trace)}. {rule} for a chunked loss."
    return None


def _logits_bytes(trace: Trace, head: str, first: Product) -> int:
    """Tensors of the logits' size, made between the head's forward and the backward of what precedes it."""
    calls = (each for each in trace.products if each._replace(tick=first.tick) == first)
    start = max((each.tick for each in calls if each.tick <= trace.peak_tick), default=NEVER)
    later = (each for each in trace.products if each.tick > start and not _is_in(each.module, head))
    stop = next((each.tick for each in later if each.phase == "backward"), NEVER)
    elements = first.rows * first.columns
    made = (a for a in trace.at_peak if start <= a.born < stop and a.kind in ("activations", "temporaries"))
    return sum(each.nbytes for each in made if elements <= each.nbytes <= 8 * elements)


def _about_scores(fake: FakeModel, trace: Trace) -> str | None:
    """Scores are the result of a product that is far wider than its operands, in attention's own forward."""
    wide = [each for each in trace.products if each.columns >= 4 * each.width]
    attention = fake.roles.named("attention") if wide else {}
    least = min((each.rows * each.columns for each in wide if each.module in attention), default=NEVER)
    held = (each for each in trace.at_peak if each.module in attention and each.kind in _GROWING)
    total = sum(each.nbytes for each in held if each.nbytes >= least)
    if total < _LARGE_SHARE * trace.levels.max():
        return None
    kernel = leaner_attention(fake.model)
    remedy = f'attn_implementation="{kernel}"' if kernel else "scaled_dot_product_attention"
    return f"The scores of eager attention hold {_share(total, trace)}. With {remedy} none are held."


def leaner_attention(model: nn.Module) -> str | None:
    """For a model from transformers with eager attention, a kernel that it has which holds no scores."""
    for module in model.modules():
        if getattr(vars(module).get("config"), "_attn_implementation", None) == "eager":
            for kernel, flag in (("sdpa", "_supports_sdpa"), ("flex_attention", "_supports_flex_attn")):
                if getattr(type(module), flag, False):
                    return kernel
    return None


def _first_product(trace: Trace, path: str) -> Product | None:
    return next((each for each in trace.products if _is_in(each.module, path)), None)


def _about_mlps(trace: Trace, mlps: list[str], regions: list[runtime.Region]) -> str | None:
    sizes: Counter[str] = Counter()
    for each in trace.at_peak:
        sizes[each.module] += each.nbytes * (each.kind in _GROWING)
    growing = +sizes
    for path in mlps:
        held = sum(size for module, size in growing.items() if _is_in(module, path))
        if held < _LARGE_SHARE * trace.levels.max():
            continue
        first = _first_product(trace, path)
        if first is not None and first.rows >= _FEWEST_TILES * module_tile_rows(first.width, first.rows):
            rule = _adding("mlp", "tiled", path, regions)
            return f"{path} holds {_share(held, trace)}. {rule} to run each MLP on a few tokens at a time."
    return None


def _adding(role: str, mode: str, path: str, regions: list[runtime.Region]) -> str:
    around = [each.spec for each in regions if each.spec.path != path and _is_in(path, each.spec.path)]
    nesting = f", with `nested: true` on rule '{around[0].rule}'," if around else ""
    return f"Add the rule `{role}: {{match: {{role: {role}}}, mode: {mode}}}`{nesting}"


def _share(held: int, trace: Trace) -> str:
    return f"{format_size(held)} at the peak ({held / trace.levels.max():.0%})"


def _is_in(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")
