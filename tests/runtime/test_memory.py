"""What regions hold, and when they let go, by the allocator's count."""

import gc
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import ckconf
from tests.hazards.signatures import CacheLayer
from tests.runtime.support import (
    Block,
    Chain,
    Hidden,
    allocations,
    collector_off,
    held_by_forward,
    peak_of,
    policy,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

ROWS, WIDTH = 1024, 16
INPUT = ROWS * WIDTH * 4
RULES = {
    "full": {},
    "selective": {"mode": "selective"},
    "reentrant": {"mode": "reentrant"},
    "grouped": {"group": 2},
    "dropped": {"mode": "selective", "keep": ["attention"], "drop_output": True},
    "disk": {"offload": "disk"},
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(ROWS, WIDTH)


def chain(depth=4, block=Block, **rule):
    model = Chain(depth, WIDTH, block)
    ckconf.apply(model, policy(**rule))
    return model


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_a_region_holds_its_input_and_nothing_else(x, mode, earlier_steps):
    model = chain(mode=mode)
    train(model, x, earlier_steps)
    assert held_by_forward(model, x) == pytest.approx(4 * INPUT, abs=256)


def test_full_peaks_no_higher_than_torchs_checkpoint(x):
    class Bare(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    ours, theirs = chain(8), Chain(8, WIDTH, Bare)
    for each in (ours, theirs):
        train(each, x, 2)
        each.zero_grad()  # the profiler counts the freeing of an older tensor only by chance
    assert peak_of(lambda: train(ours, x)) <= peak_of(lambda: train(theirs, x))


@pytest.mark.parametrize("mode", ["full", "reentrant"])
def test_recomputed_activations_are_freed_as_the_regions_backward_ends(x, mode):
    model = chain(mode=mode)
    train(model, x, 2)
    made, alive = Hidden(), []  # a snapshot would take a replay's entries out of a list

    def count_alive_when_gradient_arrives(_, args):
        args[0].register_hook(
            lambda _: alive.append((len(made), sum(r() is not None for r in made.values())))
        )

    def note(_, args, output):
        made[len(made)] = weakref.ref(output.untyped_storage())

    for block in model.blocks:
        block.up.register_forward_hook(note)
        block.register_forward_pre_hook(count_alive_when_gradient_arrives)
    with collector_off():
        model(x).backward()
    assert alive == [(5, 0), (6, 0), (7, 0), (8, 0)]


@pytest.mark.parametrize("rule", [{}, {"mode": "selective", "keep": ["attention"]}])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_only_one_regions_activations_are_back_at_a_time(x, rule, retain_graph):
    def peak(depth):
        model = chain(depth, **rule)
        train(model, x, 2)
        return peak_of(lambda: model(x).backward(retain_graph=retain_graph))

    assert peak(12) - peak(4) == pytest.approx(8 * INPUT, rel=0.1)


class WithTable(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("table", torch.randn(20 * ROWS, width))

    def forward(self, x):
        return super().forward(x * self.table[: len(x)])


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_a_large_constant_buffer_is_never_copied(x, mode):
    model = chain(2, WithTable, mode=mode)
    peaks = [peak_of(lambda: train(model, x)) for _ in range(4)]
    assert max(peaks) < min(peaks) + 20 * INPUT / 2
    assert held_by_forward(model, x) < 20 * INPUT


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_nor_is_one_in_numpys_memory_after_the_first_steps(x, mode):
    models = [chain(2, WithTable, mode=mode) for _ in range(2)]
    for block in models[1].blocks:
        block.table = torch.from_numpy(block.table.numpy().copy())
    for model in models:
        train(model, x, 2)
    assert peak_of(lambda: train(models[1], x)) < peak_of(lambda: train(models[0], x)) + INPUT


def parametrized_for_one_call(layer):
    """As peft adapts a mixture's experts. It moves the weight's version, and leaves its values."""

    def forward(x):
        parametrize.register_parametrization(layer, "weight", nn.Tanh())
        try:
            return nn.functional.linear(x, layer.weight, layer.bias)
        finally:
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)

    layer.forward = forward


DERIVED_WEIGHTS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "spectral_norm": nn.utils.spectral_norm,
    "cached": parametrizations.weight_norm,
    "for one call": parametrized_for_one_call,
}


@pytest.mark.parametrize("derive", DERIVED_WEIGHTS.values(), ids=DERIVED_WEIGHTS)
@pytest.mark.parametrize("frozen", [False, True])
def test_derived_weights_cost_no_more_than_under_torchs_checkpoint(derive, frozen):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(6)))
    for block in model:
        block[0].weight.requires_grad_(not frozen)
        derive(block[0])

    def step(call):
        def loss(model, x):
            with parametrize.cached():
                for block in model:
                    x = call(block, x)
            return x.square().mean()

        return ckconf.Step(torch.randn(16, 128), loss)

    ours, rule = step(nn.Module.__call__), policy(r"\d")
    peak = ckconf.measure(model, ours, rule).peak_bytes
    assert peak <= 1.02 * ckconf.measure(model, step(partial(checkpoint, use_reentrant=False))).peak_bytes
    assert ckconf.estimate(model, ours, rule).peak_bytes == pytest.approx(peak, rel=0.02)
    assert ckconf.verify(model, ours, rule).ok


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_an_input_overwritten_afterwards_is_estimated(x, mode):
    class AddsInPlace(Chain):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x += block(x)
            return x.mean()

    model = AddsInPlace(4, WIDTH, lambda width: nn.Sequential(nn.Tanh(), Block(width)))
    arguments = model, ckconf.Step(x, AddsInPlace.__call__), policy(mode=mode)
    measured = ckconf.measure(*arguments).peak_bytes
    assert ckconf.estimate(*arguments).peak_bytes == pytest.approx(measured, rel=0.02)


