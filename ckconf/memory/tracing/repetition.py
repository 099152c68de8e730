"""Spares a trace most of a deep model's blocks.

Of each group of like blocks, only the first and the last run. Each one between repeats in the ledger what the
first did in forward and what the last did in backward. All that is around the blocks still runs, and so does
a region that offloads, since what it holds depends on the depth. If the two that ran differ in any request,
or anything else casts doubt on the likeness, `Unlike` is raised and the caller traces every block.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckconf import runtime
from ckconf._torch.estimating import running_node_number
from ckconf._torch.modules import global_hooks
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.fake_model import FakeModel
from ckconf.memory.tracing.ledger import NEVER, Allocation, Mark, Span
from ckconf.memory.tracing.likeness import Changes, Unlike, like_blocks
from ckconf.memory.tracing.shape_tensor import ShapeTensor, StorageInfo, info_of
from ckconf.memory.tracing.tracer import TracedOp, Tracer
from ckconf.runtime.identity import IdDict
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.ledger import booked_copy, offloaded_bytes
from ckconf.runtime.replay.containers import ATOMS

FEWEST_BLOCKS = 10  # in a stack; fewer are traced quickly enough


class _Made(NamedTuple):
    """A tensor that a block made, without its storage's life."""

    layout: Layout
    storage_bytes: int
    allocation: Allocation

    @classmethod
    def of(cls, tensor: Any) -> "_Made":
        _require(isinstance(tensor, ShapeTensor))
        return cls(Layout.of(tensor), tensor.untyped_storage().nbytes(), info_of(tensor).allocation)

    def again(self, tracer: Tracer, allocation: Allocation) -> ShapeTensor:
        return ShapeTensor.owning(self.layout, self.storage_bytes, StorageInfo(tracer, allocation, None))


@dataclass(eq=False)
class _Run:
    """One call of a block that really ran, and its backward."""

    path: str
    arguments: Hashable  # with what had been done to the block since its last call
    input: Allocation
    since: Mark | None  # while its forward or backward is under way
    forward: Span = field(init=False)
    output: _Made = field(init=False)
    result: Any = None  # what it returned, with `output` for the tensor
    trains: bool = False
    backward: Span | None = None
    output_gradient: Allocation | None = None
    input_gradient: _Made = field(init=False)
    weight_gradients: dict[int, _Made] = field(default_factory=dict)
    host_copies: list[object] = field(default_factory=list)  # that the blocks between would take in warm-up

    def requests(self, span: Span | None, offloads: bool) -> list[Hashable]:
        """The span's requests, in terms that are the same for a like block."""
        made = [*self.forward.made, *(self.backward.made if self.backward else ()), self.output_gradient]
        names = {each: number for number, each in enumerate([*made, *[self.input] * (not offloads)])}
        unmade, taken, freed = set(span.made if span else ()), [], []
        for each in filter(names.__contains__, span.order if span else ()):
            if each in unmade:
                unmade.remove(each)
                taken.append(each.nbytes)
            else:  # autocast frees its cache in the order of addresses
                freed.append((len(taken), names[each]))
        return [*taken, *sorted(freed)]


class Repetition:
    """Call `confirm` when the steps are over."""

    def __init__(self, fake: FakeModel) -> None:
        self._fake = fake
        specs = {region.module: region.spec for region in fake.regions}
        users = Counter(each for _, each in fake.model.named_parameters(remove_duplicate=False))
        # A spec's own path is within its model, which may be one of several here.
        self._paths = IdDict((module, fake.paths.get(module, spec.path)) for module, spec in specs.items())
        regions = tuple(f"{path}." if path else "" for path in self._paths.values())
        stacks = defaultdict(list)
        for path, block in fake.blocks.items():
            stacks[path.rpartition(".")[0]].append((path, block))

        def can_repeat(path: str, block: nn.Module) -> bool:
            inner = [(each, specs[each]) for each in block.modules() if each in specs]
            return (
                not path.startswith(regions)
                and all(users[weight] == 1 for weight in block.parameters())
                and not any(spec.group or spec.drop_output or spec.places_weights for _, spec in inner)
                and all(s.offload == "none" or (each is block and s.mode == "full") for each, s in inner)
            )

        # The two at a stack's ends differ from the rest, by a gradient not needed or a workspace. So tiled
        # modules are studied again in the second block, which takes memory that later ones do not.
        start = 1 + any(spec.mode == "tiled" for spec in specs.values())
        groups = [
            group
            for stack in stacks.values()
            if len(stack) >= FEWEST_BLOCKS
            for group in like_blocks(
                (block for path, block in stack[start:-1] if can_repeat(path, block)), specs
            )
        ]
        # A region that offloads moves to an empty module, where it finds no state to guard.
        offloading = (b for group in groups for b in group[1:-1] if b in specs and specs[b].offload != "none")
        shells = {block: nn.Module() for block in offloading}
        self._groups = [_Group(fake, group, shells) for group in groups]
        if shells:
            self._paths.update((shell, self._paths[block]) for block, shell in shells.items())
            moved = {shells.get(module, module): spec for module, spec in specs.items()}
            fake.regions[:] = runtime.install(fake.model, moved)
        for group in self._groups:
            group.take_over()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def confirm(self) -> None:
        """Raises `Unlike`, or gives the regions that did not run what their like have met."""
        regions = {self._paths[region.module]: region for region in self._fake.regions}
        for group in self._groups:
            group.confirm()
            *paths, last = (self._fake.paths[block] for block in group.blocks[1:])
            for place, like in (each for each in regions.items() if f"{each[0]}.".startswith(f"{last}.")):
                for region in (regions[path + place.removeprefix(last)] for path in paths):
                    region.calls = like.calls
                    for notice in like.notices:
                        region.notify(notice)


