"""Puts into words what an estimate assumed, and what can be done about its peak."""

from collections.abc import Iterable

from ckconf import runtime
from ckconf.cards import CONTEXT_BYTES
from ckconf.memory.tiling_advice import tiling_advice
from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.memory.tracing.ledger import Allocation
from ckconf.memory.tracing.quantized import ignored_quantization
from ckconf.memory.tracing.trace import Trace
from ckconf.notes import Note, NoteKind
from ckconf.policy import format_size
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
    if method := ignored_quantization(fake.model):
        lines.append(
            f"the weights are not quantized, though the config names {method}: `from_config` builds plain "
            "layers. `ckconf estimate model=hf` puts in the quantized ones."
        )
    if target.is_any_gpu:
        lines.append("an A100's kernels, which every later GPU has. Name a card as the target for its own.")
    if target.kind == "cuda":
        lines.append(
            "the CUDA context, NCCL's buffers and other processes lie outside these figures. A card's "
            f"capacity leaves {format_size(CONTEXT_BYTES)} for them: add `reserve` if they need more."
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


def remarks_on(fake: FakeModel, trace: Trace, regions: list[runtime.Region]) -> tuple[Note, ...]:
    peak = _about_the_peak(fake, trace, regions)
    idle_rules = idle_notes(regions) if fake.step.gradients else []
    notes = [*([Note(NoteKind.PEAK, peak)] if peak else []), *idle_rules, *fallback_notes(regions)]
    if fake.tracer.target.kind == "cpu" and any(region.spec.offload == "cpu" for region in regions):
        idle = "On a CPU, `offload: cpu` moves nothing. Estimate for target cuda to see what it saves."
        notes.append(Note(NoteKind.PEAK, idle))
    return tuple(notes)


def _about_the_peak(fake: FakeModel, trace: Trace, regions: list[runtime.Region]) -> str | None:
    """A remedy is named only if the step has not got it yet, and no other phase is about as high."""
    peak, tops = _total(trace.at_peak), trace.peaks_by_phase
    in_optimizer = tops.pop("optimizer", 0)
    if trace.peak_phase == "optimizer":
        static = _total(each for each in trace.at_peak if each.kind in _STATIC)
        gain = peak - max(static, *tops.values())
        remedies = _either(_static_remedies(fake, trace)) + " does"
        if trace.could_be_fused and gain > _WORTH_A_WORD * peak:
            remedies += f"; so does a fused optimizer (fused=True), by {format_size(gain)}"
        return f"The peak is in the optimizer, which holds no activation, so no policy lowers it. {remedies}."
    if in_optimizer < (1 - _WORTH_A_WORD) * peak and (rule := tiling_advice(fake, trace, regions)):
        return rule
    static = _total(each for each in trace.at_peak if each.kind in _STATIC and each.kind != "batch")
    if static >= _MOSTLY_STATIC * peak:
        return (
            f"Weights, gradients and optimizer state are {static / peak:.0%} of the peak, and no policy "
            f"lowers those. {_either(_static_remedies(fake, trace))} does."
        )
    return None


def _static_remedies(fake: FakeModel, trace: Trace) -> list[str]:
    def holds_much(*kinds: str) -> bool:
        return _total(each for each in trace.at_peak if each.kind in kinds) > _LARGE_PART * trace.levels.max()

    weights = list(fake.model.parameters())
    wide = sum(each.nbytes for each in weights if each.is_floating_point() and each.itemsize > 2)
    frozen = sum(each.nbytes for each in weights if each.is_floating_point() and not each.requires_grad)
    half = sum(each.nbytes for each in weights) / 2
    remedies = {
        "Sharding over more ranks" if "fsdp" in (fake.parallelism.kind or "") else "Sharding (fsdp)": True,
        "freezing weights": holds_much("gradients", "optimizer state"),
        "an optimizer with less state": holds_much("optimizer state"),
        "a lower precision": wide > half,
        "quantizing the frozen weights": frozen > half,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def _either(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.nbytes for allocation in allocations)
