"""`group` and `drop_output`."""

from collections import Counter

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import differences, observe, seed
from ckconf.errors import CkconfWarning
from tests.runtime.support import Block, Chain, held_by_forward, policy, train

ROWS, WIDTH = 512, 8
INPUT = ROWS * WIDTH * 4


def count_runs(blocks):
    runs = Counter()
    for block in blocks:
        next(block.children()).register_forward_pre_hook(lambda module, _: runs.update([id(module)]))
    return runs


def assert_same_training(build, rule, x):
    def run(rule):
        seed()
        model = build()
        if rule is not None:
            ckconf.apply(model, rule)
        return observe(model, lambda model: train(model, x), steps=3)

    assert differences(run(None), run(rule)) == []


@pytest.mark.parametrize(
    "rule", [{}, {"mode": "selective", "keep": ["aten::tanh"]}], ids=["full", "selective"]
)
@pytest.mark.filterwarnings("ignore:.*keeps nothing")
def test_a_group_holds_one_input(rule):
    model = Chain(12, WIDTH)
    ckconf.apply(model, policy(group=4, **rule))
    assert held_by_forward(model, torch.randn(ROWS, WIDTH)) == pytest.approx(3 * INPUT, abs=64)


def test_no_block_of_a_group_runs_more_than_three_times():
    model = Chain(16, WIDTH)
    ckconf.apply(model, policy(group="sqrt"))
    runs = count_runs(model.blocks)
    train(model, torch.randn(ROWS, WIDTH))
    assert list(runs.values()) == [3, 3, 3, 2] * 4


@pytest.mark.slow
def test_a_group_may_be_longer_than_the_recursion_limit():
    model = nn.Sequential(nn.Linear(2, 2), *(nn.Tanh() for _ in range(1100)))
    x = torch.randn(2)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    ckconf.apply(model, {"rules": {"main": {"match": {"type": "Tanh"}, "group": 1100}}})
    torch.testing.assert_close(torch.autograd.grad(model(x).sum(), model[0].weight), expected, rtol=0, atol=0)


class TwoStreams(Block):
    def forward(self, x, side, *, scale):
        return super().forward(x * scale), (side + x).sin(), None


class OwnLoop(Chain):
    def forward(self, x):
        x = side = self.stem(x)
        for block in self.blocks:
            x, side, _ = block(x, side, scale=0.5)
        return (x + side).mean()


def test_a_group_follows_extra_arguments_and_tuple_outputs():
    x = torch.randn(ROWS, WIDTH)
    assert_same_training(lambda: OwnLoop(6, WIDTH, TwoStreams), policy(group=3), x)
    model = OwnLoop(6, WIDTH, TwoStreams)
    ckconf.apply(model, policy(group=3))
    assert held_by_forward(model, x) == pytest.approx(3 * INPUT, abs=64)


class SideBySide(Chain):
    def forward(self, x):
        x = self.stem(x)
        return sum(block(x) for block in self.blocks).mean()


def test_a_group_of_modules_that_do_not_feed_one_another_says_so():
    with pytest.warns(CkconfWarning, match=r"blocks\.1 .*`group` saved nothing"):
        assert_same_training(lambda: SideBySide(4, WIDTH), policy(group=2), torch.randn(ROWS, WIDTH))


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_drop_output_frees_a_norms_output(mode):
    x, model = torch.randn(ROWS, WIDTH), Chain(3, WIDTH)
    rule = policy(r".*\.norm", mode=mode, drop_output=True)
    plain = held_by_forward(model, x)
    ckconf.apply(model, rule)
    mean_and_spread = 2 * ROWS * 4
    assert plain - held_by_forward(model, x) == 3 * (INPUT + mean_and_spread)
    assert_same_training(lambda: Chain(3, WIDTH), rule, x)


def test_a_dropped_output_and_the_modules_own_backward_share_one_run():
    model = Chain(1, WIDTH)
    model.blocks[0].norm = nn.Sequential(nn.LayerNorm(WIDTH))
    ckconf.apply(model, policy(r".*\.norm", drop_output=True))
    runs = count_runs([model.blocks[0].norm])
    train(model, torch.randn(ROWS, WIDTH))
    assert list(runs.values()) == [2]


class ClampsUnseen(Block):
    def forward(self, x):
        normed = self.norm(x)
        normed.data.clamp_(-0.5, 0.5)
        return x + self.down(self.up(normed))


def test_an_output_written_through_data_is_not_dropped():
    rule = policy(r".*\.norm", drop_output=True)
    with pytest.warns(CkconfWarning, match="its output is kept"):
        assert_same_training(lambda: Chain(2, WIDTH, ClampsUnseen), rule, torch.randn(ROWS, WIDTH))


def test_an_output_that_is_first_written_through_data_late_is_kept():
    def run(rule):
        seed()
        model, x = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8)) for _ in range(2))), torch.randn(4, 8)
        ckconf.apply(model, {"rules": {"main": {"match": {"name": r"\d"}, **rule}}})
        for step in range(6):
            hidden = model[0](x)
            if step > 3:
                hidden.data.clamp_(-0.1, 0.1)
            model[1](hidden).square().sum().backward()
        return model[1][0].weight.grad

    with pytest.warns(ckconf.CkconfWarning, match="its output is kept"):
        assert torch.equal(run({"drop_output": True}), run({"mode": "none"}))