def test_reentrant_is_estimated_as_it_runs_when_it_returns_a_view_of_a_view(x):
    class Reshapes(Block):
        def forward(self, x):
            return super().forward(x).view(8, -1, WIDTH).flatten(0, 1)

    arguments = Chain(3, WIDTH, Reshapes), ckconf.Step(x, Chain.__call__), policy(mode="reentrant")
    measured = ckconf.measure(*arguments).peak_bytes
    assert ckconf.estimate(*arguments).peak_bytes == pytest.approx(measured, rel=0.01)


def test_a_lazy_conjugate_is_estimated():
    class Filter(nn.Linear):
        def forward(self, x):
            spectrum = torch.fft.rfft(super().forward(x))
            return torch.fft.irfft(spectrum * (spectrum * 2).conj())

    model = Chain(3, 64, lambda width: Filter(width, width))
    arguments = model, ckconf.Step(torch.randn(ROWS, 64), Chain.__call__), policy()
    measured = ckconf.measure(*arguments).peak_bytes
    assert ckconf.estimate(*arguments).peak_bytes == pytest.approx(measured, rel=0.02)


def test_the_python_that_a_call_runs_does_not_grow_with_the_depth_of_a_cache():
    class Reads(Block):
        def forward(self, x, cache):
            return super().forward(x)

    def functions_called(depth):
        model, x, calls = chain(1, Reads), torch.randn(4, WIDTH), []
        cache = [CacheLayer() for _ in range(depth)]
        for layer in cache:
            layer.keys = torch.ones(1)
        for step in range(3):
            sys.setprofile((lambda frame, event, _: calls.append(event)) if step == 2 else None)
            model.blocks[0](x, cache).sum().backward()
            sys.setprofile(None)
        return calls.count("call")

    functions_called(16)  # it fills caches
    assert functions_called(128) <= functions_called(16)


@every_rule
def test_memory_is_flat_without_the_cycle_collector(rule):
    model, x = chain(2, **rule), torch.randn(32, WIDTH)
    train(model, x, 3)
    with collector_off():
        totals, _ = allocations(lambda: (train(model, x, 20), model.zero_grad()))
    assert totals[-1] <= 0


@pytest.mark.slow
@every_rule
def test_no_python_object_piles_up_over_500_steps(rule):
    model, x = chain(2, **rule), torch.randn(32, WIDTH)
    train(model, x, 5)
    with collector_off():
        before = len(gc.get_objects())
        totals, _ = allocations(lambda: (train(model, x, 500), model.zero_grad()))
        assert len(gc.get_objects()) - before < 400
    assert totals[-1] <= 0


class Caching(Block):
    def forward(self, x, cache):
        cache.append(x.sin())
        self.latest = super().forward(x + cache[-1])
        return self.latest * 2


@every_rule
def test_a_forward_with_no_backward_leaves_nothing(x, rule):
    model = chain(3, Caching, **rule)

    def forwards():
        for _ in range(3):
            hidden, cache = model.stem(x), []
            for block in model.blocks:
                hidden = block(hidden, cache)
        for block in model.blocks:
            del block.latest

    with collector_off():
        assert allocations(forwards)[0][-1] == 0


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        raise torch.OutOfMemoryError("in backward")


class Fragile(Block):
    fails = None

    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        hidden = nn.functional.dropout(self.up(self.norm(x)))
        if Fragile.fails == "forward" or (
            Fragile.fails == "replay" and torch._C._current_graph_task_id() != -1
        ):
            raise torch.OutOfMemoryError(f"in {Fragile.fails}")
        return x + self.down((Fails.apply(hidden) if Fragile.fails == "backward" else hidden).tanh())


@every_rule
@pytest.mark.parametrize("when", ["forward", "backward", "replay"])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_after_an_error_nothing_stays_held_and_the_next_step_is_right(
    x, rule, when, earlier_steps, monkeypatch
):
    if when == "replay" and rule.get("mode") == "selective":
        pytest.skip("selective does not call forward again")
    model = chain(3, Fragile, **rule)
    train(model, x, earlier_steps)
    model.zero_grad()

    def failing_step():
        try:
            model(x).backward()
        except torch.OutOfMemoryError as error:
            assert str(error) == f"in {when}"
        else:
            pytest.fail("no error")
        model.zero_grad()
        torch.ones(1, requires_grad=True).sum().backward()  # autograd's own queue holds on until the next run

    with collector_off(), monkeypatch.context() as patch:
        patch.setattr(Fragile, "fails", when)
        assert allocations(failing_step)[0][-1] == 0

    plain = Chain(3, WIDTH, Fragile)
    plain.load_state_dict(model.state_dict())
    for each in (model, plain):
        torch.manual_seed(1)
        train(each, x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@every_rule
def test_deleting_a_model_frees_it_at_once(x, rule):
    model = Chain(2, WIDTH)
    ckconf.apply(model, policy(**rule))
    train(model, x)  # whose imports leave garbage that refers to their callers
    gc.collect()
    weight = weakref.ref(model.blocks[0].up.weight)
    with collector_off():
        train(model, x, 2)
        del model
        assert weight() is None
