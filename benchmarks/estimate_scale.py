"""Time `ckconf estimate` on a 70B Llama that has only a config.json, and update docs/accuracy.md."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
_SETTINGS = (
    "model=hf model.pretrained=false model.dtype=bfloat16 data.batch_size=1 data.seq_len=8192 target=cuda"
)


def run_command(layers: int, *overrides: str) -> tuple[dict, float, int]:
    """What the command prints, with its processor time from start to exit and its largest resident set."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": layers}))
        output = Path(folder, "output.json")
        settings = [*_SETTINGS.split(), f"model.name={folder}", f"hydra.run.dir={folder}", "format=json"]
        command = [sys.executable, "-m", "ckconf", "estimate", "ckpt=full", *settings, *overrides]
        to_file = (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT, 0o600)
        _, status, usage = os.wait4(
            os.posix_spawn(sys.executable, command, os.environ, file_actions=[to_file]), 0
        )
        if status:
            raise RuntimeError(f"{' '.join(command)} failed")
        return json.loads(output.read_text()), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def model_and_step(layers: int = 80) -> tuple[Any, Any]:
    """The command's, on the meta device."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import ckconf
    from benchmarks.models import language_loss, token_batch

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_70B | {"num_hidden_layers": layers}, use_cache=False))
    return model.to(torch.bfloat16), ckconf.Step(token_batch(1, 8192), language_loss, torch.optim.AdamW)


def call_seconds(layers: int) -> float:
    """The processor time of one `ckconf.estimate` of the same step."""
    import ckconf

    model, step = model_and_step(layers)
    start = time.process_time()
    ckconf.estimate(model, step, "full", target="cuda")
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate_scale", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    # The commands run before torch is imported here: a child's resident set starts from its parent's.
    runs = {layers: run_command(layers) for layers in parser.parse_args().layers}
    from benchmarks.publish import ROOT, markdown, rewrite

    call_seconds(1)  # works out each op once, which would otherwise flatter the ratios
    rows = (
        [layers, f"{seconds:.1f} s", f"{resident / 2**30:.2f} GiB", f"{call_seconds(layers):.2f} s"]
        for layers, (_, seconds, resident) in runs.items()
    )
    table = markdown(["layers", "the command", "its RAM", "one `estimate` call"], rows)
    print(table)
    rewrite(ROOT / "docs" / "accuracy.md", {"scale": table})


if __name__ == "__main__":
    main()
