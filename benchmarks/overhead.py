"""Python's cost: what each mode adds to a step whose arithmetic takes no time.

    python -m benchmarks.overhead [--steps 200] [--autocast]
    STUB_PINNED_MIB=1 tests/cuda_stub/run python -m benchmarks.overhead --wide

The model is a Llama of 12 layers and width 32, on 64 tokens. With `--wide` it is four layers of Llama-3.1-8B
with LoRA on 2,048 tokens, under the stub, which runs no kernels. In each round, every candidate takes one
step, timed in CPU time. A figure is the rounds' median of the time added, over what torch's checkpoint adds.
"""

import argparse
import random
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import recipes
from benchmarks.long_context import qlora
from benchmarks.models import Workload, language_loss, token_batch

_WARM_UP = 9  # past the checked steps, which come at powers of two

CANDIDATES = {
    "plain": recipes.plain,
    "torch.utils.checkpoint": recipes.every_block,
    "full": recipes.policy("full"),
    "selective": recipes.policy("selective"),
}


def tiny_llama() -> Workload:
    config = LlamaConfig(
        num_hidden_layers=12,
        hidden_size=32,
        intermediate_size=88,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=128,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    return Workload(model, token_batch(1, 64, 128), language_loss, list(model.model.layers))


def wide_llama() -> Workload:
    model = qlora("cuda", 4, rank=16, in_nf4=False)
    batch = {name: each.cuda() for name, each in token_batch(1, 2048).items()}
    return Workload(
        model, batch, language_loss, list(model.get_submodule("base_model.model.model.layers").children())
    )


def step_seconds(workload: Workload, autocast: bool) -> float:
    workload.model.zero_grad()
    start = time.process_time()
    with torch.autocast(workload.batch["labels"].device.type, torch.bfloat16, autocast):
        loss = workload.loss(workload.model, workload.batch)
    loss.backward()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--wide", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    workload, orders = wide_llama() if options.wide else tiny_llama(), random.Random(0)
    candidates = CANDIDATES | ({"long_context": recipes.policy("long_context")} if options.wide else {})
    workloads = [(name, recipe(recipes.twin(workload))) for name, recipe in candidates.items()]
    rounds = [
        {
            name: step_seconds(each, options.autocast)
            for name, each in orders.sample(workloads, len(workloads))
        }
        for _ in range(_WARM_UP + options.steps)
    ][_WARM_UP:]
    for name in candidates:
        seconds = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(
            (each[name] - each["plain"]) / (each["torch.utils.checkpoint"] - each["plain"]) for each in rounds
        )
        print(f"{name:24}{seconds * 1e3:7.1f} ms{ratio:7.2f}")


if __name__ == "__main__":
    main()
