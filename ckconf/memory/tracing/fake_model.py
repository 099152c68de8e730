"""A fake model: a copy of the user's model and step, with shape tensors in place of their tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

import torch
from torch import nn

from ckconf import runtime
from ckconf._torch.estimating import inner_tensors, mark_as_parameter, with_inner_tensors
from ckconf._torch.settings import parametrization_cache, set_parametrization_cache
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.devices.target import target_for
from ckconf.errors import CkconfError
from ckconf.memory.casting import outside_autocast
from ckconf.memory.draws import random_state_kept
from ckconf.memory.settings import settings_kept
from ckconf.memory.sharding import through_objective
from ckconf.memory.stacks import obstacle_in
from ckconf.memory.state import Holdings, dense_parts, storage_bytes_in_use
from ckconf.memory.step import Step, build_optimizer, device_of
from ckconf.memory.tracing.cached import shared_caches_cleaned
from ckconf.memory.tracing.copier import GLOBAL_HOOKS, Copier
from ckconf.memory.tracing.hosted import accelerate_offloads, follow_offloading
from ckconf.memory.tracing.ledger import Kind
from ckconf.memory.tracing.module_tracker import OUTSIDE, ROOT, raised_in
from ckconf.memory.tracing.parallel import Distribution, Parallel, Parallelism, step_on_local_shards
from ckconf.memory.tracing.patches import (
    adapt_bitsandbytes,
    adapt_fabric,
    divert_files,
    guard_the_program,
    run_without_kernels,
)
from ckconf.memory.tracing.quantized import load_quantized
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.special_ops import handler_for
from ckconf.memory.tracing.tracer import Tracer
from ckconf.memory.tracing.values import UnknownValueError
from ckconf.memory.trial import Trial
from ckconf.runtime.identity import IdDict
from ckconf.runtime.residency.offloaded import Host, Offloaded, Pager, kind_of, offload, watch
from ckconf.runtime.residency.offloaded.finding import tensors_of
from ckconf.runtime.residency.offloaded.placing import kept_weights
from ckconf.runtime.residency.offloaded.sharing import mark_kept
from ckconf.runtime.residency.offloaded.tensor import has_no_data
from ckconf.runtime.tensors import is_offloaded
from ckconf.transform import canonical_names
from ckconf.transform.roles import Roles

BATCH = "(batch)"
OTHERS = "(other models)"

_LARGEST_KNOWN_PARAMETER = 16  # elements: a temperature or a gate may steer the forward


@dataclass(frozen=True)
class FakeModel:
    model: nn.Module
    step: Step  # with shape tensors for its batch
    tracer: Tracer
    paths: IdDict[nn.Module, str]
    parallelism: Parallelism
    root: nn.Module  # what the step runs on: the model, or a parallel wrapper around it
    regions: list[runtime.Region]
    roles: Roles  # of the user's model, whose paths are the copy's
    originals: IdDict[nn.Module, nn.Module]  # the user's module for each of the copy's
    held_optimizers: list[torch.optim.Optimizer]  # copies of those that the step can reach, as from a hook
    other_pagers: list[Pager]  # of what the step's other models have offloaded

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        copies = IdDict((original, copy) for copy, original in self.originals.items())
        return {node.name: copies[node.module] for node in self.roles.blocks}

    def build_optimizer(self) -> torch.optim.Optimizer | None:
        phase, self.tracer.phase = self.tracer.phase, "optimizer"  # which a failure then names
        optimizer = build_optimizer(self.model, self.step, self._check_and_prepare)
        self.tracer.phase = phase
        return optimizer

    def _check_and_prepare(self, optimizer: torch.optim.Optimizer) -> None:
        weights = dense_parts(weight for group in optimizer.param_groups for weight in group["params"])
        if not all(map(has_no_data, weights)):
            raise CkconfError(
                "Step: optimizer must build a new optimizer from the parameters that it is given, "
                "or from the model's as they are when it is called."
            )
        _prepare(self.tracer, optimizer)


def _prepare(tracer: Tracer, optimizer: torch.optim.Optimizer) -> None:
    """Has an optimizer take the paths that it would on the target."""
    for group in optimizer.param_groups:
        if group.get("capturable") and tracer.stands_in:
            group["capturable"] = False  # it checks the device, and moves only the step counts there
        if (
            tracer.target.kind == "cuda"
            and group.get("foreach", False) is None
            and not group.get("fused")
            and not isinstance(optimizer, torch.optim.Adafactor)
            and not any(is_offloaded(each) and each.requires_grad for each in group["params"])
        ):
            group["foreach"] = True  # torch's default there
    if getattr(optimizer, "is_paged", False):  # bitsandbytes would allocate past torch
        optimizer.is_paged = False  # type: ignore[attr-defined]
        tracer.assume("a paged optimizer's state is all on the device")
    step_on_local_shards(optimizer, tracer)


def _count_from_first_step(tracer: Tracer, optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that the step only refers to holds nothing that the step's own would not."""

    def book_state(*_: object) -> None:
        for tensor in dense_parts(Holdings(optimizer.state).tensors):
            if not is_offloaded(tensor):
                tracer.book(tensor, "optimizer state", ROOT)

    if "param_groups" in vars(optimizer):  # else it wraps another, as accelerate's and Lightning's do
        _prepare(tracer, optimizer)
        optimizer.register_step_pre_hook(book_state)


