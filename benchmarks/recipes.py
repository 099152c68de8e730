"""The peers' ways to save memory, each given the help that an expert would give it.

A recipe changes a workload's model in place, so hand it a `twin`.
"""

import copy
import itertools
import math
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import CheckpointPolicy

import ckconf
from benchmarks.models import Batch, Workload

Recipe = Callable[[Workload], Workload]

aten = torch.ops.aten
# Convolutions are a convolutional network's matmuls. With dropout, attention on a CPU is two `bmm`s.
_MATMULS = {aten.mm.default, aten.addmm.default, aten.convolution.default}
_ATTENTION = {aten.bmm.default, aten._scaled_dot_product_flash_attention_for_cpu.default}


class NotApplicable(Exception):
    """The recipe cannot be used on this model."""


def twin(workload: Workload) -> Workload:
    """Modules and gradients of its own over the same weights and batch, so that many fit in one process."""
    shared = {id(each): nn.Parameter(each, each.requires_grad) for each in workload.model.parameters()}
    model, blocks = copy.deepcopy((workload.model, workload.blocks), shared)
    return replace(workload, model=model, blocks=blocks)


def plain(workload: Workload) -> Workload:
    return workload


def policy(source: Any) -> Recipe:
    """ckconf, with whatever `load_policy` takes."""

    def recipe(workload: Workload) -> Workload:
        ckconf.apply(workload.model, source)
        return workload

    return recipe


def policy_on_blocks(**keys: Any) -> Recipe:
    """ckconf, with one rule for every block."""
    return policy({"rules": {"blocks": {"match": {"role": "block"}, **keys}}})


def first_blocks(count: int) -> Recipe:
    """The first blocks recomputed whole, as in Megatron-LM and llm-foundry."""
    return lambda workload: _checkpoint(workload, workload.blocks[:count])


def first_share(share: float) -> Recipe:
    return lambda workload: first_blocks(math.ceil(share * len(workload.blocks)))(workload)


def every_block(workload: Workload) -> Workload:
    return _checkpoint(workload, workload.blocks)


def keep_matmuls(workload: Workload) -> Workload:
    """PyTorch's selective recipe."""
    return _checkpoint(workload, workload.blocks, context_fn=partial(_keeping_matmuls, every=1))


def per_op(workload: Workload) -> Workload:
    """torchtitan's: attention and each second matmul are kept."""
    return _checkpoint(workload, workload.blocks, context_fn=partial(_keeping_matmuls, every=2))


def _keeping_matmuls(every: int) -> Any:
    counts = {False: itertools.count(), True: itertools.count()}

    def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = op in _ATTENTION or (op in _MATMULS and next(counts[context.is_recompute]) % every == 0)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return torch_checkpoint.create_selective_checkpoint_contexts(decide)


def _checkpoint(workload: Workload, blocks: list[nn.Module], **options: Any) -> Workload:
    for block in blocks:
        block.forward = partial(torch_checkpoint.checkpoint, block.forward, use_reentrant=False, **options)
        block.register_forward_pre_hook(_copy_lists)
    return workload


def _copy_lists(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """DenseNet appends to the list that it has passed to a layer."""
    return tuple(list(arg) if isinstance(arg, list) else arg for arg in args)


def fairscale(workload: Workload) -> Workload:
    from fairscale.nn import checkpoint_wrapper

    for block in workload.blocks:
        block.forward = partial(_with_lists_spread, checkpoint_wrapper(_Gathering(block.forward, block)))
    return workload


class _Gathering(nn.Module):
    """fairscale passes gradients to top-level tensors only, so a list goes through it spread out."""

    def __init__(self, forward: Callable[..., Any], block: nn.Module) -> None:
        super().__init__()
        self.block = block  # for fairscale to find its BatchNorms
        self._forward = forward

    def forward(self, gather: bool, *args: Any, **kwargs: Any) -> Any:
        return self._forward(list(args), **kwargs) if gather else self._forward(*args, **kwargs)


def _with_lists_spread(wrapped: nn.Module, *args: Any, **kwargs: Any) -> Any:
    gather = len(args) == 1 and isinstance(args[0], list)
    return wrapped(gather, *(args[0] if gather else args), **kwargs)


def sequential(workload: Workload) -> Workload:
    """`checkpoint_sequential`, with each stack of n blocks in sqrt(n) segments."""
    stacks = [
        module
        for module in workload.model.modules()
        if isinstance(module, nn.Sequential) and len(module) and set(module) <= set(workload.blocks)
    ]
    if not stacks:
        raise NotApplicable("its blocks are not in a Sequential")
    for stack in stacks:
        segments = math.ceil(math.sqrt(len(stack)))
        stack.forward = partial(  # type: ignore[method-assign]
            torch_checkpoint.checkpoint_sequential, list(stack), segments, use_reentrant=False
        )
    return workload


def compiled(budget: float) -> Recipe:
    """`torch.compile` with `activation_memory_budget`. It also fuses kernels, which no other recipe does."""

    def recipe(workload: Workload) -> Workload:
        def loss(model: Any, batch: Batch) -> Tensor:
            with torch._functorch.config.patch(activation_memory_budget=budget):
                return workload.loss(model, batch)

        workload.model.compile()
        return replace(workload, loss=loss)

    return recipe


def compiled_blocks(budget: float) -> Recipe:
    """Likewise block by block, with one compilation for like blocks. It draws other random numbers."""

    # A backend of its own, or the compiler would give it the graphs of another budget.
    def backend(graph: Any, examples: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx

        with torch._functorch.config.patch(activation_memory_budget=budget):
            return compile_fx(graph, examples)

    def recipe(workload: Workload) -> Workload:
        torch._dynamo.config.recompile_limit = 256  # blocks of one class may have many widths
        for block in workload.blocks:
            block.forward = torch.compile(block.forward, backend=backend, dynamic=False)
        return workload

    return recipe


def synchronous_disk(workload: Workload) -> Workload:
    """Each storage that a block saves is written at once, and read when backward asks for it."""
    parameters = {parameter.untyped_storage() for parameter in workload.model.parameters()}
    written: weakref.WeakKeyDictionary[torch.UntypedStorage, _Written] = weakref.WeakKeyDictionary()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        tensor, storage = tensor.detach(), tensor.untyped_storage()
        if storage in parameters:
            return lambda: tensor
        if storage not in written:
            written[storage] = _Written(storage)
        return partial(
            written[storage].read, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return hooked(workload, torch.autograd.graph.saved_tensors_hooks(pack, lambda read: read()))


def hooked(workload: Workload, hooks: torch.autograd.graph.saved_tensors_hooks) -> Workload:
    """Saved-tensor hooks around the blocks alone, which is what a policy on blocks covers."""
    for block in workload.blocks:
        block.register_forward_pre_hook(lambda *_: hooks.__enter__())
        block.register_forward_hook(lambda *_: hooks.__exit__())
    return workload


class _Written:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the graph lives
        self._nbytes = self._file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        self._loaded: Tensor | None = None

    def __del__(self) -> None:
        self._file.close()

    def read(self, dtype: torch.dtype, offset: int, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        if self._loaded is None:
            self._loaded = torch.empty(self._nbytes, dtype=torch.uint8)
            self._file.seek(0)
            self._file.readinto(self._loaded.numpy())
        return self._loaded.view(dtype).as_strided(shape, strides, offset)
