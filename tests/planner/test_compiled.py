"""Estimates and plans for compiled regions, against the allocator."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

import ckconf
from tests.compiling import without_kernels
from tests.runtime.test_compile_key import WIDTH, Block, batch, graphs_of, rule, square, stack
from tests.runtime.test_compile_key import step as run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::ckconf.CkconfWarning")]


def step_of(rows=1024, **options):
    return ckconf.Step(batch(rows).requires_grad_(), lambda model, x: square(model(x)), **options)


def test_a_plan_with_real_kernels_is_within_its_budget_and_near_its_estimate(capsys):
    model, step = stack(depth=12), step_of()
    policy = ckconf.plan(model, step, "70%", compile=True)
    assert all(each.compile and each.mode != "none" for each in policy.rules)
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy, step=step)
    measured = ckconf.measure(model, step).peak_bytes
    assert "ckconf: compiled" in capsys.readouterr().err
    assert measured <= policy.validate.budget
    assert estimate.peak_bytes == pytest.approx(measured, rel=0.05)


class Attention(Block):
    def forward(self, x):
        heads = self.norm(x).view(1, -1, 4, WIDTH // 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return x + self.mlp(mixed.transpose(1, 2).reshape(x.shape))


def test_an_estimate_holds_attentions_dropout_mask_at_a_byte_an_element_as_a_graph_does():
    model, step = stack(Attention), step_of(256)
    policy = {"rules": {"blocks": rule(mode="selective")}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    with without_kernels():
        measured = ckconf.measure(model, step)
    assert estimate.activation_bytes == pytest.approx(measured.activation_bytes, rel=0.05)


def test_a_plans_gradients_are_as_near_to_float64_and_it_draws_the_same_masks():
    def error(found):
        return sum((a - b).square().sum() for a, b in zip(found[0], truth[0], strict=True)).sqrt()

    truth, expected, model = run(stack(Attention).double()), run(stack(Attention)), stack(Attention)
    step = step_of(256)
    handle = ckconf.apply(model, ckconf.plan(model, step, "60%", compile=True), step=step)
    found = run(model)
    assert graphs_of(model) and not handle.notes
    assert error(found) <= 1.25 * error(expected) and torch.equal(found[2], expected[2])


def test_where_the_compiler_chooses_the_estimate_says_that_it_is_an_upper_bound_and_is_one():
    model, step = stack(lambda: Block(0.1)), step_of()
    policy = ckconf.plan(model, step, "1GiB", compile=True)
    assert [(each.mode, each.compile) for each in policy.rules] == [("none", True)]
    estimate = ckconf.estimate(model, step, policy)
    assert any("upper bound" in note for note in estimate.assumptions)
    ckconf.apply(model, policy, step=step)
    assert ckconf.measure(model, step).peak_bytes <= estimate.peak_bytes


def test_an_estimate_counts_that_a_graph_returns_its_gradients_together():
    def wide():
        return torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(16)])

    model, step = stack(wide, 2), step_of(2, accumulate=2)
    eager = ckconf.estimate(model, step, {"rules": {"blocks": rule(compile=False)}})
    policy = {"rules": {"blocks": rule()}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    with without_kernels():
        measured = ckconf.measure(model, step).peak_bytes
    assert 1.1 * eager.peak_bytes < measured <= estimate.peak_bytes < 1.05 * measured


class Looped(torch.nn.Module):
    def __init__(self, uses, branches=False):
        super().__init__()
        self.linear, self.uses, self.branches = torch.nn.Linear(512, 512), uses, branches

    def forward(self, x):
        if self.branches and x.isnan().any():
            raise ValueError
        for _ in range(self.uses):
            x = self.linear(x).relu()
        return x


def narrow_step(**options):
    return ckconf.Step(torch.randn(16, 512), lambda model, x: square(model(x).float()), **options)


@pytest.mark.parametrize(("uses", "autocast"), [(3, None), (8, torch.bfloat16)])
def test_real_kernels_hold_no_gradient_for_each_use_of_a_weight(uses, autocast):
    plain, model = (stack(lambda: Looped(uses), 1) for _ in range(2))
    step, policy = narrow_step(autocast=autocast), {"rules": {"blocks": rule()}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    assert ckconf.measure(model, step).peak_bytes <= 1.02 * estimate.peak_bytes
    x = torch.randn(16, 512)
    for each in (plain, model):
        with torch.autocast("cpu", enabled=autocast is not None):
            output = each(x)
        output.sum().backward()
    found, expected = model[0].linear.weight.grad, plain[0].linear.weight.grad
    assert (found - expected).norm() < (0.02 if autocast else 1e-5) * expected.norm()


@pytest.mark.parametrize("mode", ["none", "full", "selective"])
def test_a_region_that_falls_back_under_autocast_is_within_its_estimate_and_exact(mode):
    plain, model = (stack(lambda: Looped(2, branches=True), 10) for _ in range(2))
    step, policy = narrow_step(autocast=torch.bfloat16, accumulate=2), {"rules": {"blocks": rule(mode=mode)}}
    # An estimate has no values to branch on.
    estimate = ckconf.estimate(stack(lambda: Looped(2), 10), step, policy)
    ckconf.apply(model, policy)
    x = torch.randn(16, 512)
    with pytest.warns(ckconf.CkconfWarning, match="runs uncompiled"):
        assert ckconf.measure(model, step).peak_bytes <= estimate.peak_bytes
        for each in (plain, model):
            with torch.autocast("cpu"):
                output = each(x) + each(-x)
            output.sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


def test_a_plan_for_a_card_compiles_nothing_here(capsys):
    with torch.device("meta"):
        model = stack(depth=8)
    policy = ckconf.plan(model, step_of(2**17), "40%", target="h100", compile=True)
    assert any(each.compile for each in policy.rules) and "compiling" not in capsys.readouterr().err


def test_compile_is_true_or_false():
    with pytest.raises(ckconf.CkconfError, match="compile: 'yes' is not True or False"):
        ckconf.plan(stack(), step_of(), "50%", compile="yes")


class Convolutions(torch.nn.Module):
    def __init__(self, count, combine):
        super().__init__()
        self.each = torch.nn.ModuleList(torch.nn.Conv2d(2, 2, 3, padding=1) for _ in range(count))
        self.combine = combine

    def forward(self, x):
        return self.combine(x, (each(x) for each in self.each))


def summed(x, branches):
    return sum(branches).tanh()


def bicubic(x, branches):
    return torch.nn.functional.interpolate(next(branches), scale_factor=1.5, mode="bicubic")


def warped(x, branches):
    grid = next(branches).permute(0, 2, 3, 1).tanh()
    return x + torch.nn.functional.grid_sample(x, grid, align_corners=False)


@pytest.mark.parametrize(
    ("count", "combine", "mode"),
    [
        (8, summed, "full"),
        (8, summed, "selective"),
        (1, bicubic, "none"),
        (1, warped, "none"),
        (1, warped, "full"),
    ],
)
def test_real_kernels_of_branches_and_resampling_are_within_the_estimate_and_exact(count, combine, mode):
    plain, model = (stack(lambda: Convolutions(count, combine), 1) for _ in range(2))
    images = torch.randn(2, 2, 128, 128, requires_grad=True)
    step, policy = ckconf.Step(images, lambda model, x: square(model(x))), {"rules": {"all": rule(mode=mode)}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    assert ckconf.measure(model, step).peak_bytes <= 1.02 * estimate.peak_bytes
    images = torch.randn(2, 2, 24, 20).contiguous(memory_format=torch.channels_last).requires_grad_()
    found, expected = (
        torch.autograd.grad(square(each(images)), [images, *each.parameters()]) for each in (model, plain)
    )
    torch.testing.assert_close(found, expected)


def test_real_kernels_of_normalized_branches_are_within_the_estimate():
    def block():
        branches = Convolutions(5, lambda x, branches: sum(branches).relu())
        for place, each in enumerate(branches.each):
            branches.each[place] = torch.nn.Sequential(each, torch.nn.BatchNorm2d(2))
        return branches

    model, policy = stack(block, 2), {"rules": {"all": rule()}}
    step = ckconf.Step(torch.randn(2, 2, 128, 128, requires_grad=True), lambda model, x: square(model(x)))
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    assert ckconf.measure(model, step).peak_bytes <= 1.02 * estimate.peak_bytes


@pytest.mark.parametrize(
    ("layers", "dtype"),
    [
        ([torch.nn.LayerNorm(256), torch.nn.SiLU()], torch.float32),
        ([torch.nn.LayerNorm(256), torch.nn.GELU()], torch.bfloat16),
        ([torch.nn.BatchNorm1d(256), torch.nn.SiLU()], torch.bfloat16),
        ([torch.nn.Softmax(-1)], torch.bfloat16),
    ],
)
def test_real_kernels_of_norms_and_activations_hold_no_more_than_uncompiled_code(layers, dtype):
    block = torch.nn.Sequential(torch.nn.Linear(32, 256), *layers, torch.nn.Linear(256, 32))
    plain, model = (stack(lambda: deepcopy(block), 1).to(dtype) for _ in range(2))
    ckconf.apply(plain, {"rules": {"all": rule() | {"compile": False}}})
    ckconf.apply(model, {"rules": {"all": rule()}})
    for rows in (2048, 3072):  # the second graph is for all lengths
        step = ckconf.Step(torch.randn(rows, 32, dtype=dtype), lambda model, x: model(x).mean())
        assert ckconf.measure(model, step).peak_bytes <= 1.02 * ckconf.measure(plain, step).peak_bytes


class Steps(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(WIDTH, WIDTH)

    def forward(self, x):
        state = None
        for _ in range(4):
            state = self.cell(x, state)
        return state[0] if isinstance(state, tuple) else state


class Residuals(torch.nn.ModuleList):
    def __init__(self):
        nn = torch.nn
        super().__init__(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(3)
        )

    def forward(self, x):
        for layer in self:
            x = x + layer(x)
        return x


older = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="older compilers keep more results of light ops"
)


@pytest.mark.parametrize(
    "block",
    [
        lambda: Steps(torch.nn.GRUCell),
        pytest.param(lambda: Steps(torch.nn.LSTMCell), marks=older),
        Residuals,
        Attention,
    ],
    ids=["gru", "lstm", "residuals", "attention"],
)
def test_real_kernels_free_tensors_in_time_for_the_estimate(block):
    plain, model = (stack(block, 2) for _ in range(2))
    step, policy = step_of(), {"rules": {"all": rule()}}
    estimate = ckconf.estimate(model, step, policy)
    ckconf.apply(model, policy)
    assert ckconf.measure(model, step).peak_bytes <= 1.01 * estimate.peak_bytes
    torch.testing.assert_close(run(model, 1024), run(plain, 1024))
