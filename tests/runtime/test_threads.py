"""Other threads and Ctrl-C. Each test forces the bad moment, and waits for no race."""

import ast
import copy
import itertools
import random
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

import ckconf
from benchmarks.harness import differences, observe, seed
from ckconf import runtime
from tests.runtime.support import Block, Chain, policy, train

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

ROWS, WIDTH = 160, 8
DRAWS = {
    "python": lambda: random.random(),
    "gauss": lambda: random.gauss(),
    "numpy": lambda: np.random.rand(),
}


@pytest.fixture
def x():
    seed()
    return torch.randn(ROWS, WIDTH)


@pytest.fixture
def idle_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


class Interleaves:
    """A forward hook that lets another thread run `action`, for as long as nothing blocks it."""

    def __init__(self, action):
        self.action, self.threads = action, []
        self.lock = threading.Lock()  # so that a replay does not roll it back

    def finish(self):
        for thread in self.threads:
            thread.join()

    def __call__(self, *_):
        self.threads.append(thread := threading.Thread(target=self.action))
        thread.start()
        thread.join(0.02)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("mode", ["full", "reentrant"])
def test_a_loaders_thread_draws_what_it_would_without_a_policy(x, idle_thread, draw, mode):
    if draw is DRAWS["numpy"] and np.lib.NumpyVersion(np.__version__) < "2.4.0":
        pytest.skip("the generator's lock is not reentrant")
    model, drawn = Chain(1, WIDTH), []
    ckconf.apply(model, policy(mode=mode))
    model.blocks[0].up.register_forward_hook(loader := Interleaves(lambda: drawn.append(draw())))
    seed()
    for _ in range(3):
        train(model, x)
        loader.finish()
    seed()
    assert drawn == [draw() for _ in range(6)]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("first_call", [1, 3])
def test_a_regions_own_draws_are_replayed_while_other_threads_live(x, idle_thread, draw, first_call):
    class Draws(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x + draw() if self.calls >= first_call else x)

    def run(rule):
        seed()
        model = Chain(2, WIDTH, Draws)
        ckconf.apply(model, rule)
        return observe(model, lambda model: train(model, x))

    assert differences(run("none"), run(policy())) == []
    assert sys.getprofile() is None


def test_a_second_thread_never_updates_the_buffers_of_a_replay(x):
    model = Chain(
        1, WIDTH, lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 1))
    )
    ckconf.apply(model, policy())
    other = Interleaves(lambda: model(x))
    model.blocks[0][1].register_forward_hook(lambda *_: None if runtime.replaying() is None else other())
    for _ in range(3):
        train(model, x)
        other.finish()
    assert model.blocks[0][0].num_batches_tracked == 6


def test_two_threads_that_share_a_generator_are_refused(x):
    model = Chain(1, WIDTH, lambda width: nn.Sequential(nn.Tanh(), nn.Dropout(), nn.Linear(width, 1)))
    ckconf.apply(model, policy())
    train(model, x, 5)
    (other := Interleaves(lambda: model(x)))()
    other.finish()
    thief = Interleaves(lambda: torch.rand(1))
    model.blocks[0][0].register_forward_hook(lambda *_: None if runtime.replaying() else thief())
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        train(model, x)


class Stateful(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(nn.functional.dropout(x))


def interrupted(function, at):
    """Raise `KeyboardInterrupt` at that line of those which the runtime runs. False if there are fewer."""
    lines, package = itertools.count(), str(Path(ckconf.__file__).parent)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package) or "finalizer" in frame.f_code.co_filename:
            return None
        # As a `with` block ends, Python looks for signals only once it has called `__exit__`.
        if event == "line" and not is_with_statement(frame) and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def is_with_statement(frame):
    return frame.f_lineno in with_lines(frame.f_code.co_filename)


@cache
def with_lines(file):
    statements = [node for node in ast.walk(ast.parse(Path(file).read_text())) if isinstance(node, ast.With)]
    return {line for node in statements for line in range(node.lineno, node.body[0].lineno)}


def global_state(model):
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        _get_current_dispatch_mode_stack(),
        is_in_torch_dispatch_mode(),
        torch.overrides._get_current_function_mode_stack(),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        runtime.replaying(),
        [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()],
        [id(tensor) for tensor in (*model.parameters(), *model.buffers())],
    )


INTERRUPTED = {
    "full": {},
    "selective": {"mode": "selective", "keep": [{"ops": "matmul", "in": "up"}]},
    "reentrant": {"mode": "reentrant"},
}


@pytest.mark.parametrize("rule", INTERRUPTED.values(), ids=INTERRUPTED)
@pytest.mark.parametrize("stride", [499, pytest.param(23, marks=pytest.mark.slow)])
def test_an_interrupt_anywhere_leaves_nothing_behind(x, rule, stride):
    plain = Chain(1, WIDTH, Stateful)
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(**rule))
    train(model, x)
    before, block = global_state(model), model.blocks[0]
    for at in itertools.count(0, stride):
        was_interrupted = interrupted(lambda: model(x), at)
        assert global_state(model) == before
        loss, calls, draws = model(x), block.calls, torch.get_rng_state()
        was_interrupted |= interrupted(loss.backward, at)
        assert global_state(model) == before
        assert block.calls == calls
        assert torch.equal(torch.get_rng_state(), draws)
        if not was_interrupted:
            break
    assert at > 0
    plain.load_state_dict(model.state_dict())
    for each in (plain, model):
        seed()
        train(each, x)
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("inner", ["full", "selective"])
def test_a_region_inside_a_replay_draws_as_it_first_did_while_another_thread_lives(inner):
    class Draws(nn.Linear):
        def forward(self, x):
            return super().forward(x * random.random()).tanh()

    def build():
        seed()
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), Draws(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))

    def step(model):
        loss = model(torch.randn(ROWS, WIDTH)).square().mean()
        loss.backward()
        return loss

    rules = {
        "whole": {"match": {"name": "()"}, "nested": True},
        "part": {"match": {"name": "1"}, "mode": inner},
    }
    expected, model = observe(build(), step, steps=3), build()
    ckconf.apply(model, {"rules": rules})
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        assert differences(expected, observe(model, step, steps=3), 0.0) == []
    finally:
        done.set()
