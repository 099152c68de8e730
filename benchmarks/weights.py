"""`offload_weights` and `offload_optimizer` on models that are larger than the card. Updates docs/weights.md.

STUB_SM=89 tests/cuda_stub/run python -m benchmarks.weights memory                     # real steps
STUB_SM=89 STUB_PINNED_MIB=1 tests/cuda_stub/run python -m benchmarks.weights clock    # the virtual clock
python -m benchmarks.weights ram                                                       # on a CPU, with `disk`
python -m benchmarks.weights time                                                      # on a real GPU
STUB_SM=89 tests/cuda_stub/run python -m benchmarks.weights tuning                     # full fine-tuning
python -m benchmarks.weights update                                                    # the host's AdamW
python -m benchmarks.weights tuning-time                                               # on a real GPU
"""

import argparse
import ctypes
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import ckconf
from benchmarks import measuring
from benchmarks.long_context import LLAMA_8B, materialize, qlora, step_of
from benchmarks.publish import ROOT, Results, markdown, rewrite
from ckconf.cards import CARDS
from ckconf.memory import build_optimizer, run_step
from ckconf.runtime import regions
from ckconf.runtime.offload import host
from tests import cuda_stub

GIB = 2**30
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ONE_ROW = "CKCONF_BENCHMARK_ROW"  # is set in the process of one row
_STEPS = 3  # the first learns the order of use, and the first two are checked in full


def flux(device: str) -> nn.Module:
    """FLUX.1's transformer in bf16, with adapters of rank 16 on its attention."""
    import peft
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        model: Any = FluxTransformer2DModel(guidance_embeds=True).to(torch.bfloat16).requires_grad_(False)
    if device != "meta":
        materialize(model, device)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return model.train()


def llama(device: str, layers: int = 32, **sizes: int) -> nn.Module:
    """In bf16, with every weight trained. `sizes` change the 8B's. On a GPU, its weights are zeros."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_8B | {"num_hidden_layers": layers} | sizes, use_cache=False)
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    if device != "meta":
        materialize(model, device)
    return model.requires_grad_(True).train()


def flux_step(device: str) -> ckconf.Step:
    """One image of 1024 x 1024, which is 4,096 patches, and 512 tokens of text."""
    shapes = {
        "hidden_states": (1, 4096, 64),
        "encoder_hidden_states": (1, 512, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "guidance": (1,),
        "img_ids": (4096, 3),
        "txt_ids": (512, 3),
    }
    batch = {name: torch.zeros(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}

    def loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (model(**batch).sample.float() - batch["hidden_states"].float()).square().mean()

    return ckconf.Step(batch, loss, torch.optim.AdamW, autocast=torch.bfloat16)


class Job(NamedTuple):
    model: Callable[[str], nn.Module]
    step: Callable[[str], ckconf.Step]
    follows: str | None  # the built-in that comes before `offload_weights`
    capacity: float = 80 * GIB

    @property
    def policy(self) -> dict[str, Any]:
        return {"defaults": [*filter(None, [self.follows]), "offload_weights"]}


_nf4, _bf16 = partial(qlora, rank=16), partial(qlora, rank=16, in_nf4=False)
MEMORY = {
    "Llama-3.3-70B, QLoRA, 32,768 tokens": Job(
        partial(_nf4, layers=80, **LLAMA_70B),
        partial(step_of, 32768),
        "long_context",
        CARDS["rtx4090"].capacity,
    ),
    "Llama-3.1-8B, QLoRA, 512 tokens": Job(_nf4, partial(step_of, 512), "chunked_loss", 2.5 * GIB),
    "FLUX.1, LoRA, 1024 x 1024": Job(flux, flux_step, None, 8 * GIB),
}
CLOCK = {
    f"{name}, {tokens:,} tokens, `{follows}`": Job(model, partial(step_of, tokens), follows)
    for name, model, tokens, follows in (
        ("nf4", _nf4, 512, "chunked_loss"),
        ("nf4", _nf4, 2048, "chunked_loss"),
        ("nf4", _nf4, 8192, "long_context"),
        ("bf16", _bf16, 2048, "chunked_loss"),
        ("bf16", _bf16, 4096, "chunked_loss"),
        ("bf16", _bf16, 4096, "offload"),
        ("bf16", _bf16, 8192, "chunked_loss"),
    )
}


def memory(job: Job) -> dict[str, Any]:
    """Real steps with AdamW, and the allocator held to the job's capacity. The last is checked for races."""
    from tests.cuda_stub.timeline import Timeline

    guess = ckconf.estimate(job.model("meta"), job.step("cpu"), job.policy, target="rtx4090")
    model, step = job.model("cuda"), job.step("cuda")
    ckconf.apply(model, job.policy)
    (pager,) = {region.pager for region in regions(model) if region.pager is not None}
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(job.capacity / torch.cuda.get_device_properties().total_memory)
    torch.cuda.reset_peak_memory_stats()
    optimizer = build_optimizer(model, step)
    for _ in range(_STEPS - 1):
        run_step(model, step, optimizer)
    with Timeline("rtx4090") as timeline:
        run_step(model, step, optimizer)
    return {
        "capacity": job.capacity,
        "estimated": guess.peak_bytes,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "offloaded": pager.nbytes,
        "pinned": pinned,
        "races": len(timeline.races),
    }


