"""Time `ckconf estimate` on a 70B Llama that has only a config.json, and update docs/memory.md."""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate_scale", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80, 800])
    # All runs come before torch is imported here: a child's resident set starts from its parent's.
    runs = {layers: run_command(layers) for layers in parser.parse_args().layers}
    from benchmarks.publish import ROOT, markdown, rewrite

    rows = (
        [layers, f"{seconds:.1f} s", f"{rss / 2**30:.2f} GiB"] for layers, (_, seconds, rss) in runs.items()
    )
    table = markdown(["layers", "processor time", "RAM"], rows)
    print(table)
    rewrite(ROOT / "docs" / "memory.md", {"scale": table})


if __name__ == "__main__":
    main()
