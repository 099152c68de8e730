import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import ckconf
from ckconf.errors import CkconfWarning
from tests import zoo
from tests.hazards.case import D, Does, mlp
from tests.runtime.support import Block, Chain, allocations, held_by_forward, policy, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)


class Normed(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)


class Breaks(Normed):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.tanh()


def assert_same_state(model, plain):
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


def whole(model, **options):
    return torch.compile(model, **options)


def in_place_by_block(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def wrapped_by_block(model, **options):
    model.blocks = nn.ModuleList(torch.compile(block, **options) for block in model.blocks)
    return model


@pytest.mark.parametrize("compile_it", [whole, in_place_by_block, wrapped_by_block])
@pytest.mark.parametrize("apply_first", [True, False])
@pytest.mark.parametrize(("mode", "share"), [("full", 0.3), ("selective", 0.65)])
def test_compiled_regions_save_memory_in_one_graph(compile_it, apply_first, mode, share):
    plain, x = Chain(4, 16, Normed), torch.randn(512, 16)
    model = copy.deepcopy(plain)
    if apply_first:
        ckconf.apply(model, policy(mode=mode))
    model = compile_it(model, backend="aot_eager", fullgraph=True)
    if not apply_first:
        ckconf.apply(model, policy(mode=mode))
    train(model, x)
    train(plain, x)
    assert held_by_forward(model, x) < share * held_by_forward(plain, x)
    assert_same_state(model, plain)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_inductor_gives_the_same_gradients(mode):
    plain, x = Chain(1, 16, Normed), torch.randn(64, 16)
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(mode=mode))
    train(torch.compile(model, fullgraph=True), x)
    train(plain, x)
    assert_same_state(model, plain)


def centres(self, x):
    centred = (x - self.state.T.mean(1)).tanh()
    with torch.no_grad():
        self.state.lerp_(centred.mean(0) + 1, 0.5)
    return centred


def counts(self, x):
    self.state += 1
    return (x + self.state).sin()


def reads(self, x):
    return (x - self.state.mean(0)).tanh()


STATEFUL = {
    "small buffer": lambda: Does(centres, state=torch.randn(2, D)),
    "large buffer": lambda: Does(centres, state=torch.randn(4096, D)),
    "weight": lambda: Does(centres, state=nn.Parameter(torch.randn(2, D))),
    "counter": lambda: Does(counts, state=torch.zeros(())),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(D, D)),
    "batch norm": lambda: nn.BatchNorm1d(D),
}


def assert_trains_as_plain(make, mode, backend, loss, calls=lambda model, x: model(x)):
    plain, x = nn.Sequential(mlp(make())), torch.randn(6, D, requires_grad=True)
    model = copy.deepcopy(plain)
    ckconf.apply(model, {"rules": {"block": {"match": {"name": "0"}, "mode": mode}}})
    for each, call in ((plain, calls), (model, torch.compile(calls, backend=backend, fullgraph=True))):
        for _ in range(2):
            loss(each, call, x).backward()
    assert_same_state(model, plain)


def once(model, call, x):
    return call(model, x).square().sum()


def twice(model, call, x):
    return once(model, call, x) + once(model, call, x * 2)


@pytest.mark.parametrize("loss", [once, twice])
@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize("state", STATEFUL)
def test_backward_recomputes_from_the_state_that_forward_read(state, mode, loss):
    assert_trains_as_plain(STATEFUL[state], mode, "aot_eager", loss)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager_default_partitioner"])
@pytest.mark.parametrize("state", ["large buffer", "counter", "spectral norm"])
def test_and_does_so_with_other_backends(state, backend):
    assert_trains_as_plain(STATEFUL[state], "full", backend, twice)


def test_the_eager_backend_updates_state_once_and_says_that_it_saves_nothing():
    with pytest.warns(CkconfWarning, match="save no memory"):
        assert_trains_as_plain(STATEFUL["small buffer"], "full", "eager", twice)


def then_updates(model, x):
    output = model(x)
    model[0][1].state.add_(1)
    return output