class _Group:
    def __init__(self, fake: FakeModel, blocks: list[nn.Module], shells: dict[nn.Module, nn.Module]) -> None:
        self.blocks, self._shells, self._offloads = blocks, shells, blocks[1] in shells
        self._paths, self._tracer, self._ledger = fake.paths, fake.tracer, fake.tracer.ledger
        self._passes: list[list[_Run]] = []  # the first block's run and the last's, in each forward
        self._inner: dict[Allocation, _Run] = {}  # what a run's forward has left, other than its output
        self._freed_early: list[weakref.ref[StorageInfo]] = []
        for block in blocks[1:-1] if self._offloads else ():
            shells[block].forward = partial(self._repeat, block)

    def take_over(self) -> None:
        """Call once the regions are in place."""
        self._tracer.observers.append(self._watch)
        for block in (self.blocks[0], self.blocks[-1]):
            block.forward = partial(self._run, block, block.forward)
        for block in self.blocks[1:-1]:
            block.forward = self._shells[block].forward if self._offloads else partial(self._repeat, block)
        self._changes = {block: Changes(block) for block in self.blocks}

    def confirm(self) -> None:
        _require(all(len(runs) == 2 for runs in self._passes) and not any(r() for r in self._freed_early))
        for first, last in self._passes:
            _require(
                first.requests(first.backward, self._offloads) == last.requests(last.backward, self._offloads)
            )
            freed = set(first.backward.order if first.backward else ())
            for mine, other in zip(first.forward.made, last.forward.made, strict=True):
                _require(mine not in self._inner or mine in freed or mine.died == other.died)

    def _watch(self, call: TracedOp) -> None:
        """What the skipped blocks would have left, such as a router's logits, is not there to be used."""
        for tensor in call.inputs:
            run = self._inner.get(info_of(tensor).allocation)
            _require(run is None or run.since is not None)

    def _with_changes(self, block: nn.Module, arguments: Hashable) -> Any:
        _require(not global_hooks())  # one may pick out a layer
        return arguments, self._changes[block].take()

    def _mark(self) -> Mark:
        self._tracer.settle()
        return self._ledger.mark()

    # The first and the last block

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if running_node_number() is not None:  # the model's own checkpointing runs it again
            return forward(*args, **kwargs)
        hidden, arguments = _split(args, kwargs)
        arguments = self._with_changes(block, arguments)
        reads, start = self._tracer.reads, self._mark()
        run = _Run(self._paths[block], arguments, info_of(hidden).allocation, start)
        with offloaded_bytes() as host:
            result = forward(*args, **kwargs)
        run.forward, run.since = self._ledger.span(start, self._mark()), None
        self._changes[block].forget()  # what its forward does to it, each would
        outputs = leaves([result], Tensor)
        _require(len(outputs) == 1)
        run.output, run.trains = _Made.of(outputs[0]), outputs[0].requires_grad
        run.result = mapped(result, Tensor, lambda _: run.output)
        _require(run.output.allocation in run.forward.made and not _objects_in(result))
        _require(hidden.requires_grad or not run.trains)
        if reads != self._tracer.reads:  # it may have read a gate of its own
            _require(not any(info_of(each).recipe for each in (*block.parameters(), *block.buffers())))
        left = (each for each in run.forward.made if each.died == NEVER)
        self._inner |= {each: run for each in left if each is not run.output.allocation}
        if block is self.blocks[0]:
            self._passes.append([run])
        else:
            first = self._open_pass(arguments)[0]
            _require(first.requests(first.forward, True) == run.requests(run.forward, True))
            self._passes[-1].append(run)
            if not self._offloads:
                run.host_copies = [booked_copy(host.copied) for _ in self.blocks[1:-1]]
        if run.trains:
            outputs[0].register_hook(partial(self._begin_backward, run))
            hidden.register_hook(partial(self._end_backward, run, block))
        return result

    def _begin_backward(self, run: _Run, gradient: Tensor) -> None:
        _require(run.backward is None)
        run.output_gradient, run.since = _Made.of(gradient).allocation, self._mark()

    def _end_backward(self, run: _Run, block: nn.Module, gradient: Tensor) -> None:
        if run.since is None:  # the gradient has come by another way
            return
        run.backward, run.since = self._ledger.span(run.since, self._mark()), None
        left = {each for each in run.backward.made if each.died == NEVER}
        gradients = {
            n: _Made.of(each.grad) for n, each in enumerate(block.parameters()) if each.grad is not None
        }
        run.weight_gradients = {number: each for number, each in gradients.items() if each.allocation in left}
        run.input_gradient = _Made.of(gradient)
        results = [each.allocation for each in (run.input_gradient, *run.weight_gradients.values())]
        _require(len(results) == len(left) and left == set(results))

    # The blocks between

    def _open_pass(self, arguments: Hashable) -> list[_Run]:
        _require(bool(self._passes) and [run.arguments for run in self._passes[-1]] == [arguments])
        return self._passes[-1]

    def _repeat(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        hidden, arguments = _split(args, kwargs)
        if running_node_number() is not None:  # its region has fetched the input, and wants what was saved
            _require(self._offloads)
            first = self._passes[-1][0]
            make = partial(first.output.again, self._tracer, self._ledger.allocate(0, "temporaries", ""))
            output = _Repeated.apply(hidden, make, True, None)
            return mapped(first.result, _Made, lambda _: output)
        runs = self._open_pass(self._with_changes(block, arguments))
        first = runs[0]
        copies = self._ledger.repeat(first.forward, {}, first.path, self._paths[block])
        for each in filter(self._inner.__contains__, first.forward.made):
            _require(each.died == NEVER)
            self._ledger.release_with(each, copies[each])  # if not in backward, then as autocast's cache is
        made = [copies[each] for each in first.forward.made]
        saves = self._offloads or first.input.died == NEVER
        backward = partial(self._repeat_backward, block, runs, made)
        make = partial(first.output.again, self._tracer, copies[first.output.allocation])
        output = _Repeated.apply(hidden, make, saves, backward)
        return mapped(first.result, _Made, lambda _: output)

    def _repeat_backward(
        self, block: nn.Module, runs: list[_Run], made: list[Allocation], gradient: Tensor, saved: Any
    ) -> Tensor:
        last = runs[-1]
        if len(runs) < 2 or last.backward is None or last.output_gradient is None:
            raise Unlike
        del last.host_copies[-1:]
        freed = set(last.backward.order)
        copies = dict(zip(last.forward.made, made, strict=True))
        given = {last.output_gradient: gradient} | (
            {} if self._offloads else dict(zip([last.input], saved, strict=False))
        )
        _require(self._offloads or (last.input in freed) == bool(saved))
        for like, tensor in given.items():
            copies[like] = info_of(tensor).allocation
            self._freed_early += [weakref.ref(info_of(tensor))] * (like in freed)
        _require(all(copies[each].died == NEVER for each in freed.intersection(copies)))
        self._tracer.settle()
        copies = self._ledger.repeat(last.backward, copies, last.path, self._paths[block])
        for number, weight in enumerate(block.parameters()):
            if each := last.weight_gradients.get(number):
                weight.grad = each.again(self._tracer, copies[each.allocation])
        return last.input_gradient.again(self._tracer, copies[last.input_gradient.allocation])


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, make: Callable[[], Tensor], saves: bool, backward: Any) -> Tensor:
        ctx.save_for_backward(*[hidden] * saves)
        ctx.repeat = backward
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.repeat(gradient, ctx.saved_tensors), None, None, None


def _split(args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Hashable]:
    """The one input that differs from block to block, and all that must be the same about the calls."""
    tensors = leaves((args, kwargs), Tensor)
    _require(bool(tensors) and all(isinstance(each, ShapeTensor) for each in tensors))
    hidden = next((each for each in tensors if each.requires_grad), tensors[0])
    _require(not any(each.requires_grad for each in tensors if each is not hidden))
    return hidden, _described((args, kwargs, torch.is_grad_enabled()), hidden)


def _described(value: Any, hidden: Tensor) -> Any:
    if isinstance(value, Tensor):
        return Layout.of(value), value.requires_grad, value is hidden or info_of(value).allocation
    if type(value) in (list, tuple, dict):
        return [_described(each, hidden) for each in (value.items() if type(value) is dict else value)]
    return value if type(value) in ATOMS else id(value)


def _objects_in(result: Any) -> bool:
    items = result if type(result) in (list, tuple) else [result]
    return not all(each is None or isinstance(each, Tensor) for each in items)


def _require(holds: bool) -> None:
    if not holds:
        raise Unlike
