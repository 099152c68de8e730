"""`compile: true`. Each test asserts the notes, since a region that falls back trains correctly too."""

import copy
import functools
import gc
import io
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from benchmarks.measuring import peak_bytes
from ckconf._torch.graphs import MOST_GRAPHS
from ckconf.runtime import regions
from tests.compiling import without_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")]

WIDTH, ROWS, DEPTH = 64, 256, 4
UNIT = WIDTH * ROWS * 4  # the bytes of a block's input


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.up(x)))


class Block(nn.Module):
    def __init__(self, chance=0.0):
        super().__init__()
        self.norm, self.mlp, self.drop = nn.LayerNorm(WIDTH), Mlp(), nn.Dropout(chance)

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x))).tanh()


def stack(make=Block, depth=DEPTH):
    torch.manual_seed(0)
    return nn.Sequential(*[make() for _ in range(depth)])


def rule(name=r"\d", **keys):
    return {"match": {"name": name}, "compile": True, **keys}


def compiled(model, offload_dir=None, **keys):
    return ckconf.apply(model, {"rules": {"blocks": rule(**keys)}}, offload_dir=offload_dir)


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1))


def square(output):
    return output.square().mean()


def step(model, rows=ROWS, loss=square):
    torch.manual_seed(2)
    model.zero_grad()
    loss(model(batch(rows).to(next(model.parameters()).dtype).requires_grad_())).backward()
    return [each.grad for each in model.parameters()], [*model.buffers()], torch.get_rng_state()


def graphs_of(model):
    return sum(each.count for each in {region.graphs for region in regions(model)})


@pytest.fixture(autouse=True)
def quick(request):
    if "kernels" in request.node.name:
        yield
    else:
        with without_kernels():
            yield


def held_by_forward(model):
    """In units of a block's input, by the allocator, without the batch and the output."""
    x, kept = batch().requires_grad_(), []

    def forward_and_a_mark():
        kept.append(model(x))
        torch.empty(100 * UNIT, dtype=torch.uint8)

    gc.collect()
    return peak_bytes(forward_and_a_mark) / UNIT - 100


@pytest.mark.parametrize(
    ("keys", "units"),
    [
        ({"mode": "full"}, 4),
        ({"mode": "reentrant"}, 4),
        ({"mode": "selective"}, 4 * (1 + 4 + 1)),
        ({"mode": "selective", "keep": [{"ops": "matmul", "in": r"mlp\.down"}]}, 4 * (1 + 1)),
        ({"mode": "selective", "keep": ["aten::bernoulli_"]}, 4 * (1 + 1 / 4)),
        ({"mode": "full", "group": 2}, 2),
    ],
)
def test_the_rule_decides_what_is_held_and_like_blocks_share_a_graph(keys, units, capsys):
    plain, model = (stack(lambda: Block(0.3)) for _ in range(2))
    handle = compiled(model, **keys)
    for _ in range(3):
        torch.testing.assert_close(step(model), step(plain))
    assert not handle.notes
    assert held_by_forward(model) == pytest.approx(units, abs=0.5)  # the rest is statistics and random state
    assert graphs_of(model) <= (2 if "group" in keys else 1)
    assert "Compiled " in str(handle) and "ckconf: compiled 0 (rule 'blocks') in " in capsys.readouterr().err


class EndsInDropout(Block):
    def forward(self, x):
        return x + self.drop(self.mlp(x))


@pytest.mark.parametrize(("keep", "units"), [(["matmul"], 5), (["matmul", "aten::bernoulli_"], 5.25)])
def test_dropouts_input_is_not_held_for_its_mask_at_any_length(keep, units):
    plain, model = (stack(lambda: EndsInDropout(0.3)) for _ in range(2))
    handle = compiled(model, mode="selective", keep=keep)
    for rows in (40, 72, ROWS):
        torch.testing.assert_close(step(model, rows), step(plain, rows))
    assert not handle.notes and graphs_of(model) == 2
    assert held_by_forward(model) == pytest.approx(DEPTH * units, abs=0.5)