def test_the_graph_may_update_a_buffer_after_the_region():
    assert_trains_as_plain(
        lambda: Does(reads, state=torch.randn(4096, D)), "full", "aot_eager", once, then_updates
    )


def test_a_small_buffer_may_be_updated_outside_the_graph_before_backward():
    def loss(model, call, x):
        value = once(model, call, x)
        model[0][1].state.add_(1)
        return value

    assert_trains_as_plain(lambda: Does(reads, state=torch.randn(2, D)), "full", "aot_eager", loss)


def test_a_region_with_a_graph_break_still_updates_its_state_once():
    plain, x = Chain(3, 16, Breaks), torch.randn(512, 16)
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy())
    compiled = torch.compile(model, backend="aot_eager")
    with pytest.warns(CkconfWarning, match="runs uncompiled"):
        train(compiled, x)
    train(plain, x)
    assert held_by_forward(compiled, x) < 0.3 * held_by_forward(plain, x)
    assert_same_state(model, plain)


def test_a_block_whose_class_is_allowed_in_the_graph_is_compiled():
    @torch.compiler.allow_in_graph
    class Allowed(Block):
        pass

    model = Chain(2, 16, Allowed)
    handle = ckconf.apply(model, policy())
    train(in_place_by_block(model, backend="aot_eager", fullgraph=True), torch.randn(64, 16))
    assert (counters["stats"]["unique_graphs"], list(handle.notes)) == (1, [])


def test_a_transformer_with_a_cache_compiles_whole():
    plain, batch, loss = zoo.build("llama", layers=3, use_cache=True)
    model = copy.deepcopy(plain)
    ckconf.apply(model, "full")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    held = []
    for each in (compiled, plain):
        loss(each, batch).backward()
        held.append(allocations(lambda each=each: loss(each, batch))[0][-1])
    assert held[0] < 0.5 * held[1]
    assert_same_state(model, plain)
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


@pytest.mark.parametrize(
    "rule", [{"group": 2}, {"offload": "disk"}, {"drop_output": True}, {"mode": "reentrant"}]
)
def test_what_the_compiler_cannot_do_is_reported(rule):
    plain, x = Chain(2, 16), torch.randn(64, 16)
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(**rule))
    with pytest.warns(CkconfWarning, match="torch.compile does without"):
        train(torch.compile(model, backend="aot_eager", fullgraph=True), x)
    train(plain, x)
    assert_same_state(model, plain)


@pytest.mark.parametrize(
    "rule", [{"group": 2}, {"offload": "disk"}, {"mode": "selective"}, {"mode": "reentrant"}]
)
def test_a_region_may_hold_compiled_submodules(rule):
    plain = Chain(2, 16, lambda width: nn.Sequential(Normed(width)))
    model, x = copy.deepcopy(plain), torch.randn(64, 16)
    ckconf.apply(model, policy(**rule))
    for block in model.blocks:
        block[0].compile(backend="aot_eager")
    train(model, x, 3)
    train(plain, x, 3)
    assert_same_state(model, plain)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["selective", "full"])
def test_and_may_do_so_under_ddp(mode):
    plain = Chain(2, 64, lambda width: nn.Sequential(nn.LayerNorm(width), Normed(width)))
    model, x = copy.deepcopy(plain), torch.randn(64, 64)
    ckconf.apply(model, policy(mode=mode))
    for block in model.blocks:
        block[1].compile(backend="aot_eager")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        train(nn.parallel.DistributedDataParallel(model), x, 3)
    finally:
        torch.distributed.destroy_process_group()
    train(plain, x, 3)
    assert_same_state(model, plain)


def test_reentrant_may_hold_a_function_that_is_compiled_as_one_graph():
    def model():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Identity()))
        layers[1][1].forward = torch.compile(lambda x: x.sin() * x, fullgraph=True, backend="aot_eager")
        return layers

    plain, wrapped, x = model(), model(), torch.randn(4, 8)
    handle = ckconf.apply(wrapped, {"rules": {"block": {"match": {"name": "1"}, "mode": "reentrant"}}})
    for each in (plain, wrapped) * 4:
        each(x).sum().backward()
    assert_same_state(wrapped, plain)
    assert not handle.notes
