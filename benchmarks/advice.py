"""Whether the advice for a job that is too large fits when it is pasted. Updates docs/accuracy.md.

python -m benchmarks.advice

Each model is transformers' default config of its family, with no weights. A job is given to `ckconf estimate`
with its card as the budget, and then again with the overrides that the refusal names.
"""

import contextlib
import io
import json
import re
import shlex
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from benchmarks.publish import ROOT, markdown, rewrite
from ckconf.cli import main as command
from ckconf.memory.changes import EXPANDABLE

_LORA = "model.dtype=bf16 model.lora.r=16"
JOBS = [  # family, card, batch, tokens, settings
    ("llama", "rtx4090", 4, 4096, _LORA),
    ("llama", "a100-40gb", 1, 2048, "model.dtype=bf16"),
    ("llama", "t4", 1, 2048, "model.lora.r=16"),
    ("llama", "h100", 1, 131072, _LORA),
    ("mistral", "rtx4090", 1, 32768, _LORA),
    ("mistral", "l4", 8, 2048, f"{_LORA} model.quantize=nf4"),
    ("gemma2", "rtx4090", 2, 8192, _LORA),
    ("gemma2", "h100", 1, 8192, "model.dtype=bf16 model.args.attn_implementation=eager"),
    ("gemma3_text", "t4", 4, 4096, "model.lora.r=8"),
    ("phi3", "rtx4090", 1, 4096, "model.dtype=bf16"),
    ("phi3", "h100", 32, 4096, "model.dtype=bf16"),
    ("gpt2", "t4", 64, 1024, ""),
    ("gpt2", "rtx4090", 512, 1024, "train.precision=bf16"),
    ("opt", "t4", 32, 2048, ""),
    ("gpt_neox", "rtx4090", 1, 2048, _LORA),
    ("gpt_neox", "h100", 4, 2048, "model.dtype=bf16"),
    ("mixtral", "h100", 1, 4096, _LORA),
    ("qwen3_moe", "a100-80gb", 2, 8192, _LORA),
    ("olmo2", "t4", 1, 1048576, _LORA),
    ("bert", "t4", 256, 512, ""),
]


def _estimate(folder: str, settings: dict[str, str]) -> Any:
    job = ["model=hf", f"model.name={folder}", "model.pretrained=false", f"hydra.run.dir={folder}"]
    with contextlib.redirect_stdout(output := io.StringIO()):
        command(["estimate", *job, "format=json", *map("=".join, settings.items())])
    return json.loads(output.getvalue())


def _settings(text: str) -> dict[str, str]:
    return dict(each.split("=", 1) for each in shlex.split(text))


def _outcome(family: str, card: str, batch: int, tokens: int, text: str) -> tuple[str, str]:
    settings = _settings(f"ckpt=none budget={card} data.batch_size={batch} data.seq_len={tokens} {text}")
    with TemporaryDirectory() as folder:
        AutoConfig.for_model(family).save_pretrained(folder)
        if (refusal := _estimate(folder, settings)["error"]) is None:
            return "", "IS NOT TOO LARGE"
        if (advice := re.search(r".*With (.*?) it fits", refusal)) is None:
            return refusal.partition("No change that was tried fits. ")[2], "nothing fits"
        overrides = re.match(r"`(.*?)`|", advice[1])[1] or ""
        overrides += f" allocator={EXPANDABLE}" * (EXPANDABLE in advice[1])
        fits = _estimate(folder, settings | _settings(overrides))["ok"]
    return f"`{overrides.strip()}`", "fits" if fits else "DOES NOT FIT"


def main() -> None:
    rows = []
    for family, card, batch, tokens, text in JOBS:
        job = [family, card, f"{batch} x {tokens:,}", text and f"`{text}`"]
        rows.append([*job, *_outcome(family, card, batch, tokens, text)])
        print(*rows[-1], sep=" | ", flush=True)
    table = markdown(["family", "card", "batch", "settings", "advice", "pasted"], rows)
    rewrite(ROOT / "docs" / "accuracy.md", {"advice": table})


if __name__ == "__main__":
    main()
