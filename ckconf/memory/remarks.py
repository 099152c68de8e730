"""Puts into words what an estimate assumed, and what can be done about its peak."""

from collections.abc import Iterable

from ckconf import runtime
from ckconf.memory.tiling_advice import tiling_advice
from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.memory.tracing.ledger import Allocation
from ckconf.memory.tracing.quantized import ignored_quantization, is_quantized
from ckconf.memory.tracing.trace import Trace
from ckconf.notes import Note, NoteKind
from ckconf.policy import format_size
from ckconf.runtime.residency.offloaded.finding import tensors_of
from ckconf.runtime.tensors import is_offloaded
from ckconf.transform import fallback_notes, idle_notes, summarize_names

_STATIC = ("parameters", "buffers", "batch", "optimizer state", "gradients", "communication")

# Shares of the peak from which a holder is worth a word.
_MOSTLY_STATIC = 0.8
_LARGE_PART = 0.1
_WORTH_A_WORD = 0.01
_LARGE_OUTSIDERS = 0.01


def assumptions_of(fake: FakeModel) -> tuple[Note, ...]:
    tracer = fake.tracer
    lines = [f"{text} (in {summarize_names(modules)})." for text, modules in tracer.assumptions.items()]
    target = tracer.target
    if (method := ignored_quantization(fake.model)) == "mxfp4":
        lines.append("the mxfp4 weights are dequantized, since transformers trains them in no other form.")
    elif method:
        lines.append(
            f"the weights are not quantized, though the config names {method}: `from_config` builds plain "
            "layers. `ckconf estimate model=hf` puts in the quantized ones."
        )
    lines += _left_unquantized(fake) + _compiled(fake)
    if target.is_any_gpu:
        lines.append("an A100's kernels, which every later GPU has. Name a card as the target for its own.")
    if target.card is not None:
        left = target.card.memory - target.card.capacity_among(fake.parallelism.world_size)
        lines.append(
            "the CUDA context, NCCL's buffers and other processes lie outside these figures. A card's "
            f"capacity leaves {format_size(left)} for them: add `reserve` if they need more."
        )
    if target.allocator.not_modelled:
        lines.append(f"the allocator behaves as it does without {', '.join(target.allocator.not_modelled)}.")
    outside = sum(tracer.outsiders.values())
    if outside > _LARGE_OUTSIDERS * sum(parameter.nbytes for parameter in fake.model.parameters()):
        lines.append(
            f"{format_size(outside)} of tensors that the loss uses, but that belong to neither the model nor "
            "the batch, lie outside this figure."
        )
    return tuple(Note(NoteKind.ASSUMED, line) for line in lines)


def _compiled(fake: FakeModel) -> list[str]:
    specs = [region.spec for region in fake.regions if region.spec.compile and region.calls]
    chosen = [spec.path or "the model" for spec in specs if spec.mode == "none"]
    if chosen:
        return [
            f"the compiler chooses what `mode: none` holds (in {summarize_names(chosen)}), and is counted as "
            "holding all that autograd would. So this peak is an upper bound."
        ]
    line = "compiled regions hold what their rule says, and are counted unfused. The real peak may be lower."
    return [line] * bool(specs)


def _left_unquantized(fake: FakeModel) -> list[str]:
    """Quantizers swap linear layers, so they pass over experts that are one parameter of three dimensions."""
    weights = {
        f"{path}.{name}": weight
        for module, path in fake.paths.items()
        for name, weight in module.named_parameters(recurse=False)
    }
    left = {name: each for name, each in weights.items() if each.dim() > 2 and not is_quantized(each)}
    size = sum(each.nbytes for each in left.values())
    if size < _LARGE_PART * sum(each.nbytes for each in weights.values()):
        return []
    said = f"{summarize_names(left)} are no linear layers, so their {format_size(size)} stay unquantized."
    return [said] * any(map(is_quantized, weights.values()))


