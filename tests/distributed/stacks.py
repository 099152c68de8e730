"""A small Llama under each stack, on two ranks whose batches have unequal lengths.

Each process under torchrun runs `-m tests.distributed.stacks DEVICE CASE... DIRECTORY`. A case is written
`stack/policy/option/...`. It is compared with the same stack without a policy, and with the policy alone.
"""

import datetime
import logging
import os
import sys
import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ckconf
from ckconf.devices.gauges import gauge_for
from ckconf.runtime import regions
from tests.distributed.cases import POLICIES, on_blocks
from tests.distributed.launching import on_ranks

STACKS = {"ddp": "DDP", "fsdp2": "FSDP2", "fsdp1": "FSDP1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
OF_MODELS = {
    "lora",
    "bf16",
    "tied",  # the head and the embedding share a weight
    "experts",  # a Mixtral in the Llama's place
    "own_loss",  # computed from the logits, outside the model
    "evaluate",  # between the steps, with gradients off
    "accumulate",  # over two batches
    "side",  # each block keeps a loss of its own, through a layer of its own
    "shared",  # each block is given one layer, which is the model's, as an argument
    "side_only",  # with "side": no other loss
    "uneven",  # rank 0 alone adds a loss of each block's output, which the block keeps
}
OF_STACKS = {
    "direct",  # `loss.backward()` in place of DeepSpeed's `engine.backward(loss)`
    "late",  # the policy is applied to the stack's wrapper
    "checkpointed",  # after `apply`, transformers' own checkpointing is turned on, inside each block's region
    "wrapped",  # torch's non-reentrant checkpoint is around each block's call
    "orig",  # FSDP1's `use_orig_params`
    "keep",  # FSDP keeps weights from forward to backward, and ZeRO-3 has its default thresholds
    "split",  # FSDP2 shards each adapter by itself, as FSDP1 must
}
ROUNDING = ("chunked_loss", "long_context", "reentrant")
VOCABULARY = 1024
# Of each step, by rank. A tile has 512 rows, so the ranks' counts of tiles differ, and some calls fit in one.
LENGTHS = ((600, 40), (90, 530), (30, 70), (1100, 1030))


# Under this, `selective` recomputes products with weights.
POLICIES = POLICIES | {
    "attention_pairs": on_blocks(mode="selective", keep=["attention"], group=2),
}


@dataclass(frozen=True)
class Case:
    stack: str
    policy: str = "plain"
    options: tuple[str, ...] = ()

    @classmethod
    def of(cls, text):
        stack, policy, *options = text.split("/")
        assert stack in STACKS and set(options) <= OF_MODELS | OF_STACKS, text
        return cls(stack, policy, tuple(options))

    def __str__(self):
        return "/".join((self.stack, self.policy, *self.options))

    def __contains__(self, option):
        return option in self.options

    @property
    def plain(self):
        options = tuple(each for each in self.options if each not in ("late", "checkpointed", "wrapped"))
        return replace(self, policy="plain", options=options)

    @property
    def alone(self):
        shared = tuple(each for each in self.options if each not in OF_STACKS)
        return replace(self, stack="alone", options=shared)


def build(case):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 1, "num_hidden_layers": 4}
    sizes |= {"num_key_value_heads": 1, "vocab_size": VOCABULARY, "tie_word_embeddings": "tied" in case}
    kind = transformers.MixtralConfig if "experts" in case else transformers.LlamaConfig
    model = transformers.AutoModelForCausalLM.from_config(kind(use_cache=False, **sizes))
    blocks = list(model.model.layers)
    if "lora" in case:
        targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
        adapters = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    for block in blocks if "side" in case or "uneven" in case else ():
        block.exit = torch.nn.Linear(32, 8) if "side" in case else torch.tanh
        block.__class__ = with_side_loss(type(block))
    if "shared" in case:
        model.model.exit = torch.nn.Linear(32, 32)
        for block in blocks:
            block.__class__ = with_shared_layer(type(block))
            block.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"shared": model.model.exit}), with_kwargs=True
            )
    is_cast = "bf16" in case and not case.stack.startswith("fsdp")
    return model.train().to(torch.bfloat16 if is_cast else torch.float32), blocks


@cache
def with_side_loss(kind):
    def forward(block, *args, **kwargs):
        output = kind.forward(block, *args, **kwargs)
        result = block.exit(output)
        # A mean saves nothing, so backward reaches the layer before it asks for any replay.
        block.side_loss = result.mean() if block.self_attn.layer_idx % 2 else result.square().mean()
        return output

    return type(kind.__name__, (kind,), {"forward": forward})


