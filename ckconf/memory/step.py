"""A training step as the user describes it, and the one way in which ckconf runs it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ckconf._torch.sharding import defers_reduction, reducing
from ckconf.errors import CkconfError
from ckconf.memory.results import Phase
from ckconf.memory.state import Holdings, clear_gradients
from ckconf.runtime.residency.hooks import diffusers_groups, onload_device

_is_trial = ContextVar("is_trial", default=False)


@dataclass(frozen=True)
class Step:
    """One training step: `accumulate` forwards and backwards on `batch`, then the optimizer if any.

    `loss(model, batch)` runs the model and returns a scalar. Or it returns the model's whole output, which
    has a `.loss` or starts with the loss, and is then held as a variable in a training loop holds it.
    `optimizer` is called on the trainable parameters, as `torch.optim.AdamW` can be, and may return a list
    of optimizers. Before they step, the gradients are clipped to `max_grad_norm`. `autocast` is the dtype of
    a mixed-precision forward.

    `others` are the models beside it that the loss uses or that only wait on the device, such as a teacher.
    They count as they are, and `optimizer` gets their trainable parameters after the model's. With
    `gradients=False` the step is one forward under `torch.no_grad`, and `loss` may return anything.

    With `no_sync`, DDP and FSDP2 reduce the gradients only after the last batch. `in_flight` is for a stage
    of a pipeline: that many forwards come before the first backward, and then they take turns. With
    `late_zero_grad`, the last step's gradients are cleared only after the forward, as under Lightning.
    """

    batch: Any = field(repr=False)
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[..., Optimizer | Sequence[Optimizer]] | None = None
    autocast: torch.dtype | None = None
    accumulate: int = 1
    _: KW_ONLY
    max_grad_norm: float | None = None
    no_sync: bool = False
    in_flight: int = 1
    others: Sequence[nn.Module] = field(default=(), repr=False)
    gradients: bool = True
    late_zero_grad: bool = False

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise CkconfError(f"Step: loss must be a function of (model, batch), not {_kind(self.loss)}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise CkconfError(
                f"Step: optimizer must be a callable on parameters, not {_kind(self.optimizer)}. "
                "Try torch.optim.AdamW, or lambda params: torch.optim.SGD(params, lr=0.1)."
            )
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise CkconfError(
                f"Step: autocast must be torch.bfloat16, torch.float16 or None, not {self.autocast!r}."
            )
        for name, count in (("accumulate", self.accumulate), ("in_flight", self.in_flight)):
            if type(count) is not int or count < 1:
                raise CkconfError(f"Step: {name} must be a whole number from 1 up, not {count!r}.")
        norm = self.max_grad_norm
        if norm is not None and (isinstance(norm, bool) or not isinstance(norm, int | float) or not norm > 0):
            raise CkconfError(f"Step: max_grad_norm must be a number above 0, or None, not {norm!r}.")
        if not isinstance(self.others, list | tuple) or not all(
            isinstance(m, nn.Module) for m in self.others
        ):
            raise CkconfError(f"Step: others must be a list of modules, not {_kind(self.others)}.")
        if not self.gradients and self.optimizer is not None:
            raise CkconfError("Step: with gradients=False there is nothing to optimize. Leave optimizer out.")

    @property
    def needs_lead_in(self) -> bool:
        """Whether a forward and a backward must come first, to leave the gradients of a step before."""
        return self.late_zero_grad and self.gradients and self.accumulate == self.in_flight == 1

    def parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """The model's parameters and then the others', each once."""
        return list(nn.ModuleList([model, *self.others]).parameters())


@dataclass(frozen=True)
class TrainerOutput:
    """What a step's `loss` may return, for an output that a trainer lets go of before the next forward."""

    loss: Any
    rest: Any
    outlasts_backward: bool = False  # it is still held as the optimizer steps


class Optimizers:
    """Several optimizers as one, as far as estimating and measuring look at it."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = members

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.members for group in each.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:
        return {key: value for each in self.members for key, value in each.state.items()}

    @property
    def defaults(self) -> dict[str, Any]:
        return {key: value for each in self.members for key, value in each.defaults.items()}

    def step(self) -> None:
        for each in self.members:
            each.step()


@contextmanager
def as_trial() -> Iterator[None]:
    """Marks the calls and optimizers within the block as ckconf's own, and no part of the user's training."""
    token = _is_trial.set(True)
    try:
        yield
    finally:
        _is_trial.reset(token)


def in_trial() -> bool:
    return _is_trial.get()


def check_arguments(model: object, step: object) -> None:
    if not isinstance(model, nn.Module):
        raise CkconfError(f"model must be a torch.nn.Module, not {_kind(model)}.")
    if not isinstance(step, Step):
        raise CkconfError(f"step must be a ckconf.Step(batch, loss), not {_kind(step)}.")
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise CkconfError("The model has lazy parameters, which have no size yet. Run one forward first.")


def device_of(model: nn.Module, batch: Any = None) -> torch.device:
    """The device that a step runs on: an accelerator if any tensor is on one, else the CPU, else meta."""
    tensors = [*model.parameters(), *model.buffers()] or Holdings(batch).tensors
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    devices |= dict.fromkeys(map(onload_device, diffusers_groups(model.modules())))
    return min(devices, key=lambda d: (d.type == "meta", d.type == "cpu"), default=torch.device("cpu"))


@as_trial()
def build_optimizer(
    model: nn.Module, step: Step, prepare: Callable[[Optimizer], None] = lambda optimizer: None
) -> Optimizer | None:
    """The step's optimizer, or its several as one. `prepare` is called on each."""
    trainable = [parameter for parameter in step.parameters(model) if parameter.requires_grad]
    if not (step.optimizer and trainable):
        return None
    made = step.optimizer(trainable)
    members = list(made) if isinstance(made, Sequence) else [made]
    for member in members:
        prepare(member)
    return members[0] if len(members) == 1 else cast(Optimizer, Optimizers(members))


