"""A fake model: the user's own modules, for a while with shape tensors in place of their tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import nn

from ckconf._torch.compiler import compiled_code_run_eagerly
from ckconf._torch.estimating import inner_tensors, mark_as_parameter, with_inner_tensors
from ckconf._torch.stand_ins import prepare_jagged_tensors
from ckconf.devices.target import target_for
from ckconf.errors import CkconfError
from ckconf.memory.sharding import through_objective
from ckconf.memory.state import Holdings, dense_parts, random_state_kept, storage_bytes_in_use
from ckconf.memory.step import Step, build_optimizer, device_of
from ckconf.memory.tracing.collectives import storages_resizable
from ckconf.memory.tracing.cuda import attention_of, cuda_dispatch
from ckconf.memory.tracing.flex import flex_attention_traced
from ckconf.memory.tracing.ledger import Kind
from ckconf.memory.tracing.module_tracker import OUTSIDE, ROOT, raised_in
from ckconf.memory.tracing.packed import packed_sequences_traced
from ckconf.memory.tracing.parallel import Distribution, Parallel, Parallelism, step_on_local_shards
from ckconf.memory.tracing.quantized import as_loaded
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.special_ops import handler_for
from ckconf.memory.tracing.tracer import Tracer
from ckconf.memory.tracing.triton_kernels import launches_skipped
from ckconf.memory.tracing.values import UnknownValueError
from ckconf.memory.trial import Trial
from ckconf.runtime.offload import standing_in_for_cuda
from ckconf.transform import canonical_names

BATCH = "(batch)"
OTHERS = "(other models)"

_AS_EAGER = (
    "compiled code runs as in eager mode. `torch.compile` fuses ops and chooses what to save, so the real "
    "peak may be far from this one: check it with ckconf.measure"
)
_LARGEST_KNOWN_PARAMETER = 16  # elements: a temperature or a gate may steer the forward


@dataclass(frozen=True)
class FakeModel:
    model: nn.Module
    step: Step  # with shape tensors for its batch
    tracer: Tracer
    paths: dict[nn.Module, str]
    parallelism: Parallelism
    root: nn.Module  # what the step runs on: the model, or a parallel wrapper around it

    def build_optimizer(self) -> torch.optim.Optimizer | None:
        return build_optimizer(self.model, self.step, self._prepare)

    def _prepare(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        if not all(
            isinstance(part, ShapeTensor) for group in groups for part in dense_parts(group["params"])
        ):
            raise CkconfError(
                "Step: optimizer must build a new optimizer from the parameters that it is given, "
                "or from the model's as they are when it is called."
            )
        for group in groups:
            if group.get("capturable") and self.tracer.stands_in:
                group["capturable"] = False  # it checks the device, and moves only the step counts there
            if (
                self.tracer.target.kind == "cuda"
                and group.get("foreach", False) is None
                and not group.get("fused")
                and not isinstance(optimizer, torch.optim.Adafactor)
            ):
                group["foreach"] = True  # torch's default there
        if getattr(optimizer, "is_paged", False):  # bitsandbytes would allocate past torch
            optimizer.is_paged = False  # type: ignore[attr-defined]
            self.tracer.assume("a paged optimizer's state is all on the device")
        step_on_local_shards(optimizer, self.tracer)


@contextmanager
def fake_model(
    model: nn.Module,
    step: Step,
    *,
    target: str | None = None,
    world_size: int = 1,
    parallel: Parallel = None,
    capacity: int | str | None = None,
    allocator: str | None = None,
) -> Iterator[FakeModel]:
    """Inside the block, ops allocate nothing and are booked with `fake.tracer`.

    On exit the model, the batch and the random state are as they were. Wrappers put on inside the block
    must come off inside it. A failure becomes a `CkconfError` that names the module.
    """
    distribution = Distribution(model, parallel, world_size)
    real_device = device_of(model, step.batch)
    # Only a real GPU runs backward on CUDA shape tensors.
    device = real_device if real_device.type == "cuda" else torch.device("cpu")
    tracer = Tracer(device, target_for(target, real_device, capacity, allocator), handler_for)
    card = tracer.target.card
    batch = [step.batch]
    paths = canonical_names(model)
    with ExitStack() as stack:
        stack.enter_context(distribution.unsharded())
        stack.enter_context(as_loaded(model, stands_in_for_cuda=tracer.stands_in))
        holdings = Holdings(model, batch, step.others)
        tracer.meta_is_device = any(each.is_meta for each in holdings.tensors)
        stack.enter_context(random_state_kept(holdings))
        stack.callback(holdings.put_back)
        stack.callback(_deactivate, tracer)
        stack.enter_context(_failures_explained(tracer))
        stack.enter_context(torch.inference_mode(False))
        beside = {each: OTHERS for other in step.others for each in other.modules() if each not in paths}
        _swap_tensors(tracer, nn.ModuleList([model, *step.others]), holdings, paths | beside, batch)
        for other in step.others:
            stack.enter_context(Trial.of(other, None).on(other))
        tracer.forget_adopted()
        stack.enter_context(storages_resizable())
        step = replace(step, batch=batch[0])
        root, parallelism = distribution.apply(tracer, step, stack)
        if parallelism.kind:
            label_weights(paths)
        if card is not None and tracer.stands_in:
            stack.enter_context(cuda_dispatch(card))
            stack.enter_context(standing_in_for_cuda())
        elif card is not None and card.capability != torch.cuda.get_device_capability(device):
            stack.enter_context(attention_of(card))
        stack.enter_context(compiled_code_run_eagerly(partial(tracer.assume, _AS_EAGER)))
        for context in (flex_attention_traced(tracer), launches_skipped(), packed_sequences_traced()):
            stack.enter_context(context)
        prepare_jagged_tensors()
        tracer.modules.follow(paths)
        stack.enter_context(tracer)
        step = replace(step, loss=partial(through_objective, step.loss))
        yield FakeModel(model, step, tracer, paths, parallelism, root)


def label_weights(paths: dict[nn.Module, str]) -> None:
    """Sharding and gathering make new weights, which the ledger has taken for temporaries."""
    for module, path in reversed(paths.items()):
        for part in dense_parts(module.parameters(recurse=False)):
            if isinstance(part, ShapeTensor):
                info_of(part).allocation.kind, info_of(part).allocation.module = "parameters", path or ROOT


def _deactivate(tracer: Tracer) -> None:
    tracer.active = False
    tracer.forget_adopted()
    for tensor, grad in tracer.external_tensors.values():
        tensor.grad = grad
    tracer.external_tensors.clear()


@contextmanager
def _failures_explained(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except (CkconfError, Warning):
        raise
    except Exception as error:
        module = raised_in(error)
        place = {None: f"the step's {tracer.phase}", OUTSIDE: "the loss", ROOT: "the model's own forward"}
        cause = str(error) if isinstance(error, UnknownValueError) else f"{type(error).__name__}: {error}"
        raise CkconfError(
            f"No estimate is possible: {place.get(module, f'module {module!r}')} failed on tensors without "
            f"data ({cause.strip().splitlines()[0]}). If the step runs on real tensors, use ckconf.measure."
        ) from error


def _swap_tensors(
    tracer: Tracer, model: nn.Module, holdings: Holdings, paths: dict[nn.Module, str], batch: list[object]
) -> None:
    owners: dict[int, tuple[Kind, str]] = {id(each): ("batch", BATCH) for each in Holdings(batch).tensors}
    for module, path in reversed(paths.items()):  # a tied weight goes to its first owner
        owners.update((id(each), ("buffers", path or ROOT)) for each in module.buffers(recurse=False))
        owners.update((id(each), ("parameters", path or ROOT)) for each in module.parameters(recurse=False))
    batch_bytes = storage_bytes_in_use(Holdings(batch).tensors)

    def stand_in(tensor: torch.Tensor, kind: Kind, path: str) -> torch.Tensor:
        if inner_tensors(tensor):
            return with_inner_tensors(tensor, lambda part: stand_in(part, kind, path))
        storage = tensor.untyped_storage()
        nbytes = batch_bytes[storage] if kind == "batch" else storage.nbytes()
        known = kind != "parameters" or tensor.numel() <= _LARGEST_KNOWN_PARAMETER
        return tracer.adopt(tensor, kind, path, nbytes, known)

    fakes: dict[int, torch.Tensor] = {}
    turns = _loading_order(model)
    for tensor in sorted(holdings.tensors, key=lambda each: turns.get(id(each), len(turns))):
        fake = stand_in(tensor, *owners.get(id(tensor), ("buffers", ROOT)))
        fakes[id(tensor)] = _like(tensor, fake)
    for fake in fakes.values():  # an 8-bit weight has its scales as an attribute
        vars(fake).update({key: fakes.get(id(value), value) for key, value in vars(fake).items()})
    holdings.replace(lambda tensor: fakes[id(tensor)])


def _loading_order(model: nn.Module) -> dict[int, int]:
    """The turn of each weight and buffer in `model.to(device)`, which decides how they share segments."""
    turns: dict[int, int] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            turns.setdefault(id(tensor), len(turns))

    visit(model)
    return turns


def _like(tensor: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    """Gives `fake` the tensor's role, attributes and methods, which a quantized weight may need."""
    if not inner_tensors(tensor):
        vars(fake).update(vars(tensor))
        if type(tensor) not in (torch.Tensor, nn.Parameter) and not isinstance(tensor, ShapeTensor):
            fake.__class__ = _shape_tensor_class(type(tensor))
    if isinstance(tensor, nn.Parameter):
        mark_as_parameter(fake)
    return fake.requires_grad_(tensor.requires_grad)


@cache
def _shape_tensor_class(kind: type) -> type[ShapeTensor]:
    return type(kind.__name__, (ShapeTensor, kind), {})