@cache
def with_shared_layer(kind):
    def forward(block, *args, shared, **kwargs):
        return shared(kind.forward(block, *args, **kwargs)).tanh()

    return type(kind.__name__, (kind,), {"forward": forward})


def adapters_of(model):
    ends = ("_A.default", "_B.default", ".exit")
    return [module for name, module in model.named_modules() if name.endswith(ends)]


class Trainer:
    """No stack. Subclasses have one."""

    def __init__(self, case, model, blocks, device, stack):
        self.model = self.wrap(case, model, blocks, device)
        self.optimizer, self.batches = sgd(self.model), cycle(range(1 + ("accumulate" in case), 0, -1))

    def wrap(self, case, model, blocks, device):
        return model.to(device)

    def backward(self, loss):
        loss.backward()

    def step(self):
        if next(self.batches) == 1:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def trained(self):
        """This rank's share of the trained weights."""
        weights = (each for each in self.model.parameters() if each.requires_grad)
        return [each.to_local() if isinstance(each, DTensor) else each for each in weights]

    def gathered(self):
        """How many elements of the weights this rank has whole, where the stack tells."""
        return 0


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)


class Ddp(Trainer):
    def wrap(self, case, model, blocks, device):
        return torch.nn.parallel.DistributedDataParallel(model.to(device))


class Fsdp2(Trainer):
    def wrap(self, case, model, blocks, device):
        precision = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16 if "bf16" in case else None)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*(adapters_of(model) if "split" in case else ()), *blocks, model.to(device)):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward="keep" not in case)
        return model


class Fsdp1(Trainer):
    def wrap(self, case, model, blocks, device):
        units = [*blocks, *(() if "orig" in case else adapters_of(model))]
        return fsdp.FullyShardedDataParallel(
            model,
            device_id=device,
            auto_wrap_policy=fsdp.wrap.CustomPolicy(units.__contains__),
            use_orig_params="orig" in case,
            sharding_strategy=fsdp.ShardingStrategy["SHARD_GRAD_OP" if "keep" in case else "FULL_SHARD"],
            mixed_precision=fsdp.MixedPrecision(param_dtype=torch.bfloat16) if "bf16" in case else None,
        )


class Zero(Trainer):
    def __init__(self, case, model, blocks, device, stack):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # Small buckets, so that the order in which gradients arrive matters.
        zero = {"stage": int(case.stack[-1]), "reduce_bucket_size": 10_000, "allgather_bucket_size": 100_000}
        if "keep" not in case:
            zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
            zero |= {"stage3_prefetch_bucket_size": 5_000}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        config |= {"zero_allow_untested_optimizer": True, "bf16": {"enabled": "bf16" in case}}
        config |= {"gradient_accumulation_steps": 1 + ("accumulate" in case)}
        stack.enter_context(mock.patch.object(F, "linear", F.linear))  # ZeRO-3 leaves it replaced
        self.model = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
        self.backward = torch.Tensor.backward if "direct" in case else self.model.backward
        self.step = self.model.step
        stack.callback(self.model.destroy)

    def trained(self):
        return [getattr(each, "ds_tensor", each) for each in super().trained()]

    def gathered(self):
        return sum(each.numel() for each in self.model.parameters())


TRAINERS = {"alone": Trainer, "ddp": Ddp, "fsdp2": Fsdp2, "fsdp1": Fsdp1, "zero2": Zero, "zero3": Zero}


def loss_of(case, model, ids):
    loss = main_loss_of(case, model, ids)
    if "side" in case or ("uneven" in case and dist.get_rank() == 0):
        sides = sum(vars(each).get("side_loss", 0) for each in model.modules())
        return sides if "side_only" in case else loss + sides
    return loss


def main_loss_of(case, model, ids):
    if "own_loss" not in case:
        return model(input_ids=ids, labels=ids).loss
    return F.cross_entropy(model(input_ids=ids).logits[0].float(), ids[0])


