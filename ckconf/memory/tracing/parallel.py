"""Distributes a fake model with torch's own code. This process is rank 0, and no collective runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckconf._torch.autograd import after_backward
from ckconf._torch.sharding import (
    FsdpCall,
    communication_hooks,
    compressed_dtype,
    fake_world,
    fsdp_marks_undone,
    fsdp_modules,
    offloads_to_host,
)
from ckconf.errors import CkconfError
from ckconf.memory.sharding import Objective, shard_blocks
from ckconf.memory.state import Holdings, dense_parts
from ckconf.memory.step import Step
from ckconf.memory.tracing.patches import moves_ignored
from ckconf.memory.tracing.shape_tensor import info_of
from ckconf.memory.tracing.tracer import Tracer
from ckconf.runtime.residency.offloaded import Offloaded

Parallel = str | Callable[[Any], Any] | None


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    kind: str | None = None  # "ddp", "fsdp" or "tp", or several of them joined by "+"
    world_size: int = 1


def world_size_of(model: nn.Module, world_size: int) -> int:
    """The number that was asked for, or else that of the ranks over which the model is spread."""
    if type(world_size) is not int or world_size < 1:
        raise CkconfError(f"world_size must be a whole number from 1 up, not {world_size!r}.")
    return world_size if world_size > 1 else _ranks_of(model)


class Distribution:
    """What `parallel` and `world_size` ask of a model. One that is already spread speaks for itself."""

    def __init__(self, model: nn.Module, parallel: Parallel, world_size: int) -> None:
        self.world_size = world_size_of(model, world_size)
        self._model, self._calls = model, FsdpCall.all_in(model)
        self._placements: list[dict[Any, Any]] = []
        self._function = parallel if callable(parallel) else None
        self._asked = None if parallel is None or callable(parallel) else str(parallel).strip().lower()
        if self._asked not in (None, "ddp", "fsdp"):
            raise CkconfError(f"parallel: '{parallel}' is not one of ddp, fsdp, or a function of the model.")
        self._found, self._ranks = _kinds_in(model), _ranks_of(model)
        if self._found and (self._function or self._asked not in (None, *self._found)):
            raise CkconfError(
                f"parallel: the model is already wrapped for {'+'.join(self._found)}, not "
                f"{self._asked or 'for this function'}. Leave parallel out, or pass the plain model."
            )
        if "tp" in self._found and self.world_size != self._ranks:
            raise CkconfError(
                f"world_size: the model is already split over {self._ranks} ranks by tensor parallelism. "
                f"For {world_size}, pass the plain model and parallel=function."
            )
        if parallel is None and not self._found and world_size > 1:
            raise CkconfError(
                f"world_size is {world_size}, so say how the ranks share the work: parallel=ddp or fsdp."
            )

    def unshard(self, copy_of: Callable[[Any], Any], stack: ExitStack) -> None:
        """FSDP's state is tied to real ranks, so a sharded model's copy is made whole, to shard afresh."""
        if self._calls or self._function or self._asked == "fsdp":
            stack.enter_context(fsdp_marks_undone(self._model))
        self._placements = [call.undo() for call in self._calls]
        for module in self._model.modules() if self._calls else ():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, copy_of(weight))

    def apply(self, tracer: Tracer, step: Step, stack: ExitStack) -> tuple[nn.Module, Parallelism]:
        """Spreads the model, once this and the model are copies. Returns what the step is to run on."""
        root = self._model
        if self._calls:
            self._shard_as_before(tracer.device, stack)
        elif self._function or self._asked == "fsdp":
            stack.enter_context(fake_world(self.world_size, tracer.device))
            root = self._called(self._function or partial(_fully_sharded, step, self.world_size), stack)
        kinds = _kinds_in(root) or [self._asked or "custom"][: bool(self._asked or self._function)]
        for module in root.modules():
            if isinstance(module, DistributedDataParallel | nn.DataParallel):
                module.forward = module.module.__call__  # type: ignore[method-assign]
            if isinstance(module, DistributedDataParallel):
                _book_buckets(tracer, module, as_views=module.gradient_as_bucket_view)
                for hook in communication_hooks(module):
                    _book_hook(tracer, module, hook)
        if self._asked == "ddp" and not self._found:
            _book_buckets(tracer, root, as_views=False)
        if tracer.stands_in and any(map(offloads_to_host, fsdp_modules(root))):
            tracer.assume("the shards, gradients and state that FSDP offloads are counted on the device")
        tracer.meta_is_device &= "tp" not in kinds  # DTensor uses that device for shapes
        return root, Parallelism(kind="+".join(kinds) or None, world_size=self.world_size)

    def _called(self, function: Callable[[Any], Any], stack: ExitStack) -> nn.Module:
        try:
            with moves_ignored():
                result = function(self._model)
                if isinstance(result, AbstractContextManager):  # context parallelism lasts for the step
                    result = stack.enter_context(result)
        except CkconfError:
            raise
        except Exception as error:
            name = self._asked or getattr(getattr(function, "func", function), "__name__", "the function")
            raise CkconfError(
                f"parallel: {name} failed on a stand-in for the model, as rank 0 of {self.world_size} "
                f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})."
            ) from error
        return result if isinstance(result, nn.Module) else self._model

    def _shard_as_before(self, device: torch.device, stack: ExitStack) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        mesh = next((call.mesh for call in self._calls if call.mesh is not None), None)
        is_other = mesh is None or mesh.device_type != device.type or self.world_size != self._ranks
        if is_other:
            stack.enter_context(fake_world(self.world_size, device))
            shards = self.world_size if mesh is None or mesh.ndim == 1 else mesh.size(-1)
            if self.world_size % shards:
                raise CkconfError(
                    f"world_size: {self.world_size} is no multiple of the model's {shards} shards."
                )
            shape = (shards,) if shards == self.world_size else (self.world_size // shards, shards)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        managed: set[Tensor] = set()
        for call, placements in zip(self._calls, self._placements, strict=True):
            call.repeat(mesh if is_other or call.mesh is None else call.mesh, placements, managed)
        for call in self._calls:
            call.repeat_prefetching()


def _fully_sharded(step: Step, world_size: int, model: nn.Module) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh

    root = model if _begins_at_the_root(model, step) else Objective(model, step.loss)
    shard_blocks(root, init_device_mesh("cpu", (world_size,)))
    return root


class _Called(BaseException):
    """Ends a forward at the first module that it calls."""


def _begins_at_the_root(model: nn.Module, step: Step) -> bool:
    """FSDP gathers the root's weights when it is called, and a loss may call its parts or methods instead."""
    called = []

    def stop(module: nn.Module, args: Any) -> None:
        called.append(module)
        raise _Called

    with ExitStack() as stack, suppress(_Called):
        stack.callback(Holdings(step.batch).put_back)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # takes no hooks
                stack.enter_context(module.register_forward_pre_hook(stop, prepend=True))
        step.loss(model, step.batch)
    return called == [model]