@contextmanager
def fake_model(
    model: nn.Module,
    step: Step,
    trial: Trial,
    *,
    target: str | None = None,
    world_size: int = 1,
    parallel: Parallel = None,
    capacity: int | str | None = None,
    allocator: str | None = None,
) -> Iterator[FakeModel]:
    """A copy of the model with `trial` on it. Inside the block, ops allocate nothing and are booked.

    Nothing is done to the model, the step or what they reach. A failure becomes a `CkconfError` that names
    the module.
    """
    if obstacle := obstacle_in([model, *step.others]):
        raise CkconfError(
            f"{obstacle}. Estimate a plain model, which may be on the meta device, with world_size and "
            'parallel="fsdp".'
        )
    distribution = Distribution(model, parallel, world_size)
    real_device = device_of(model, step.batch)
    # Only a real GPU runs backward on CUDA shape tensors.
    device = real_device if real_device.type == "cuda" else torch.device("cpu")
    tracer = Tracer(
        device, target_for(target, real_device, capacity, allocator, distribution.world_size), handler_for
    )
    modules, paths = list(nn.ModuleList([model, *step.others]).modules())[1:], canonical_names(model)
    given = [*step.parameters(model), *model.buffers(), *Holdings(step.batch).tensors]
    tracer.meta_is_device = any(each.is_meta for each in given) and not any(map(accelerate_offloads, modules))
    kept = kept_weights(model) if any(spec.offload_weights != "none" for spec in trial.specs.values()) else {}
    with ExitStack() as stack:
        stack.callback(tracer.borrowed.clear)
        step = stack.enter_context(outside_autocast(step, device))
        writers = divert_files(stack, tracer)
        stack.enter_context(settings_kept())
        stack.callback(set_parametrization_cache, parametrization_cache())
        set_parametrization_cache((0, {}))
        stack.enter_context(without_dispatch_modes())  # such as a counter of FLOPs
        stack.enter_context(random_state_kept(Holdings(given), is_traced=True))
        stack.enter_context(shared_caches_cleaned(modules))
        stack.enter_context(_failures_explained(tracer))
        stack.enter_context(torch.inference_mode(False))
        adapt_bitsandbytes(stack, tracer)
        adapt_fabric(stack)
        copier = Copier(partial(_stand_in, tracer), writers)
        named = tuple(paths.items())  # a long list of pairs would be taken for a data set
        parts = model, step, trial.specs, trial.own_checkpointing, distribution, named, modules
        copied, _ = copier((parts, GLOBAL_HOOKS), whole=step.batch)
        model, step, specs, own, distribution, named, copies = copied
        del copied
        paths = dict(named)
        meta_is_device, tracer.meta_is_device = tracer.meta_is_device, True  # for the weights made here
        distribution.unshard(copier, stack)
        load_quantized(copies, copier, stands_in_for_cuda=tracer.stands_in)
        tracer.meta_is_device = meta_is_device
        for name, weight in model.named_parameters() if kept else ():
            if name in kept:
                mark_kept(weight)
        copier.hand_over(stack)
        tracer.forget_adopted()
        _book_tensors(tracer, model, step, dict.fromkeys(copies, OTHERS) | paths, copier.optimizers)
        for optimizer in copier.optimizers:
            _count_from_first_step(tracer, optimizer)

        stack.callback(_deactivate, tracer)
        guard_the_program(stack, tracer, modules, copies)
        root, parallelism = distribution.apply(tracer, step, stack)
        if parallelism.kind:
            label_weights(paths)
        run_without_kernels(stack, tracer)
        tracer.modules.follow(paths)
        stack.enter_context(tracer)
        regions = stack.enter_context(Trial(specs, own, trial.roles).on(model))
        step = replace(step, loss=partial(through_objective, step.loss))
        originals = IdDict(zip(copies, modules, strict=True))
        inside = set(model.modules())
        pagers = _offload_alike({each: originals[each] for each in copies if each not in inside})
        yield FakeModel(
            model,
            step,
            tracer,
            IdDict(named),
            parallelism,
            root,
            regions,
            trial.roles,
            originals,
            copier.optimizers,
            pagers,
        )


def _offload_alike(originals: dict[nn.Module, nn.Module]) -> list[Pager]:
    """The trial is not for the step's other models, so their copies' tensors go where their own are."""
    away: defaultdict[Pager, list[list[torch.Tensor]]] = defaultdict(list)
    hosts: set[Host] = set()
    for region in runtime.regions(nn.ModuleList(originals)):
        if region.host is not None and region.module in originals:
            watch(region.module.parameters(), region.host)
            hosts.add(region.host)
    for copy, original in originals.items():
        for name, weight in original.named_parameters(recurse=False):
            if part := next((each.part for each in tensors_of(weight) if isinstance(each, Offloaded)), None):
                away[part.pager].append(tensors_of(copy.get_parameter(name)))
    pagers = [Pager(pager.store.kind) for pager in away]
    for weights, pager in zip(away.values(), pagers, strict=True):
        offload(weights, pager)
    return [*pagers, *hosts]


