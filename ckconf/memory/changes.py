"""The changes that may make a step fit, from the mildest on, named as the command line names them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ckconf.devices.local import has_expandable_segments
from ckconf.errors import CkconfError
from ckconf.memory.batch_size import batch_size_of
from ckconf.memory.results import Estimate
from ckconf.memory.state import Holdings
from ckconf.memory.step import Step
from ckconf.memory.tiling_advice import leaner_attention
from ckconf.memory.tracing.copier import Copier
from ckconf.memory.tracing.quantized import is_quantized
from ckconf.policy.schema import WEIGHT_KEYS

Settings = Mapping[str, Any]
Rebuild = Callable[[Settings], tuple[nn.Module, Step]]  # raises `CkconfError` for a setting that it has not

EXPANDABLE = "expandable_segments:True"
DEFAULTS = "ckpt.defaults"
ATTENTION = "model.args.attn_implementation"


@dataclass(frozen=True)
class Change:
    """A later change of the same first setting takes the place of an earlier one."""

    words: str
    settings: Settings

    @property
    def key(self) -> str:
        return next(iter(self.settings))

    @property
    def is_of_the_policy(self) -> bool:
        return self.key in ("ckpt", DEFAULTS)


def changes_for(model: nn.Module, step: Step, now: Estimate, room: int) -> Iterator[Change]:
    """Those that could help a step whose estimate, with the changes so far, is `now`."""
    fixed = now.fixed_bytes
    weights = list(model.parameters())
    trained = sum(each.nbytes for each in weights if each.requires_grad)
    is_wide = 2 * sum(each.nbytes for each in weights if each.dtype == torch.float32) > sum(
        each.nbytes for each in weights
    )
    is_adam = now.by_kind.get("optimizer state", 0) >= 2 * trained
    can_expand = has_expandable_segments() and now.reservation and not now.reservation.settings.expandable
    if can_expand and now.peak_bytes < room:
        yield Change(f"PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}", {"allocator": EXPANDABLE})
    if is_adam and now.peak_phase == "optimizer":
        yield Change("a fused optimizer (fused=True)", {"train.optimizer": "adamw_fused"})
    if fixed < room and now.peak_phase != "optimizer":
        if kernel := leaner_attention(model):
            yield Change(f'attn_implementation="{kernel}"', {ATTENTION: kernel})
        yield from (Change(f"the policy `{name}`", {"ckpt": name}) for name in ("full", "chunked_loss"))
        if change := _smaller_batch(step, (room - fixed) / max(now.peak_bytes - fixed, 1)):
            yield change
        yield Change("the policy `long_context`", {"ckpt": "long_context"})
        words = "the policy `long_context`, with `mode: full` on its rule `attention`"
        yield Change(words, {"ckpt": "long_context", "ckpt.rules.attention.mode": "full"})
        if is_wide and step.autocast is None:
            yield Change("bfloat16 autocast", {"train.precision": "bf16"})
    yield from _offloading(now, 2 * trained < sum(each.nbytes for each in weights))
    # From here on, the model learns otherwise.
    if is_adam and find_spec("bitsandbytes"):
        yield Change("bitsandbytes' AdamW8bit", {"train.optimizer": "adamw_8bit"})
    if is_wide:
        yield Change("weights in bfloat16", {"model.dtype": "bf16"})
    if trained > 0.2 * sum(each.nbytes for each in weights):
        yield Change("LoRA of rank 16", {"model.lora.r": 16})
    if not any(map(is_quantized, weights)):
        yield Change("frozen weights in nf4", {"model.quantize": "nf4"})


def _offloading(now: Estimate, is_mostly_frozen: bool) -> Iterator[Change]:
    """The built-ins that take weights and optimizer state off the device. They follow any other policy."""
    if now.device == "cpu":
        stores = {f"ckpt.rules.{rule}.offload_weights": "disk" for rule in ("blocks", "embedding", "head")}
        words = "`offload_weights` added to the policy's `defaults`, with `disk` on its three rules"
        yield from [Change(words, {DEFAULTS: "[offload_weights]"} | stores)] * is_mostly_frozen
        return
    for names in ("offload_weights" if is_mostly_frozen else "offload_optimizer", ",".join(WEIGHT_KEYS)):
        words = f"`{names.replace(',', '` and `')}` added to the policy's `defaults`"
        yield Change(words, {DEFAULTS: f"[{names}]"})


def _smaller_batch(step: Step, share: float) -> Change | None:
    """The same examples a step, in the fewest equal batches of at most that share."""
    given = batch_size_of(step.batch) or 1
    size = max(each for each in range(1, max(min(int(given * share), given // 2), 1) + 1) if not given % each)
    settings = {"data.batch_size": size, "train.accumulate": step.accumulate * given // size}
    # In words only the factor: a trainer need not say how many batches it has, and DPO doubles their rows.
    words = f"1/{given // size} of the batch size at {given // size} times the accumulation"
    return Change(words, settings) if given > 1 else None


def changed_step(model: nn.Module, step: Step, settings: Settings) -> tuple[nn.Module, Step]:
    """A `Rebuild` for a model that cannot be built again, so that only its step can change."""
    for key, value in settings.items():
        if key == "data.batch_size":
            cut = partial(_first_rows, batch_size_of(step.batch), value)
            whole = nn.Module()  # a trainer may put all of a step's batches on the device at once
            for place, tensor in enumerate(Holdings(step.batch).tensors):
                whole.register_buffer(f"batch_{place}", tensor.detach())
            step = replace(
                step, batch=Copier(cut)(step.batch, whole=step.batch), others=[*step.others, whole]
            )
        elif key == "train.accumulate":
            step = replace(step, accumulate=value)
        elif key == "train.precision":
            step = replace(step, autocast=torch.bfloat16)
        elif key == "train.optimizer" and value == "adamw_fused":
            step = replace(step, optimizer=partial(_fused, step.optimizer))
        elif key == "train.optimizer":
            step = replace(step, optimizer=import_module("bitsandbytes").optim.AdamW8bit)
        elif key == ATTENTION:
            step = replace(step, loss=partial(_with_attention, model, value, step.loss))
        else:
            raise CkconfError(f"{key} needs another model.")
    return model, step


def _fused(build: Any, parameters: Any) -> list[Optimizer]:
    """The step's own optimizers, with all their other settings."""
    made = build(parameters)
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    for group in (group for each in optimizers for group in each.param_groups if "fused" in group):
        group.update(fused=True, foreach=None)
    return optimizers


def _first_rows(given: int | None, size: int, tensor: Tensor) -> Tensor:
    return tensor.detach()[:size] if tensor.dim() and len(tensor) == given else tensor


def _with_attention(root: nn.Module, kernel: str, loss: Callable[..., Any], model: Any, batch: Any) -> Any:
    """In a trace, `root` is the copy."""
    outermost: Any = next(each for each in root.modules() if hasattr(type(each), "set_attn_implementation"))
    outermost.set_attn_implementation(kernel)
    return loss(model, batch)
