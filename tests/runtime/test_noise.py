"""An accelerator's checks on a CPU's values: a change is refused, and the noise of atomics is not."""

import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ckconf
from ckconf._torch.autograd import in_backward
from ckconf.runtime.replay import sample_check
from ckconf.runtime.replay.fingerprint import differing, fingerprint
from tests.runtime.support import Block, Chain, Hidden, OpCounter, as_on_an_accelerator, policy, train

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.errors.CkconfWarning")

ROWS, WIDTH, TERMS = 256, 32, 16
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
RULES = {
    "full": {},
    "grouped": {"group": 2},
    "selective": {"mode": "selective"},
    "selective-grouped": {"mode": "selective", "keep": ["attention"], "group": 2},
    "reentrant": {"mode": "reentrant"},
}
hidden = Hidden()
hidden["orders"] = torch.Generator()


@pytest.fixture(autouse=True)
def accelerator():
    torch.manual_seed(0)
    hidden["orders"].manual_seed(0)
    with as_on_an_accelerator():
        yield


@torch.library.custom_op("ckconf_tests::atomic_sum", mutates_args=())
def atomic_sum(terms: torch.Tensor) -> torch.Tensor:
    """Adds along the first axis, each element in another order each time."""
    order = torch.rand(terms.shape, generator=hidden["orders"]).argsort(0)
    return sum(terms.gather(0, order).unbind(0))


atomic_sum.register_autograd(lambda ctx, gradient: gradient.expand(TERMS, *gradient.shape))


def noisy(change=lambda x: x):
    class Noisy(Block):
        def forward(self, x):
            terms = torch.stack([x.roll(shift, 0) for shift in range(TERMS)])
            return super().forward(change(atomic_sum(terms) / 4).tanh())

    return Noisy


def trained(block, rule, dtype, steps=4):
    model = Chain(2, WIDTH, block).to(dtype)
    ckconf.apply(model, policy(**rule))
    train(model, torch.randn(ROWS, WIDTH, dtype=dtype), steps)
    return model


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_noise_is_accepted(rule, dtype):
    def gradient(rule):
        torch.manual_seed(0)
        return trained(noisy(), rule, dtype).stem.weight.grad.double()

    plain, again, found = gradient({"mode": "none"}), gradient({"mode": "none"}), gradient(rule)
    assert 0 < (found - plain).norm() < 4 * (again - plain).norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("row", [0, 101, ROWS - 1])
def test_a_change_to_one_token_is_refused(dtype, is_noisy, row):
    calls = Hidden()

    def steer(x):
        if next(calls) < 2:  # the two blocks' first runs
            x = x.index_add(0, torch.tensor([row]), torch.ones_like(x[:1]))
        return x

    class Quiet(Block):
        def forward(self, x):
            return super().forward(steer(x))

    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        trained(noisy(steer) if is_noisy else Quiet, {}, dtype, steps=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["counter", "dropout"])
def test_hidden_state_that_changes_every_run_is_not_taken_for_noise(dtype, kind):
    calls = Hidden()
    changes = {
        "counter": lambda x: x * (1 + next(calls) / 50),
        "dropout": lambda x: x * (torch.rand(x.shape, generator=hidden["orders"]) > 0.1),
    }
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        trained(noisy(changes[kind]), {}, dtype, steps=1)


@pytest.mark.parametrize(("factor", "steps"), [(2.0, 1), (1.0002, 2)])
def test_selective_refuses_an_unseen_write_however_small(factor, steps):
    class Unseen(Block):
        def forward(self, x):
            x = x + 1
            x.detach().numpy()[:] *= factor
            return super().forward(x)

    with pytest.raises(ckconf.RecomputeError, match="Triton"):
        trained(Unseen, RULES["selective"], torch.float32, steps)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.slow
def test_noise_is_accepted_by_the_samples_of_a_long_run(rule, dtype):
    assert trained(noisy(), rule, dtype, steps=15).stem.weight.grad.isfinite().all()


def steered_model(rule, dtype):
    class Steered(Block):
        def forward(self, x):
            return super().forward((x * hidden.get("scale", 1)).sin())

    hidden.pop("scale", None)
    return trained(Steered, rule, dtype, steps=9), torch.randn(ROWS, WIDTH, dtype=dtype)


def steered_loss(model, x):
    hidden["scale"] = 1.01
    loss = model(x)
    del hidden["scale"]
    return loss