def label_weights(paths: Mapping[nn.Module, str]) -> None:
    """Sharding and gathering make new weights, which the ledger has taken for temporaries."""
    for module, path in reversed([*paths.items()]):
        for part in dense_parts(module.parameters(recurse=False)):
            if isinstance(part, ShapeTensor):
                info_of(part).allocation.kind, info_of(part).allocation.module = "parameters", path or ROOT


def _deactivate(tracer: Tracer) -> None:
    tracer.active = False
    tracer.observers.clear()  # or they would hold the copies, in a cycle that the collector cannot see
    tracer.forget_adopted()
    for tensor, grad in tracer.external_tensors.values():
        tensor.grad = grad
        if tensor.requires_grad:  # the cache may have a shape tensor for its cast
            torch.clear_autocast_cache()
    tracer.external_tensors.clear()


@contextmanager
def _failures_explained(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except (CkconfError, Warning):
        raise
    except (Exception, SystemExit) as error:  # an assumed value may lead the step to give up
        if isinstance(error, SystemExit) and (not tracer.reads or _is_from_a_signal(error)):
            raise
        module = raised_in(error)
        place = {None: f"the step's {tracer.phase}", OUTSIDE: "the loss", ROOT: "the model's own forward"}
        cause = str(error) if isinstance(error, UnknownValueError) else f"{type(error).__name__}: {error}"
        raise CkconfError(
            f"No estimate is possible: {place.get(module, f'module {module!r}')} failed on tensors without "
            f"data ({cause.strip().splitlines()[0]}). If the step runs on real tensors, use ckconf.measure."
        ) from error


def _is_from_a_signal(error: BaseException) -> bool:
    """A handler is called with the frame that it interrupts."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(value is caller for caller, frame in pairwise(frames) for value in _arguments_of(frame))


def _arguments_of(frame: FrameType) -> Iterator[object]:
    for value in frame.f_locals.values():
        yield from value if type(value) is tuple else [value]


def _stand_in(tracer: Tracer, tensor: torch.Tensor) -> torch.Tensor:
    """A shape tensor with the tensor's role and methods, which a quantized weight may need."""
    parts = list(dense_parts([tensor]))
    if parts and all(isinstance(part, ShapeTensor) and info_of(part).tracer is tracer for part in parts):
        return tensor

    fake = _adopted(tracer, isinstance(tensor, nn.Parameter), tensor)
    is_plain = kind_of(tensor) in (torch.Tensor, nn.Parameter) or isinstance(tensor, ShapeTensor)
    if not is_plain and not inner_tensors(tensor):
        fake.__class__ = _shape_tensor_class(kind_of(tensor))
    if isinstance(tensor, nn.Parameter):
        mark_as_parameter(fake)
    return fake.requires_grad_(tensor.requires_grad)


def _adopted(tracer: Tracer, is_weight: bool, part: torch.Tensor) -> torch.Tensor:
    if inner_tensors(part):
        return with_inner_tensors(part, partial(_adopted, tracer, is_weight))
    if isinstance(part, ShapeTensor):
        return tracer.own(part)
    return tracer.adopt(part, known=not is_weight or part.numel() <= _LARGEST_KNOWN_PARAMETER)


def _book_tensors(
    tracer: Tracer,
    model: nn.Module,
    step: Step,
    paths: dict[nn.Module, str],
    optimizers: list[torch.optim.Optimizer],
) -> None:
    """Counts what the models and the batch hold. The copy's other tensors can be used, but take no room."""
    in_batch = Holdings(step.batch).tensors
    owners: dict[int, tuple[Kind, str]] = {id(each): ("batch", BATCH) for each in in_batch}
    for module, path in reversed(paths.items()):  # a tied weight goes to its first owner
        owners.update((id(each), ("buffers", path or ROOT)) for each in module.buffers(recurse=False))
        owners.update((id(each), ("parameters", path or ROOT)) for each in module.parameters(recurse=False))
    states = [state for each in optimizers for state in vars(each).get("state", {}).values()]
    hosted = follow_offloading(tracer, paths)
    left_out = set(map(id, Holdings(states).tensors + hosted))
    batch_bytes, turns = storage_bytes_in_use(in_batch), _loading_order(nn.ModuleList([model, *step.others]))
    held = Holdings(model, step.batch, step.others).tensors
    for tensor in sorted(held, key=lambda each: turns.get(id(each), len(turns))):
        kind, path = owners.get(id(tensor), ("buffers", ROOT))
        for part in dense_parts([tensor] if id(tensor) not in left_out else []):
            tracer.book(part, kind, path, batch_bytes[part.untyped_storage()] if kind == "batch" else None)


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


@cache
def _shape_tensor_class(kind: type) -> type[ShapeTensor]:
    return type(kind.__name__, (ShapeTensor, kind), {})
