"""What a region learnt in its first steps is tested again as training goes on."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

import ckconf
from ckconf.runtime.replay import comparison
from tests.runtime.support import Block, Chain, Hidden, peak_of, policy, train

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

ROWS, WIDTH = 256, 8
hidden = Hidden()


@pytest.fixture
def x():
    torch.manual_seed(0)
    hidden.clear()
    return torch.randn(ROWS, WIDTH)


def pair(block, **rule):
    plain = Chain(1, WIDTH, block)
    model = copy.deepcopy(plain)
    ckconf.apply(model, policy(**rule))
    return plain, model


def assert_same_gradients(plain, model):
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


class Steered(Block):
    def forward(self, x, extra=None):
        return super().forward(x * hidden.get("scale", 1))


def steered_step(model, x, scale=2):
    hidden["scale"] = scale
    loss = model(x)
    hidden.clear()
    loss.backward()


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_the_steps_that_are_checked(mode, monkeypatch):
    model, x, checked = pair(Block, mode=mode)[1], torch.randn(2, WIDTH), set()
    fingerprint = comparison.fingerprint
    monkeypatch.setattr("ckconf.runtime.replay.schedule._LONGEST_INTERVAL", 16)
    monkeypatch.setattr(comparison, "fingerprint", lambda *a, **k: checked.add(step) or fingerprint(*a, **k))
    for step in range(1, 50):  # noqa: B007
        train(model, x)
    assert checked == {1, 2, 4, 8, 16, 32, 48}


@pytest.mark.parametrize("mode", ["full", "reentrant"])
def test_forwards_with_no_backward_do_not_use_up_the_checks(x, mode):
    model = pair(Steered, mode=mode)[1]
    for _ in range(20):
        model(x)
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        steered_step(model, x)


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize("earlier_steps", [4, 7, 9])
def test_hidden_state_that_begins_late_is_refused_in_its_own_step(x, mode, earlier_steps):
    model = pair(Steered, mode=mode)[1]
    train(model, x, earlier_steps)
    with pytest.raises(ckconf.RecomputeError, match=r"had other values|another result"):
        steered_step(model, x, 1.001)


@pytest.mark.parametrize("mode", ["full", "reentrant"])
@pytest.mark.parametrize("novelty", ["argument", "saved tensor", "frozen layer"])
def test_and_at_once_if_the_call_looks_new(x, mode, novelty):
    model = pair(Steered, mode=mode)[1]
    train(model, x, 5)
    scale = torch.full((WIDTH,), 2.0) if novelty == "saved tensor" else 2
    if novelty == "argument":
        model.blocks[0].register_forward_pre_hook(lambda _, args: (*args, True))
    elif novelty == "frozen layer":
        model.blocks[0].norm.requires_grad_(False)
    elif mode == "reentrant":  # it saves nothing, and follows the ops
        model.blocks[0].up.register_forward_hook(lambda _, args, output: output + 0)
    with pytest.raises(ckconf.RecomputeError):
        steered_step(model, x, scale)


@pytest.mark.parametrize("earlier_steps", [7, 9])
def test_selective_refuses_an_unseen_write_that_begins_late(x, earlier_steps):
    class Unseen(Block):
        def forward(self, x):
            x = x + 1
            x.detach().numpy()[:] *= hidden.get("scale", 1)
            return super().forward(x)

    model = pair(Unseen, mode="selective")[1]
    train(model, x, earlier_steps)
    with pytest.raises(ckconf.RecomputeError, match="Triton"):
        steered_step(model, x)


@pytest.mark.parametrize("earlier_steps", [0, 7, 9])
def test_a_write_to_a_saved_tensor_after_the_last_save_is_replayed(x, earlier_steps):
    class Late(Block):
        scale = 1

        def forward(self, x):
            y = self.up(x).exp()
            y.data.mul_(self.scale)
            return y

    plain, model = pair(Late)
    for each in (plain, model):
        train(each, x, earlier_steps)
        each.blocks[0].scale = 2
        train(each, x, 3)
    assert_same_gradients(plain, model)


def test_a_backward_inside_forward_that_begins_late_is_refused(x):
    class Local(Block):
        learns = False

        def forward(self, x):
            if self.learns:
                super().forward(x.detach()).sum().backward()
            return super().forward(x)

    model = pair(Local)[1]
    train(model, x, 5)
    model.blocks[0].learns = True
    with pytest.raises(ckconf.RecomputeError, match="changes the gradient of"):
        model(x)


def test_inputs_that_are_overwritten_and_come_to_share_memory_are_refused(x):
    class Overwrites(nn.Linear):
        def forward(self, x, side):
            return super().forward(x.mul_(2).sin() + side.mul_(3)).tanh()

    model = nn.ModuleList([Overwrites(WIDTH, WIDTH)])
    ckconf.apply(model, policy("0"))
    for _ in range(5):
        model[0](x.clone(), x.clone()).sum().backward()
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        model[0](x, x[:]).sum().backward()


class WithLongTail(Block):
    """Its last ops save nothing, and take more memory than all the rest."""

    def forward(self, x):
        return super().forward(x) + x.detach().repeat(1, 8).sum(1, keepdim=True)


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_a_checked_step_peaks_no_higher_than_the_others(mode):
    model, x = Chain(3, 16, WithLongTail), torch.randn(4096, 16)
    ckconf.apply(model, policy(mode=mode))
    peaks = [peak_of(lambda: (train(model, x), model.zero_grad())) for _ in range(5)]
    assert max(peaks) < peaks[-1] + x.nbytes / 8


class TwoOutputs(Block):
    second = staticmethod(lambda x, y: x * 2)

    def forward(self, x):
        y = super().forward(x)
        return y, self.second(x, y)


def two_output_step(model, x):
    model.zero_grad()
    first, second = model.blocks[0](model.stem(x))
    (first.relu_().square().mean() + (second - 1).square().mean()).backward()


SECONDS = {
    "the same tensor": (lambda x, y: y, None),
    "the input": (lambda x, y: x, None),
    "a view": (lambda x, y: y[1:], "shares memory"),
    "a view of the input": (lambda x, y: x[1:], "shares memory"),
    "computed from the first": (lambda x, y: y * 2, "computed from another"),
    "a constant": (lambda x, y: x.new_zeros(()), "needs no gradient"),
}


@pytest.mark.parametrize(("second", "reason"), SECONDS.values(), ids=SECONDS)
def test_reentrant_follows_a_second_output_or_gives_way(x, second, reason):
    plain, model = pair(TwoOutputs, mode="reentrant")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for each in (plain, model):
            each.blocks[0].second = second
            for _ in range(3):
                two_output_step(each, x)
    assert [reason in str(warning.message) for warning in caught] == [True] * bool(reason)
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("first", [lambda x, y: x.new_zeros(()), lambda x, y: 0.0])
def test_under_reentrant_a_loss_that_starts_late_gets_its_gradient(x, first):
    plain, model = pair(TwoOutputs, mode="reentrant")
    for each in (plain, model):
        for second in [first] * 5 + [lambda x, y: (y * 2).sin().mean()]:
            each.zero_grad()
            each.blocks[0].second = second
            output, loss = each.blocks[0](each.stem(x))
            (output.mean() + loss).backward()
    assert_same_gradients(plain, model)


LATE = {
    "shares memory": lambda x, y: y[1:],
    "hook on an input": lambda x, y: (x.register_hook(torch.neg), x * 2)[1],
    "fails with gradients off": lambda x, y: (y.register_hook(torch.neg), x * 2)[1],
    "not among its arguments": lambda x, y: x * hidden["outer"],
    "computed from another": lambda x, y: y * 2,
    "changed in place": lambda x, y: nn.functional.leaky_relu(x, inplace=True) * 2,
}


class WithState(TwoOutputs):
    def __init__(self, width):
        super().__init__(width)
        self.statistics, self.calls = nn.BatchNorm1d(width), []

    def forward(self, x):
        self.calls.append(random.random())
        y = Block.forward(self, self.statistics(nn.functional.dropout(x * sum(self.calls))))
        return y, self.second(x, y)


@pytest.mark.parametrize("cause", LATE)
def test_reentrant_undoes_a_call_that_does_what_its_trial_did_not_show(x, cause):
    plain, model = pair(WithState, mode="reentrant")
    with pytest.warns(ckconf.CkconfWarning, match=cause):
        for each in (plain, model):
            torch.manual_seed(0)
            random.seed(0)
            for step in range(5):
                hidden["outer"] = each.stem.bias * 2
                if step == 4:
                    each.blocks[0].second = LATE[cause]
                two_output_step(each, x)
    assert_same_gradients(plain, model)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert model.blocks[0].calls == plain.blocks[0].calls


@pytest.mark.parametrize("plain_steps", [0, 4])
def test_under_reentrant_an_output_has_the_gradient_that_comes_through_another(x, plain_steps):
    gradients = []
    for each in pair(TwoOutputs, mode="reentrant"):
        for step in range(5):
            if step == plain_steps:
                each.blocks[0].second = lambda x, y: y.sin()
            first, second = each.blocks[0](each.stem(x))
            first.retain_grad()
            (first.square().sum() + second.sum()).backward()
        gradients.append(first.grad)
    torch.testing.assert_close(*gradients)


def clip_gradient(tensor):
    if torch.is_grad_enabled():
        tensor.register_hook(lambda gradient: gradient.clamp(-1, 1))


HOOKED = {
    "input": lambda x, y: (clip_gradient(x), x * 2)[1],
    "output": lambda x, y: (clip_gradient(y), x * 2)[1],
}


def hooked_step(model, x):
    model.zero_grad()
    x = model.stem(x)
    first, second = model.blocks[0](x)
    first.register_hook(lambda gradient: gradient * 3)  # autograd runs it after the block's own
    (first.square().sum() + second.sum() + x.square().sum()).backward()


@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize("second", HOOKED.values(), ids=HOOKED)
def test_under_reentrant_a_hook_that_forward_adds_only_with_gradients_on_is_followed(x, second, first):
    plain, model = pair(TwoOutputs, mode="reentrant")
    for each in (plain, model):
        for step in range(first + 3):
            if step == first:
                each.blocks[0].second = second
            hooked_step(each, x)
    assert_same_gradients(plain, model)


def test_reentrant_serves_a_late_backward_that_wants_only_its_weights(x):
    plain, model = pair(Block, mode="reentrant")
    for each in (plain, model):
        train(each, x, 4)
        each.zero_grad()
        each(x).backward(inputs=[each.blocks[0].up.weight])
    assert_same_gradients(plain, model)


@pytest.mark.parametrize("holder", [lambda weight: weight, lambda weight: get_gradient_edge(weight).node])
def test_under_reentrant_a_late_hook_on_a_shared_weight_fires_once(x, holder):
    plain, model = pair(Block, mode="reentrant")
    for each in (plain, model):
        train(each, x, 4)
        each.zero_grad()
        weight, calls = each.blocks[0].up.weight, []
        loss = each(x) + weight.square().sum()
        holder(weight).register_hook(lambda *_, calls=calls: calls.append(1))
        loss.backward()
        assert calls == [1]
    assert_same_gradients(plain, model)