def test_what_a_graph_holds_is_offloaded(tmp_path):
    plain, model = stack(depth=8), stack(depth=8)
    handle = compiled(model, tmp_path, mode="selective", offload="disk")
    for _ in range(3):
        torch.testing.assert_close(step(model, 8 * ROWS), step(plain, 8 * ROWS))
    peak = peak_bytes(lambda: step(model, 8 * ROWS))
    assert not handle.notes
    compiled(model, mode="selective")
    assert peak < 0.7 * peak_bytes(lambda: step(model, 8 * ROWS))


class Draws(Block):
    """No draw depends on another, and the first is used last."""

    def forward(self, x):
        late, early = torch.rand(4 * WIDTH, len(x)), x.new_empty(len(x), 1).bernoulli_(0.5)
        torch.rand(3)
        return super().forward(x * early) + F.dropout(x, 0.2) * late.mean(0)[:, None]


def test_real_kernels_draw_in_the_order_of_the_code():
    plain, model = (stack(lambda: Draws(0.3), 1) for _ in range(2))
    handle = compiled(model, mode="selective", keep=["aten::bernoulli_"])
    torch.testing.assert_close(step(model), step(plain))
    assert not handle.notes


class Fills(nn.Linear):
    """Fills tensors that are permuted or have gaps. The last mask follows an earlier one's strides."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        h = super().forward(x).T
        noise = [torch.empty_like(h) for _ in range(8)]
        noise[0].uniform_(-1, 2), noise[1].normal_(1, 2), noise[2].exponential_(), noise[3].exponential_()
        noise[4].geometric_(0.5), noise[5].log_normal_(0, 0.1), noise[6].bernoulli_(x.detach().sigmoid().T)
        noise[7].cauchy_().tanh_()
        gaps = x.new_zeros(h.shape)
        gaps[::2].normal_(), gaps[1::2, ::2].bernoulli_()
        h = F.alpha_dropout(F.dropout(h * 2, 0.3, inplace=True), 0.2, training=True)
        h = h * (sum(noise) + gaps + torch.bernoulli(h.detach(), 0.4)) / 8
        h = h * torch.randn_like(h) + torch.poisson(h.detach() * 0 + 2)
        return F.dropout(torch.empty_like(h).bernoulli_(0.8) * h, 0.3).T.tanh()


def test_real_kernels_fill_tensors_of_any_strides_with_the_same_numbers():
    plain, model = stack(Fills, 1), stack(Fills, 1)
    handle = compiled(model)
    torch.testing.assert_close(step(model), step(plain))
    assert not handle.notes


@pytest.mark.parametrize("keys", [{"mode": "none"}, {"mode": "selective", "keep": ["aten::bernoulli_"]}])
def test_fills_draw_the_same_numbers_at_any_length(keys):
    plain, model = stack(Fills, 2), stack(Fills, 2)
    handle = compiled(model, **keys)
    for rows in (40, 72, 24):
        torch.testing.assert_close(step(model, rows), step(plain, rows))
    assert not handle.notes


class RandomSlopes(Block):
    def forward(self, x):
        return F.dropout(F.rrelu(self.norm(x).T, training=True), 0.3).T


def test_rrelu_draws_the_same_slopes_compiled_or_not():
    plain, model = stack(RandomSlopes, 1), stack(RandomSlopes, 1)
    compiled(model)
    torch.testing.assert_close(step(model), step(plain))


class GatedByItsMaximum(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = F.gelu(super().forward(x))
            return (h * h.amax(0).sigmoid()).float()


@pytest.mark.parametrize("mode", ["none", "selective"])
def test_real_kernels_find_a_maximum_again_in_16_bits(mode):
    plain, model = stack(GatedByItsMaximum, 1), stack(GatedByItsMaximum, 1)
    handle = compiled(model, mode=mode)
    for found, expected in zip(step(model)[0], step(plain)[0], strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert not handle.notes


def test_real_kernels_are_as_near_to_float64_and_draw_the_same_masks():
    def make():
        return nn.Sequential(nn.BatchNorm1d(WIDTH), Block(0.3))

    def error(found):
        return sum((a - b).square().sum() for a, b in zip(found[0], truth[0], strict=True)).sqrt()

    truth, expected, model = step(stack(make, 2).double()), step(stack(make, 2)), stack(make, 2)
    handle = compiled(model, mode="selective")
    found = step(model, loss=lambda output: square(output.mul_(1)))
    assert not handle.notes and graphs_of(model) == 1
    assert error(found) <= 1.25 * error(expected)
    torch.testing.assert_close(found, expected)


def test_lengths_that_vary_need_one_more_graph_and_a_replay_gets_its_first_runs():
    def two_lengths(model):
        model.zero_grad()
        sum(square(model(batch(rows).requires_grad_())) for rows in (40, 24, 56, 72)).backward()
        return [each.grad for each in model.parameters()]

    plain, model = stack(), stack()
    handle = compiled(model, drop_output=True)
    torch.testing.assert_close(two_lengths(model), two_lengths(plain))
    assert not handle.notes and graphs_of(model) == 2


class Counts(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.name = ""

    def forward(self, x):
        self.name += "x"
        return super().forward(x) * len(self.name)


def test_a_module_that_needs_a_graph_for_each_call_stops_compiling():
    plain, model = stack(Counts, 1), stack(Counts, 1)
    handle = compiled(model, mode="none")
    for _ in range(MOST_GRAPHS + 3):
        torch.testing.assert_close(step(model), step(plain))
    assert graphs_of(model) == MOST_GRAPHS and f"more than {MOST_GRAPHS} graphs" in handle.notes[0]


def test_blocks_with_rates_of_their_own_do_not_use_up_each_others_graphs():
    chances = iter(range(1, MOST_GRAPHS + 2))
    model = stack(
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(next(chances) / 20)), MOST_GRAPHS + 1
    )
    handle = compiled(model)
    step(model)
    assert not handle.notes and graphs_of(model) == MOST_GRAPHS + 1


class Branches(Block):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("make", "keys", "cause", "units"),
    [
        (Branches, {}, "the compiler stopped with", 4),
        (Block, {"mode": "selective", "keep": [], "drop_output": True}, "cannot make its output again", 1),
        (Block, {"offload_weights": "disk"}, "weights are offloaded", None),
    ],
)
def test_what_cannot_be_compiled_runs_with_its_whole_rule_and_says_so(make, keys, cause, units, tmp_path):
    plain, model = stack(make), stack(make)
    for each in (*plain, *model):
        each.mlp.requires_grad_("offload_weights" not in keys)
    handle = compiled(model, tmp_path, **keys)
    for _ in range(3):
        torch.testing.assert_close(step(model), step(plain), rtol=0, atol=0)
    (note,) = handle.notes
    assert "runs uncompiled, with its whole rule" in note and cause in note
    assert units is None or held_by_forward(model) == pytest.approx(units, abs=0.5)


def test_a_hook_on_one_of_the_like_blocks_is_not_skipped():
    plain, model = stack(), stack()
    handle = compiled(model)
    step(model)
    for each in (plain, model):
        each[2].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    torch.testing.assert_close(step(model), step(plain))
    assert not handle.notes


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = Mlp(), Mlp()

    def forward(self, x):
        return self.used(x), self.unused(x)


class AddsInPlace(TwoStreams):
    def __init__(self):
        super().__init__()
        self.added = Mlp()

    def forward(self, x):
        used, unused = super().forward(x)
        used.add_(self.added(x))
        return used, unused, unused.T


@pytest.mark.parametrize("make", [TwoStreams, AddsInPlace])
def test_only_weights_behind_an_unused_result_get_no_gradient(make):
    plain, model = stack(make, 1), stack(make, 1)
    handle = compiled(model)
    for notes in (0, 1):
        found, expected = (step(each, loss=lambda results: square(results[0])) for each in (model, plain))
        torch.testing.assert_close(found, expected)
        assert len(handle.notes) == notes and model[0].unused.up.weight.grad is None


def test_two_results_stay_compiled_while_both_are_used_and_share_one_backward():
    plain, model = stack(TwoStreams, 1), stack(TwoStreams, 1)
    handle = compiled(model)
    for _ in range(2):
        torch.testing.assert_close(
            *(step(each, loss=lambda pair: square(sum(pair))) for each in (model, plain))
        )
    assert not handle.notes
    first, second = model(batch())
    square(first).backward()
    with pytest.raises(ckconf.RecomputeError, match="one backward for all"):
        square(second).backward()


class Logs(Block):
    def forward(self, x):
        self.entropy = torch.special.entr((1e4 * self.mlp(x)).softmax(-1)).sum()
        return super().forward(x)


def test_an_unused_result_leaves_no_nan_in_the_gradients():
    compiled(model := stack(Logs, 1))
    with pytest.raises(ckconf.RecomputeError, match="Detach that result"):
        step(model)
    torch.testing.assert_close(step(model), step(stack(Logs, 1)))


def test_a_tensor_from_the_middle_retains_its_whole_gradient():
    def gradient(model):
        seen = []
        model[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output))
        output = model(batch())
        seen[0].retain_grad()
        (square(output) + square(seen[0])).backward()
        return seen[0].grad

    handle = compiled(model := stack(depth=1))
    torch.testing.assert_close(gradient(model), gradient(stack(depth=1)))
    assert "feeds another" in handle.notes[0]


@pytest.mark.parametrize("rest", [lambda: nn.Linear(8, 8), lambda: nn.Flatten(1)], ids=["product", "view"])
@pytest.mark.parametrize("first", [nn.Identity, nn.Tanh])
def test_and_so_does_a_view(first, rest):
    def block():
        return nn.Sequential(first(), nn.Unflatten(1, (8, 8)), rest())

    def gradient(model):
        seen = []
        model[0][1].register_forward_hook(lambda module, args, output: seen.append(output))
        output = model(batch().requires_grad_())
        seen[0].retain_grad()
        (output.square().sum() + seen[0].sum()).backward()
        return seen[0].grad

    handle = compiled(model := stack(block, 1))
    torch.testing.assert_close(gradient(model), gradient(stack(block, 1)))
    assert "feeds another" in handle.notes[0]


@functools.lru_cache
def table():
    return torch.randn(WIDTH)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, random.sample(range(WIDTH), WIDTH)],
        lambda x: x * torch.from_numpy(np.random.rand(WIDTH)).float(),
        lambda x: x * table(),
    ],
    ids=["random", "numpy", "lru_cache"],
)
def test_draws_that_the_compiler_would_change_are_those_of_the_plain_model(change):
    class Changes(Block):
        def forward(self, x):
            return super().forward(change(x))

    def steps(model):
        random.seed(0), np.random.seed(0), table.cache_clear()
        return [step(model) for _ in range(2)]

    handle = compiled(model := stack(Changes, 2), mode="selective")
    torch.testing.assert_close(steps(model), steps(stack(Changes, 2)))
    assert "runs uncompiled" in handle.notes[0]


def test_a_late_hook_for_all_modules_is_not_skipped():
    plain, model = stack(depth=1), stack(depth=1)
    compiled(model)
    step(model)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: 2 * output):
        torch.testing.assert_close(step(model), step(plain))


def test_real_kernels_of_a_chunked_cross_entropy_take_the_estimated_memory_and_check_the_classes():
    def loss(model, x, classes=10_000):
        return F.cross_entropy(model(x), torch.arange(ROWS) * (classes // ROWS))

    plain, model = (stack(lambda: nn.Linear(WIDTH, 10_000), 1) for _ in range(2))
    handle, x = compiled(model, mode="chunked_loss", rows=128), batch()
    estimate = ckconf.estimate(plain, ckconf.Step(x, loss), handle.policy)
    for each in (plain, model):
        loss(each, x).backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    model.zero_grad()
    peak = peak_bytes(lambda: loss(model, x).backward()) + estimate.resident_bytes
    assert not handle.notes and peak == pytest.approx(estimate.peak_bytes, rel=0.05)
    with pytest.raises(RuntimeError, match="out of bounds"):
        loss(model, x, classes=20_000)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: F.cross_entropy(logits.float(), torch.arange(ROWS) % 50),
        lambda logits: (logits.tanh() * 3).logsumexp(-1).mean(),
    ],
)
def test_tiles_and_a_chunked_loss_are_compiled_inside_a_block(loss):
    plain, model = (stack(depth=2).append(nn.Linear(WIDTH, 50)) for _ in range(2))
    rules = {
        "blocks": rule("[01]", nested=True),
        "mlp": {"match": {"name": r"\d\.mlp"}, "mode": "tiled", "rows": 64},
        "head": rule("2", mode="chunked_loss", rows=64),
    }
    handle = ckconf.apply(model, {"rules": rules})
    for _ in range(2):
        torch.testing.assert_close(step(model, loss=loss), step(plain, loss=loss))
    (note,) = handle.notes
    assert "regions inside it" in note
    counts = {region.spec.rule: region.graphs.count for region in regions(model)}
    assert counts["mlp"] == 2 and counts["head"] >= 1  # a tile's forward, and its backward


def test_a_compiled_tile_runs_no_more_matmuls_than_an_uncompiled_one():
    def matmuls(is_compiled):
        model = stack(Mlp, 1)
        compiled(model, mode="tiled", rows=64, compile=is_compiled)
        for _ in range(3):
            with torch.profiler.profile() as profile:
                step(model)
        assert graphs_of(model) == 2 * is_compiled
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    assert matmuls(True) <= matmuls(False)


def test_under_the_users_own_compile_the_whole_rule_stays():
    plain, model = stack(), stack()
    handle = compiled(model, group=2)
    whole = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        torch.testing.assert_close(step(whole), step(plain))
    assert not handle.notes and graphs_of(model)
    assert held_by_forward(whole) == pytest.approx(2, abs=0.5)


def test_the_users_fullgraph_is_refused_by_a_rule_that_leaves_the_graph():
    torch.compiler.reset()
    model = stack()
    compiled(model, group=2)
    model.compile(backend="aot_eager", fullgraph=True)
    with pytest.raises(ckconf.CkconfError, match=r"rule 'blocks'.*`group`.*Drop `fullgraph=True`"):
        step(model)


def test_copies_compile_afresh_and_remove_leaves_the_plain_model():
    plain, model = stack(), stack()
    handle = compiled(model)
    step(model)
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert graphs_of(other) == 0
        torch.testing.assert_close(step(other), step(plain))
        assert graphs_of(other) == 1
    handle.remove()
    torch.testing.assert_close(step(model), step(plain), rtol=0, atol=0)
    assert all("forward" not in vars(block) for block in model)


def test_a_step_that_is_dropped_leaves_nothing_for_the_cycle_collector():
    model = stack()
    compiled(model, mode="selective")
    step(model)
    gc.disable()
    try:
        first = model[0](batch())
        memory, last = weakref.ref(first.untyped_storage()), model[1:](first)
        del first
        assert memory() is not None
        del last
        assert memory() is None
    finally:
        gc.enable()


def test_the_built_in_follows_another():
    (blocks,) = ckconf.load_policy({"defaults": ["selective", "compiled"]}).rules
    assert (blocks.mode, blocks.compile) == ("selective", True)


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_a_block_that_writes_to_its_input_is_compiled(mode):
    class Adds(Mlp):
        def forward(self, x):
            return x.add_(super().forward(x.tanh()))

    plain, model = (nn.Sequential(nn.Linear(WIDTH, WIDTH), stack(Adds, 2)) for _ in range(2))
    model.load_state_dict(plain.state_dict())
    handle = compiled(model, name=r"1\.\d", mode=mode)
    torch.testing.assert_close(step(model), step(plain))
    assert not handle.notes and graphs_of(model) == 1


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, shift):
        return (super().forward(x) + shift).tanh()


@pytest.mark.parametrize("quiet_steps", [0, 4])
def test_a_weight_that_is_written_through_data_before_backward_is_refused(quiet_steps):
    compiled(model := stack(depth=1))
    for _ in range(quiet_steps):
        step(model)
    loss = square(model(batch()))
    model[0].mlp.up.weight.data.mul_(2)
    with pytest.raises(ckconf.RecomputeError, match=r"a weight.*was changed before backward"):
        loss.backward()


@pytest.mark.parametrize("through", [lambda shift: shift, lambda shift: shift.data], ids=["itself", "data"])
def test_real_kernels_get_a_second_input_as_it_was_before_the_caller_changed_it(through):
    def gradient(model):
        model.zero_grad()
        shift, loss = torch.zeros(ROWS, WIDTH), 0
        for _ in range(3):
            output = model[1](model[0](batch(), shift), shift)
            through(shift).add_(output.detach())
            loss += square(output)
        loss.backward()
        return [each.grad for each in model.parameters()]

    plain, model = stack(Shifted, 2), stack(Shifted, 2)
    handle = compiled(model)
    for _ in range(5):
        torch.testing.assert_close(gradient(model), gradient(plain))
    assert not handle.notes


def test_an_input_that_numpy_changes_before_backward_is_refused_and_then_copied():
    def gradient(model):
        model.zero_grad()
        shift = np.zeros((ROWS, WIDTH), np.float32)
        loss = square(model[0](batch(), torch.from_numpy(shift)))
        shift += 1
        loss.backward()
        return model[0].weight.grad

    compiled(model := stack(Shifted, 1))
    with pytest.raises(ckconf.RecomputeError, match="input tensor 1 was changed in place"):
        gradient(model)
    torch.testing.assert_close(gradient(model), gradient(stack(Shifted, 1)))


def test_real_kernels_of_all_blocks_make_one_copy_of_a_shared_input_in_the_warm_up():
    def run():
        x = batch().requires_grad_()
        for block in model:
            x = block(x, shift)
        square(x).backward()

    model, shift = stack(Shifted, 8), torch.ones(ROWS, WIDTH)
    compiled(model)
    peaks = [peak_bytes(run) if number else run() for number in range(4)]
    assert peaks[1] < peaks[3] + 2.5 * UNIT


class Remembers(nn.Linear):
    def __init__(self, results):
        super().__init__(WIDTH, WIDTH)
        self.results = results

    def forward(self, x):
        self.seen, output = self.results(x, super().forward(x))
        return output


@pytest.mark.parametrize("mode", ["none", "selective"])
@pytest.mark.parametrize(
    "results",
    [
        lambda x, h: (h.detach().clone(), h * 1.0),
        lambda x, h: (h.detach().clone(), x * h),
        lambda x, h: ((h.detach() + 0).T, x * h),
        lambda x, h: (x.detach() * 1, x * h),
    ],
    ids=["two results", "saved", "view of saved", "input"],
)
def test_real_kernels_give_a_result_that_changes_no_value_memory_of_its_own(results, mode):
    def loss(model):
        def after_an_edit(output):
            model[0].seen.zero_()
            return square(output)

        return after_an_edit

    plain, model = (stack(lambda: Remembers(results), 1) for _ in range(2))
    handle = compiled(model, mode=mode)
    torch.testing.assert_close(*(step(each, loss=loss(each)) for each in (model, plain)))
    assert not handle.notes
