"""How many tokens a QLoRA fine-tune of Llama-3.1-8B fits on a card. Updates docs/long-context.md.

With no `--tokens`, the longest sequence by estimate. With it, real steps of that length on a CUDA device.
"""

import argparse
from typing import Any

import torch
from torch import nn

import ckconf
from benchmarks.publish import ROOT, Results, markdown, rewrite
from ckconf.cards import CARDS
from ckconf.jobs.quantization import quantize
from ckconf.memory import build_optimizer, longest_sequence, run_step

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
MEASURED_CARDS = ("rtx4090", "h100")
POLICIES = {
    "`full`": "full",
    "`chunked_loss`": "chunked_loss",
    "`long_context`, `offload: none`": {
        "defaults": ["long_context"],
        "rules": {"blocks": {"offload": "none"}},
    },
    "`long_context`": "long_context",
}
_ALLOCATOR = "expandable_segments:True"
_STEPS, _CHECKED_STEPS, _SHORT = 3, 2, 1024


def qlora(device: str, layers: int = 32, *, rank: int = 32, in_nf4: bool = True, **sizes: int) -> nn.Module:
    """With adapters on every projection. `sizes` change the 8B's. On a GPU, its weights are zeros."""
    import peft
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_8B | {"num_hidden_layers": layers} | sizes, use_cache=False)
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": torch.bfloat16}
    if in_nf4:
        quantize(
            model, BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in options.items()})
        )
    if device != "meta":
        materialize(model, device)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")).train()


def materialize(model: nn.Module, device: str) -> None:
    """One weight at a time, so that only one is ever whole."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            zeros = torch.zeros(weight.shape, dtype=weight.dtype, device=device)
            options = {} if type(weight) is nn.Parameter else vars(weight)
            setattr(module, name, type(weight)(zeros, requires_grad=False, **options))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
        if not list(module.children()):
            module.to(device)
    torch.cuda.empty_cache()


def step_of(tokens: int, device: str = "cpu") -> ckconf.Step:
    ids = torch.zeros(1, tokens, dtype=torch.long, device=device)
    batch = {"input_ids": ids, "labels": ids}
    return ckconf.Step(batch, lambda model, batch: model(**batch), torch.optim.AdamW, autocast=torch.bfloat16)


def estimated(card: str, label: str) -> dict[str, int]:
    where = {"budget": card, "allocator": _ALLOCATOR, "start": CARDS[card].capacity // 2**32 * 2**14}
    found = longest_sequence(qlora("meta"), step_of, POLICIES[label], **where)
    return {"tokens": found.length, "host": found.estimate.host_bytes}


def stepped(card: str, tokens: int, layers: int = 32, *, begins_short: bool = False) -> dict[str, Any]:
    """Training with the allocator held to the card's capacity."""
    guess = ckconf.estimate(qlora("meta", layers), step_of(tokens), "long_context", target=card)
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(CARDS[card].capacity / total, 1.0))
    model, step = qlora("cuda", layers), step_of(tokens, "cuda")
    handle = ckconf.apply(model, "long_context")
    optimizer = build_optimizer(model, step)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_CHECKED_STEPS * begins_short):
        run_step(model, step_of(_SHORT, "cuda"), optimizer)
    for _ in range(_STEPS):
        run_step(model, step, optimizer)
    assert not handle.notes, handle.notes
    return {
        "card": card,
        "tokens": tokens,
        "expandable": any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()),
        "estimated": guess.peak_bytes,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "pinned": torch.cuda.host_memory_stats()["allocated_bytes.peak"],
    }


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"


def tables(lengths: dict[str, Any], steps: dict[str, Any]) -> dict[str, str]:
    def cell(found: dict[str, int] | None) -> str:
        if found is None:
            return ""
        return f"{found['tokens']:,}" + (f" (host: {_gib(found['host'])})" if found["host"] else "")

    by_policy = (
        [label, *(cell(lengths.get(f"{card} {label}")) for card in MEASURED_CARDS)] for label in POLICIES
    )
    sizes = ("estimated", "allocated", "reserved", "pinned")
    runs = (
        [run["card"], f"{run['tokens']:,}", "expandable" if run["expandable"] else "default"]
        + [_gib(run[key]) for key in sizes]
        for run in sorted(steps.values(), key=lambda run: run["tokens"])
    )
    return {
        "lengths": markdown(["policy", *MEASURED_CARDS], by_policy),
        "steps": markdown(
            ["card", "tokens", "allocator", "estimated peak", "peak", "reserved", "pinned"], runs
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=MEASURED_CARDS, default=MEASURED_CARDS)
    parser.add_argument(
        "--rows", nargs="+", type=int, choices=range(len(POLICIES)), help="of the first table"
    )
    parser.add_argument("--tokens", type=int)
    parser.add_argument(
        "--begin-short", action="store_true", help="take the two checked steps on 1,024 tokens"
    )
    arguments = parser.parse_args()
    if arguments.tokens is not None and not torch.cuda.is_available():
        parser.error("--tokens needs a CUDA device, real or from tests/cuda_stub/run")
    results = Results(ROOT / "benchmarks" / "results")

    def save(table: str, key: str, found: Any) -> dict[str, Any]:
        saved = results.load("long_context") or {"lengths": {}, "steps": {}}
        saved[table][key] = found
        results.save("long_context", f"torch {torch.__version__}", saved)
        return saved

    for card in arguments.cards:
        if arguments.tokens is not None:
            run = stepped(card, arguments.tokens, begins_short=arguments.begin_short)
            saved = save("steps", f"{card} {arguments.tokens}", run)
            continue
        for label in [list(POLICIES)[place] for place in arguments.rows or range(len(POLICIES))]:
            saved = save("lengths", f"{card} {label}", estimated(card, label))
    parts = tables(**saved)
    print("\n\n".join(parts.values()))
    rewrite(ROOT / "docs" / "long-context.md", parts)


if __name__ == "__main__":
    main()