def remarks_on(fake: FakeModel, trace: Trace, regions: list[runtime.Region]) -> tuple[Note, ...]:
    peak = _about_the_peak(fake, trace, regions)
    idle_rules = idle_notes(regions) if fake.step.gradients else []
    notes = [*([Note(NoteKind.PEAK, peak)] if peak else []), *idle_rules, *fallback_notes(regions)]
    if fake.tracer.target.kind == "cpu" and any(region.spec.offload == "cpu" for region in regions):
        idle = "On a CPU, `offload: cpu` moves nothing. Estimate for target cuda to see what it saves."
        notes.append(Note(NoteKind.PEAK, idle))
    if fake.tracer.target.kind == "cpu" and any(r.spec.offload_weights == "cpu" for r in regions):
        idle = "On a CPU, `offload_weights: cpu` moves nothing. Estimate for target cuda, or use `disk`."
        notes.append(Note(NoteKind.PEAK, idle))
    return tuple(notes)


def _about_the_peak(fake: FakeModel, trace: Trace, regions: list[runtime.Region]) -> str | None:
    """A remedy is named only if the step has not got it yet, and no other phase is about as high."""
    peak, tops = _total(trace.at_peak), trace.peaks_by_phase
    in_optimizer = tops.pop("optimizer", 0)
    weights = _total(each for each in trace.at_peak if each.kind == "parameters")
    if (capacity := fake.tracer.target.capacity) is not None and weights > capacity:
        return (
            f"The weights alone take {format_size(weights)}, more than the capacity, and no recomputation "
            f"helps. {_either(_static_remedies(fake, trace, weights_only=True))} lowers them."
        )
    if trace.peak_phase == "optimizer":
        static = _total(each for each in trace.at_peak if each.kind in _STATIC)
        gain = peak - max(static, *tops.values())
        remedies = _either(_static_remedies(fake, trace)) + " does"
        if trace.could_be_fused and gain > _WORTH_A_WORD * peak:
            remedies += f"; so does a fused optimizer (fused=True), by {format_size(gain)}"
        return f"The peak is in the optimizer, so no recomputation lowers it. {remedies}."
    if in_optimizer < (1 - _WORTH_A_WORD) * peak and (rule := tiling_advice(fake, trace, regions)):
        return rule
    static = _total(each for each in trace.at_peak if each.kind in _STATIC and each.kind != "batch")
    if static >= _MOSTLY_STATIC * peak:
        return (
            f"Weights, gradients and optimizer state are {static / peak:.0%} of the peak, and no "
            f"recomputation lowers those. {_either(_static_remedies(fake, trace))} does."
        )
    return None


def _static_remedies(fake: FakeModel, trace: Trace, *, weights_only: bool = False) -> list[str]:
    def holds_much(*kinds: str) -> bool:
        held = _total(each for each in trace.at_peak if each.kind in kinds)
        return not weights_only and held > _LARGE_PART * trace.levels.max()

    weights = list(fake.model.parameters())
    wide = sum(each.nbytes for each in weights if each.is_floating_point() and each.itemsize > 2)
    frozen = sum(each.nbytes for each in weights if each.is_floating_point() and not each.requires_grad)
    trained = sum(each.nbytes for each in weights if each.requires_grad)
    half = sum(each.nbytes for each in weights) / 2
    sharded, on_a_gpu = "fsdp" in (fake.parallelism.kind or ""), fake.tracer.target.kind == "cuda"
    here = [each for each in weights if not any(map(is_offloaded, tensors_of(each)))]
    may_wait = not sharded and sum(each.nbytes for each in here if not each.requires_grad) > half / 2
    may_step = not sharded and on_a_gpu and sum(each.nbytes for each in here if each.requires_grad) > half / 2
    has_host = any(region.spec.offload_optimizer != "none" for region in fake.regions)
    remedies = {
        "Sharding over more ranks" if sharded else "Sharding (fsdp)": True,
        f"`offload_weights{'' if on_a_gpu else ': disk'}`": may_wait or (may_step and has_host),
        "`offload_weights` with `offload_optimizer`": may_step and not has_host and weights_only,
        "`offload_optimizer`": may_step and holds_much("gradients", "optimizer state"),
        "freezing weights": trained > half and holds_much("gradients", "optimizer state"),
        "an optimizer with less state": holds_much("optimizer state"),
        "a lower precision": wide > half,
        "quantizing the frozen weights": frozen > half and not any(map(is_quantized, weights)),
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def _either(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.nbytes for allocation in allocations)