@as_trial()
def run_step(
    model: nn.Module,
    step: Step,
    optimizer: torch.optim.Optimizer | None = None,
    mark: Callable[[Phase], None] = lambda phase: None,
) -> torch.Tensor:
    """Runs the step from `None` gradients, leaves the new ones in place, and returns the last loss.

    `mark` is told of each phase as it begins. With gradients off, the result is an empty tensor.
    """
    batch = Holdings(step.batch)
    clear_gradients(model, (step.batch, step.others))
    device = device_of(model, step.batch)

    def forward() -> Any:
        mark("forward")
        try:
            with torch.autocast(device.type, step.autocast) if step.autocast else nullcontext():
                return step.loss(model, step.batch)
        finally:
            batch.put_back()  # a loss function may pop its labels

    if not step.gradients:
        with torch.no_grad():
            forward()
        return torch.empty(0)
    # A model that is found inside `no_sync` has a later micro-batch, which reduces.
    is_deferred = defers_reduction(model)
    count = max(step.accumulate, step.in_flight, 1 + is_deferred)
    losses: deque[torch.Tensor] = deque()
    output = None  # lives until the next forward has returned, or the step ends
    for index in [0] * step.needs_lead_in + [*range(count)]:
        is_last = index == count - 1
        with (
            torch.enable_grad(),
            gradients_kept_local(model, step.no_sync and not is_last),
            reducing(model, True) if is_deferred and is_last else nullcontext(),
        ):
            while len(losses) < min(step.in_flight, count - index):
                output = None if isinstance(output, TrainerOutput) else output
                output = forward()
                losses.append(loss_in(output))
            mark("backward")
            if step.needs_lead_in:
                clear_gradients(model, (step.batch, step.others))
            loss = losses.popleft()
            (loss / count if count > 1 else loss).backward()
        if isinstance(output, torch.Tensor) or (
            isinstance(output, TrainerOutput) and not output.outlasts_backward
        ):
            output = None
        loss = loss.detach()
    if optimizer is not None:
        mark("optimizer")
        if step.max_grad_norm is not None:
            clip_gradients(nn.ModuleList([model, *step.others]), step.max_grad_norm)
        optimizer.step()
    return loss


@contextmanager
def gradients_kept_local(model: nn.Module, enabled: bool) -> Iterator[None]:
    """A forward and backward inside the block only add to this rank's gradients, under DDP or FSDP2."""
    with ExitStack() as stack:
        for module in model.modules() if enabled else ():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                stack.enter_context(module.no_sync())
        if enabled:
            stack.enter_context(reducing(model, False))
        yield


def clip_gradients(model: nn.Module, max_norm: float) -> None:
    """As `clip_grad_norm_`, which fails when tensor parallelism has put the gradients on several meshes."""
    by_mesh = defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms: list[Any] = [nn.utils.get_total_norm([p.grad for p in each]) for each in by_mesh.values()]  # type: ignore[misc]
    total = nn.utils.get_total_norm([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms])
    for parameters in by_mesh.values():
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total)


def loss_in(output: Any) -> torch.Tensor:
    """The scalar to run backward from, in what a step's `loss` returned."""
    loss = output
    if isinstance(output, Mapping) or hasattr(output, "loss"):
        loss = output.get("loss") if isinstance(output, Mapping) else output.loss
        if loss is None:
            raise CkconfError(
                f"Step: loss(model, batch) returned {_kind(output)} with no loss in it. Has the batch labels?"
            )
    elif isinstance(output, tuple | list) and output:
        loss = output[0]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else _kind(loss)
        raise CkconfError(
            f"Step: loss(model, batch) must return a tensor of one element, not {found}. It may also return "
            "an output that has that as `.loss`, or a tuple that starts with it."
        )
    if not loss.requires_grad:
        raise CkconfError(
            "Step: the loss needs no gradient, so there is no backward. "
            "Is every parameter frozen, or the loss detached?"
        )
    return loss


def _kind(value: object) -> str:
    return "None" if value is None else f"an instance of {type(value).__name__}"