def run(case, device, scratch, stack):
    model, blocks = build(case)
    apply = partial(ckconf.apply, policy=POLICIES.get(case.policy, case.policy), offload_dir=scratch)
    if case.policy != "plain" and "late" not in case:
        apply(model)
    trainer = TRAINERS[case.stack](case, model, blocks, device, stack)
    if "late" in case:
        apply(trainer.model)
        names = [region.spec.path for region in regions(trainer.model)]
        assert names and not any(name.startswith(("module.", "_fsdp")) for name in names), names
    for block in blocks if "checkpointed" in case else ():
        block.gradient_checkpointing = True
        block._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
    for block in blocks if "wrapped" in case else ():
        block._compiled_call_impl = partial(checkpoint, block._call_impl, use_reentrant=False)

    def weights():
        return torch.cat([each.detach().float().flatten() for each in trainer.trained()]).cpu()

    torch.manual_seed(1 + dist.get_rank())
    before, losses, gauge = weights(), [], gauge_for(device)
    for lengths in LENGTHS:
        ids = torch.randint(VOCABULARY, (1, lengths[dist.get_rank()])).to(device)
        with ExitStack() as measuring:
            if lengths is LENGTHS[-1]:
                measuring.enter_context(gauge.reading(dict))
            trainer.backward(loss := loss_of(case, trainer.model, ids))
        losses.append(loss.item())
        gathered = trainer.gathered()
        trainer.step()
        if "evaluate" in case:
            trainer.model.eval()
            with torch.no_grad():
                losses.append(loss_of(case, trainer.model, ids).item())
            trainer.model.train()
    update = weights() - before
    return {"losses": torch.tensor(losses), "update": update, "peak": max(gauge.levels), "gathered": gathered}


def main(kind, *arguments):
    *names, directory = arguments
    torch.set_num_threads(1)
    os.environ["DS_ACCELERATOR"] = kind
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=datetime.timedelta(seconds=60))
    cases, results = list(map(Case.of, names)), {}
    for case in dict.fromkeys(each for one in cases for each in (one.plain, one.alone.plain, one.alone, one)):
        print(case, file=sys.stderr)  # to tell which one took a process down
        with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
            warnings.simplefilter("always", ckconf.CkconfWarning)
            try:
                result = run(case, device, Path(directory) / "scratch", stack)
            except Exception as error:  # it fails its own tests, and the other cases still run
                frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
                is_beforehand = type(error) is ckconf.CkconfError and "backward" not in frames
                result = {"refusal": str(error)} if is_beforehand else {"error": traceback.format_exc()}
        result["warnings"] = sorted({str(w.message) for w in caught if w.category is ckconf.CkconfWarning})
        results[str(case)] = result
    torch.save(results, Path(directory) / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


@dataclass(frozen=True)
class Outcome:
    """How a case stands to the plain model's, on the worse of the ranks."""

    distance: float  # of the losses or of the weights' change, as a share of their size
    saving: float | None  # the bytes off the peak, over those that the policy takes off alone
    more_gathered: int
    warnings: list[str]  # that the policy does not give alone
    refusal: str | None = None  # that came before the first backward

    @classmethod
    def of(cls, case, ranks):
        if all(refusals := [results[str(case)].get("refusal") for results in ranks]):
            return cls(0.0, None, 0, [], refusals[0])
        distances, savings, gathered, warned = [], [], [], set()
        for results in ranks:
            found = [results[str(each)] for each in (case, case.plain, case.alone, case.alone.plain)]
            for result in found:
                assert "error" not in result, result["error"]
            own, plain, alone, neither = found
            distances += [float((own[k] - plain[k]).norm() / plain[k].norm()) for k in ("losses", "update")]
            if (saved_alone := neither["peak"] - alone["peak"]) > 0.01 * neither["peak"]:
                savings.append((plain["peak"] - own["peak"]) / saved_alone)
            gathered.append(own["gathered"] - plain["gathered"])
            warned |= set(own["warnings"]) - set(alone["warnings"])
        distance = float(torch.tensor(distances).max())  # which, unlike `max`, keeps a NaN
        return cls(distance, min(savings, default=None), max(gathered), sorted(warned))

    def faults(self, case, kind):
        is_bitwise = kind == "cpu" and case.policy not in ROUNDING
        tolerance = 0 if is_bitwise else 0.1 if "bf16" in case else 1e-4
        checks = {
            f"it is {self.distance:.1e} from the plain model": self.distance <= tolerance,
            f"it has {self.saving} of its saving": self.saving is None or self.saving >= 0.95,
            f"{self.more_gathered} more elements stay gathered": self.more_gathered <= 0,
            # The stack shards the weights, and has an offloading of its own.
            f"it is refused: {self.refusal}": not self.refusal or case.policy.startswith("offload_"),
            f"it warns: {self.warnings}": not self.warnings or "split" in case,
        }
        return [fault for fault, passes in checks.items() if not passes]


def launch(kind, cases, directory):
    """Run the cases in one pair of processes, and return a function from a case to its `Outcome`."""
    ranks = on_ranks(2, "tests.distributed.stacks", directory, kind, *map(str, cases))
    return partial(Outcome.of, ranks=ranks)


if __name__ == "__main__":
    main(*sys.argv[1:])