@pytest.mark.parametrize("name", ["full", "grouped", "reentrant"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_percent_is_refused_with_no_full_check(name, dtype):
    model, x = steered_model(RULES[name], dtype)
    with pytest.raises(ckconf.RecomputeError, match=r"other values|another result"):
        steered_loss(model, x).backward()


@pytest.mark.parametrize("arrives", [True, False])
def test_samples_that_are_still_on_their_way_are_judged_in_the_next_step(arrives, monkeypatch):
    model, x = steered_model({}, torch.float32)
    event, ship = Mock(**{"query.return_value": False}), sample_check._Shipment.__init__
    monkeypatch.setattr(
        sample_check._Shipment, "__init__", lambda s, *a: ship(s, *a) or setattr(s, "event", event)
    )
    monkeypatch.setattr(sample_check, "_waiting", sample_check._Waiting())
    steered_loss(model, x).backward()
    event.query.return_value = arrives
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        train(model, x)
    assert event.synchronize.called != arrives


def test_a_weight_that_is_released_after_each_use_is_not_held():
    """As DeepSpeed's stage 3 does: the weight is fetched ahead of its block, and emptied by a hook."""
    model, x = Chain(1, WIDTH), torch.randn(ROWS, WIDTH)
    weight, fetched = model.blocks[0].norm.weight, []

    def fetch(*_):
        if not weight.numel():
            weight.data = torch.ones(WIDTH)
        fetched.append(weakref.ref(weight.untyped_storage()))

    model.stem.register_forward_pre_hook(fetch)
    model.blocks[0].up.register_forward_hook(lambda *_: setattr(weight, "data", torch.empty(0)))
    ckconf.apply(model, policy())
    losses = [model(x) for _ in range(2)]
    assert [storage() for storage in fetched] == [None] * len(losses)


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.sampled_from([*DTYPES, torch.float64, torch.int64, torch.bool, torch.complex64]),
    st.booleans(),
    st.data(),
)
def test_every_element_counts_in_a_fingerprint(shape, dtype, magnitudes, data):
    whole = torch.randn(shape).mul(9).to(dtype).permute(data.draw(st.permutations(range(len(shape)))))
    tensor = whole[..., :: data.draw(st.integers(1, 3))]
    before = fingerprint(tensor, magnitudes=magnitudes)
    assert differing([(before, fingerprint(tensor, magnitudes=magnitudes))]) == []
    index = tuple(data.draw(st.integers(0, size - 1)) for size in tensor.shape)
    tensor[index] = not tensor[index]
    assert differing([(before, fingerprint(tensor, magnitudes=magnitudes))]) == [0]


def test_a_fingerprint_needs_only_ops_that_every_accelerator_has(monkeypatch):
    monkeypatch.setattr("ckconf.runtime.replay.fingerprint.hidden_from_modes", nullcontext)
    tensor = torch.randn(64, 64).bfloat16()[::2, 1::3]
    with OpCounter() as counter:
        differing([(fingerprint(tensor, magnitudes=each),) * 2 for each in (False, True)])
    views = {"detach", "view", "as_strided", "promote_types"}
    assert counter.counts.keys() - views == {"sum", "amax", "linalg_vector_norm", "cat", "equal"}


class OtherAlgorithmInBackward(TorchDispatchMode):
    """As cuDNN may under `benchmark`: it rounds to TF32, and in backward sums in another order."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.convolution.default:
            return op(*args, **kwargs or {})
        pair = [((each.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in args[:2]]
        return op(*(each.flip(1) if in_backward() else each for each in pair), *args[2:])


class Convolutions(nn.Sequential):
    def __init__(self, change):
        super().__init__(*(each for _ in range(3) for each in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())))
        self.change = change

    def forward(self, x):
        return super().forward(self.change(x))


def train_convolutions(rule, change=lambda x: x):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), Convolutions(change))
    ckconf.apply(model, {"rules": {"block": {"match": {"type": "Convolutions"}, **rule}}})
    with torch.backends.cudnn.flags(benchmark=True), OtherAlgorithmInBackward():
        for _ in range(4):
            model(torch.randn(4, 3, 16, 16)).square().mean().backward()
    return model


@pytest.mark.parametrize("rule", [{}, {"mode": "selective", "keep": ["attention"]}, {"mode": "reentrant"}])
def test_cudnn_may_choose_another_algorithm_for_a_replay(rule):
    found = train_convolutions(rule)
    torch.manual_seed(0)
    for ours, plain in zip(
        found.parameters(), train_convolutions({"mode": "none"}).parameters(), strict=True
    ):
        assert (ours.grad - plain.grad).norm() < 0.02 * plain.grad.norm()


def test_a_change_is_still_refused_under_cudnn_benchmark():
    with pytest.raises(ckconf.RecomputeError):
        train_convolutions({}, lambda x: x * torch.full_like(x, 1.1 if in_backward() else 1))