def _split_weights(model: nn.Module) -> list[Any]:
    return [weight for weight in model.parameters() if hasattr(weight, "device_mesh")]


def _kinds_in(model: nn.Module) -> list[str]:
    data_axes = max((call.mesh.ndim for call in FsdpCall.all_in(model) if call.mesh is not None), default=0)
    present = {
        "ddp": any(isinstance(module, DistributedDataParallel) for module in model.modules()),
        "fsdp": bool(fsdp_modules(model)),
        "tp": any(weight.device_mesh.ndim > data_axes for weight in _split_weights(model)),
    }
    return [kind for kind, found in present.items() if found]


def _ranks_of(model: nn.Module) -> int:
    replicas = [
        each.process_group.size() for each in model.modules() if isinstance(each, DistributedDataParallel)
    ]
    splits = [weight.device_mesh.size() for weight in _split_weights(model)]
    return max(replicas, default=1) * max(splits, default=1)


def step_on_local_shards(optimizer: torch.optim.Optimizer, tracer: Tracer) -> None:
    """Adafactor and bitsandbytes' optimizers fail on DTensors. This gives them the plain shards."""
    if not isinstance(optimizer, torch.optim.Adafactor) and not type(optimizer).__module__.startswith(
        "bitsandbytes"
    ):
        return
    shards: dict[Tensor, Any] = {}
    for group in optimizer.param_groups:
        for index, weight in enumerate(group["params"]):
            if hasattr(weight, "device_mesh"):
                group["params"][index] = shard = weight.detach().to_local()
                shards[shard] = weight

    def lend_gradients(lends: bool, *_: Any) -> None:
        for shard, weight in shards.items():
            shard.grad = weight.grad.to_local() if lends and weight.grad is not None else None

    if shards:
        optimizer.register_step_pre_hook(partial(lend_gradients, True))
        optimizer.register_step_post_hook(partial(lend_gradients, False))
        tracer.assume(
            f"{type(optimizer).__name__} steps on plain shards, though it fails on torch's DTensors"
        )


def _book_buckets(tracer: Tracer, model: nn.Module, *, as_views: bool) -> None:
    """DDP's reducer is C++ that reads real memory. It holds buckets as large as all the gradients."""

    def move_to_bucket(parameter: Tensor) -> None:
        gradient = parameter.grad
        if (data := gradient.part.data if isinstance(gradient, Offloaded) else gradient) is not None:
            tracer.ledger.release(info_of(data).allocation)

    for parameter in model.parameters():
        if parameter.requires_grad:
            part = next(dense_parts([parameter]))
            weight = info_of(part).allocation
            tracer.ledger.allocate(part.nbytes, "communication", weight.module, weight.device)
            if as_views:
                parameter.register_post_accumulate_grad_hook(move_to_bucket)


def _book_hook(tracer: Tracer, model: nn.Module, hook: Any) -> None:
    """A communication hook's copy of a gradient lasts until backward ends, as it does on a slow link."""
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    if hook in (default_hooks.allreduce_hook, debugging_hooks.noop_hook):
        return
    # A wrapper compresses too, but the hook inside it may keep more.
    dtype = compressed_dtype(hook) if hook in vars(default_hooks).values() else None
    if dtype is None:
        tracer.assume(
            f"DDP's hook {getattr(hook, '__name__', hook)}, which is not traced, keeps at most one copy of "
            "the gradients and makes two more in backward: `measure` gives the real figure"
        )

    def book(size: int, part: Tensor) -> Any:
        weight = info_of(part).allocation
        return tracer.ledger.allocate(size, "communication", weight.module, weight.device)

    def send(parameter: Tensor) -> None:
        part = next(dense_parts([parameter]))
        copy = book(2 * part.nbytes if dtype is None else part.numel() * dtype.itemsize, part)
        tracer.ledger.clock += 1  # no op follows the last gradient
        after_backward(partial(tracer.ledger.release, copy))

    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.register_post_accumulate_grad_hook(send)
            if dtype is None:
                part = next(dense_parts([parameter]))
                book(part.nbytes, part)