def clock(job: Job) -> dict[str, Any]:
    """Forward and backward as an RTX 4090."""
    from tests.cuda_stub.timeline import Timeline

    model, step = job.model("cuda"), job.step("cuda")
    ckconf.apply(model, job.policy)
    for _ in range(_STEPS - 1):
        run_step(model, step, None)
    with Timeline("rtx4090") as timeline:
        run_step(model, step, None)
    return {
        "seconds": timeline.seconds,
        "kernels": timeline.kernel_seconds,
        "copies": max(timeline.copy_seconds.values()),
        "races": len(timeline.races),
    }


def seconds(job: Job) -> dict[str, float]:
    """On a real GPU: a step of eight layers, with the weights on the device and offloaded."""

    def timed(model: nn.Module, step: ckconf.Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run_step(model, step, None)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    timers = {}
    for label, policy in (("resident", job.follows), ("offloaded", job.policy)):
        ckconf.apply(model := job.model("cuda", layers=8), policy)
        timers[label] = partial(timed, model, job.step("cuda"))
        for _ in range(_STEPS):
            timers[label]()
    return measuring.best_seconds(timers, 3)


class Tuning(NamedTuple):
    """Full fine-tuning in bf16 on 4,096 tokens, with clipping and fused AdamW."""

    layers: int = 32
    words: int = LLAMA_8B["vocab_size"]
    accumulate: int = 1
    updates: bool = True  # else the real steps end with backward, and need no RAM under the stub

    def model(self, device: str) -> nn.Module:
        return llama(device, self.layers, vocab_size=self.words)

    def step(self, device: str) -> ckconf.Step:
        options = {"optimizer": _FUSED, "max_grad_norm": 1.0, "accumulate": self.accumulate}
        return replace(step_of(4096, device), **options)


_FUSED = partial(torch.optim.AdamW, fused=True)
_BOTH = {"defaults": ["chunked_loss", "offload_weights", "offload_optimizer"]}
TUNING = {
    "Llama-3.1-8B, no update": Tuning(updates=False),
    "The same, two batches a step": Tuning(accumulate=2, updates=False),
    "Two of its layers and 16,000 words, updated": Tuning(layers=2, words=16000),
}


def tuning(job: Tuning) -> dict[str, Any]:
    """Real steps under the stub in 10 GiB. The last is checked for races, and is on the virtual clock."""
    from tests.cuda_stub.timeline import Timeline

    guess = ckconf.estimate(job.model("meta"), job.step("cpu"), _BOTH, target="rtx4090", capacity=10 * GIB)
    model, step = job.model("cuda"), job.step("cuda")
    ckconf.apply(model, _BOTH)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(10 * GIB / torch.cuda.get_device_properties().total_memory)
    torch.cuda.reset_peak_memory_stats()
    optimizer = build_optimizer(model, step) if job.updates else None
    for _ in range(_STEPS - 1):
        run_step(model, step, optimizer)
    with Timeline("rtx4090") as timeline:
        run_step(model, step, optimizer)
    stores = {each.store for region in regions(model) for each in (region.host, *region.pagers) if each}
    return {
        "estimated": guess.peak_bytes,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "host": guess.host_bytes,
        "pinned": sum(store.pinned_bytes for store in stores),
        "clock": None
        if job.updates
        else timeline.seconds / max(timeline.kernel_seconds, *timeline.copy_seconds.values()),
        "races": len(timeline.races),
    }


def update(options: dict[str, bool]) -> dict[str, float]:
    """AdamW's step on three of the 8B's matrices, beside torch's fused CPU AdamW on plain tensors.

    The CPU stands in for a GPU. With both keys the step copies nothing, so this is the code that a GPU's
    host runs.
    """
    from tests.offload.stand_ins import StandInLink

    def timer(make: Callable[..., torch.optim.Optimizer], policy: Any) -> Callable[[], float]:
        widths = (14336, 4096, 1024)
        model = nn.ModuleList(nn.Linear(4096, each, bias=False, dtype=torch.bfloat16) for each in widths)
        ckconf.apply(model, policy)
        sum(layer(torch.randn(1, 4096, dtype=torch.bfloat16)).sum() for layer in model).backward()
        (optimizer := make(model.parameters())).step()
        count = sum(each.numel() for each in model.parameters())

        def timed(model: nn.Module = model) -> float:
            start = time.perf_counter()
            optimizer.step()
            return (time.perf_counter() - start) * 1e9 / count

        return timed

    keys = {"match": {"type": "Linear"}, "mode": "none", "offload_weights": "cpu", "offload_optimizer": "cpu"}
    link = StandInLink()
    with mock.patch.object(host, "link_for", lambda device: link):
        timers = {
            "torch": timer(_FUSED, "none"),
            "ckconf": timer(partial(torch.optim.AdamW, **options), {"rules": {"all": keys}}),
        }
        return measuring.best_seconds(timers, 7) | {"threads": torch.get_num_threads()}


def tuning_seconds(job: Tuning) -> dict[str, float]:
    """On a real GPU: forward and backward, and then the update, on the device and offloaded."""
    found: dict[str, float] = {}
    for label, policy in (("resident", "chunked_loss"), ("offloaded", _BOTH)):
        ckconf.apply(model := job.model("cuda"), policy)
        step = job.step("cuda")
        optimizer, times = build_optimizer(model, step), {}

        def mark(phase: str, times: dict[str, float] = times) -> None:
            torch.cuda.synchronize()
            times[phase] = time.perf_counter()

        for _ in range(_STEPS + 2):
            run_step(model, step, optimizer, mark)
            mark("end")
            for key, start, stop in (
                (label, "forward", "optimizer"),
                (f"{label} update", "optimizer", "end"),
            ):
                found[key] = min(times[stop] - times[start], found.get(key, float("inf")))
        del model, optimizer
    return found


def resident_bytes() -> int:
    """Of this process, mapped files included."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def ram(name: str = SMOLLM) -> dict[str, Any]:
    """A pretrained model with LoRA on a CPU: is training the same under `disk`, and how much RAM is freed?"""
    import peft
    from transformers import AutoModelForCausalLM

    def loaded() -> nn.Module:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
        ).train()

    def trained(model: nn.Module) -> list[torch.Tensor]:
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
        for ids in torch.randint(1000, (_STEPS, 1, 16)):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.detach().clone() for each in model.parameters() if each.requires_grad]

    def in_use() -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return resident_bytes()

    model = loaded()
    expected, plain = trained(model), in_use()
    del model
    model = loaded()
    blocks = sum(
        p.nbytes for name, p in model.named_parameters() if ".layers." in name and not p.requires_grad
    )
    ckconf.apply(model, {"rules": {"blocks": {"match": {"role": "block"}, "offload_weights": "disk"}}})
    is_equal = all(map(torch.equal, trained(model), expected))
    return {"blocks": blocks, "freed": plain - in_use(), "bitwise": is_equal}


def _gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f}"


def tables(saved: dict[str, dict[str, Any]]) -> dict[str, str]:
    sizes = ("capacity", "estimated", "allocated", "reserved", "offloaded", "pinned")
    steps = (
        [name, *(_gib(row[key]) for key in sizes), row["races"]] for name, row in saved["memory"].items()
    )
    clocked = (
        [
            name,
            *(f"{row[key]:.2f}" for key in ("kernels", "copies", "seconds")),
            f"{row['seconds'] / max(row['kernels'], row['copies']):.3f}",
            row["races"],
        ]
        for name, row in saved["clock"].items()
    )
    freed = (
        [name, f"{row['blocks'] >> 20} MiB", f"{row['freed'] >> 20} MiB", "yes" if row["bitwise"] else "no"]
        for name, row in saved["ram"].items()
    )
    timed = [
        [name, f"{row['resident']:.3f}", f"{row['offloaded']:.3f}"] for name, row in saved["time"].items()
    ]
    tuned = (
        [
            name,
            *(_gib(row[key]) for key in ("estimated", "allocated", "reserved", "host", "pinned")),
            f"{row['clock']:.3f}" if row["clock"] else "",
            row["races"],
        ]
        for name, row in saved["tuning"].items()
    )
    updated = (
        [
            name,
            f"{row['torch']:.2f}",
            f"{row['ckconf']:.2f}",
            f"{row['ckconf'] / row['torch']:.2f}",
            row["threads"],
        ]
        for name, row in saved["update"].items()
    )
    phases = ("resident", "offloaded", "resident update", "offloaded update")
    tuning_timed = [
        [name, *(f"{row[key]:.3f}" for key in phases)] for name, row in saved["tuning-time"].items()
    ]
    return {
        "tuning": markdown(
            ["job", "estimate", "peak", "reserved", "host", "pinned", "clock", "races"], tuned
        ),
        "update": markdown(["AdamW", "torch's fused", "offloaded", "ratio", "threads"], updated),
        "tuning-time": markdown(["job", *phases], tuning_timed) if tuning_timed else "No GPU has run it yet.",
        "memory": markdown(["job", "capacity", "estimate", "peak", *sizes[3:], "races"], steps),
        "clock": markdown(["job", "kernels", "copies", "both", "over the longer", "races"], clocked),
        "ram": markdown(["model", "the blocks' frozen weights", "RAM freed", "bitwise"], freed),
        "time": markdown(["job", "resident", "offloaded"], timed) if timed else "No GPU has run it yet.",
    }


PARTS: dict[str, tuple[Callable[[Any], Any], dict[str, Any]]] = {
    "memory": (memory, MEMORY),
    "clock": (clock, CLOCK),
    "ram": (ram, {SMOLLM: SMOLLM}),
    "time": (seconds, {name: job for name, job in CLOCK.items() if job.follows == "chunked_loss"}),
    "tuning": (tuning, TUNING),
    "update": (
        update,
        {"`fused=True`": {"fused": True}, "by default": {}, "`foreach=True`": {"foreach": True}},
    ),
    "tuning-time": (tuning_seconds, {"Two layers of the 8B and 16,000 words": Tuning(2, 16000)}),
}


def _settings(job: Job | Tuning) -> dict[str, str]:
    """Unless the host writes to it, pinned memory need take no RAM."""
    is_unwritten = isinstance(job, Job) or not job.updates
    return {_ONE_ROW: "1"} | ({"STUB_PINNED_MIB": "1", "CKCONF_HOST_GIB": "4096"} if is_unwritten else {})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.weights",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rows", nargs="+", type=int, help="of the part's table, from 0")
    parser.add_argument("--output", type=Path, help="put the results here, and leave docs/ alone")
    arguments = parser.parse_args()
    part, (run, jobs) = arguments.part, PARTS[arguments.part]
    if part in ("memory", "clock", "tuning") and not cuda_stub.is_active():
        parser.error(f"{part} runs under tests/cuda_stub/run")
    has_gpu = torch.cuda.is_available() and (arguments.output or not cuda_stub.is_active())
    if part.endswith("time") and not has_gpu:
        parser.error(f"{part} needs a real GPU")
    rows = arguments.rows or range(len(jobs))
    if part in ("memory", "tuning") and not os.environ.get(_ONE_ROW):  # each has pools of its own
        output = ["--output", str(arguments.output)] if arguments.output else []
        for row in rows:
            command = [sys.executable, "-m", __spec__.name, part, "--rows", str(row), *output]
            subprocess.run(command, check=True, env=os.environ | _settings(list(jobs.values())[row]))
        return
    results = Results(arguments.output or ROOT / "benchmarks" / "results")
    for name in [list(jobs)[row] for row in rows]:
        found = run(jobs[name])
        gc.collect()
        saved = {each: {} for each in PARTS} | (results.load("weights") or {})
        merged = saved[part] | {name: found}
        saved[part] = {each: merged[each] for each in jobs if each in merged}
        results.save("weights", f"torch {torch.__version__}", saved)
    print(tables(saved)[part])
    if arguments.output is None:
        rewrite(ROOT / "docs" / "weights.md", tables(saved))


if __name__ == "__main__":
    main()
