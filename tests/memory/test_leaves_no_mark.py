"""Only `apply` changes a model."""

import copy
import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import ckconf
from ckconf.memory import largest_batch
from tests import torchscript
from tests.memory.truth import allocator_peak, case, levels

TRIALS = {
    "estimate": ckconf.estimate,
    "estimate for cuda": partial(ckconf.estimate, target="cuda"),
    "estimate for fsdp": partial(ckconf.estimate, world_size=2, parallel="fsdp"),
    "largest batch": partial(largest_batch, budget="100KiB"),
    "measure": ckconf.measure,
}
each_trial = pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)


@dataclass(slots=True)
class Tally:
    total: torch.Tensor
    counts: np.ndarray


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.history, self.table = 0, [], None
        self.tally = Tally(torch.zeros(()), np.zeros(2))

    def forward(self, x):
        self.calls += 1
        self.tally.counts += 1
        self.tally.total = self.tally.total + x.detach().sum()
        self.history.append(self.calls)
        if self.table is None:
            self.table = torch.arange(16.0)
        noise = torch.rand(16, generator=self.generator) * random.random() * np.random.rand()
        return nn.functional.dropout(self.norm(self.linear(x))) + noise + self.table


def restless():
    torch.manual_seed(0)
    model = nn.Sequential(Restless(), Restless())
    model[0].linear.weight.grad = torch.ones(16, 16)
    batch = {"x": torch.randn(32, 16), "y": torch.randn(32, 16)}
    step = ckconf.Step(batch, lambda m, b: (m(b["x"]) - b.pop("y")).square().mean(), torch.optim.AdamW)
    return model, step


POLICY = {"rules": {"all": {"match": {"type": "Restless"}}}}


def everything(model, batch):
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers()), **batch}
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_always_called")
    return {
        "tensors": {name: (id(t), t.data_ptr(), t.requires_grad, t.tolist()) for name, t in tensors.items()},
        "gradients": [None if p.grad is None else (id(p.grad), p.grad.tolist()) for p in model.parameters()],
        "attributes": [
            (type(m), {key: id(value) for key, value in vars(m).items()}) for m in model.modules()
        ],
        "hooks": [len(getattr(module, table)) for module in model.modules() for table in hooks],
        "own state": [(list(block.history), block.generator.get_state().tolist()) for block in model],
        "tallies": [(block.tally.total.item(), block.tally.counts.tolist()) for block in model],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "numpy's position": np.random.get_state()[2],
    }


@each_trial
@pytest.mark.parametrize("applied", [False, True])
def test_model_batch_and_random_state_are_as_they_were(trial, applied):
    model, step = restless()
    if applied:
        ckconf.apply(model, {"rules": {"first": {"match": {"name": "0"}, "mode": "selective"}}})
    before = everything(model, step.batch)
    trial(model, step, POLICY)
    assert everything(model, step.batch) == before


@each_trial
def test_likewise_after_a_failure(trial):
    def fails(model, batch):
        model(batch["x"]).sum().backward()
        raise KeyboardInterrupt

    model, step = restless()
    before = everything(model, step.batch)
    with pytest.raises(KeyboardInterrupt):
        trial(model, replace(step, loss=fails), POLICY)
    assert everything(model, step.batch) == before


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_a_backward_that_is_pending_can_still_run(trial):
    model, step = case(layers=1, optimizer=torch.optim.AdamW)
    loss = step.loss(model, step.batch)
    expected = torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0]
    trial(model, step)
    loss.backward()
    assert torch.equal(model.head.weight.grad, expected)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_a_module_that_only_the_loss_uses_gets_no_gradient(trial):
    critic = nn.Linear(8, 1)
    trial(nn.Linear(8, 8), ckconf.Step(torch.randn(4, 8), lambda model, x: critic(model(x)).sum()))
    assert critic.weight.grad is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_is_counted_and_left_alone():
    inner = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128))
    step = ckconf.Step(torch.randn(8, 128), lambda model, x: model(x).square().sum(), torch.optim.AdamW)
    truth = allocator_peak(inner, step)
    model = nn.Sequential(torchscript.script(inner))
    before = copy.deepcopy(model.state_dict())
    for trial in (ckconf.estimate, ckconf.measure):
        assert trial(model, step).peak_bytes == pytest.approx(truth, rel=0.005)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_a_lazy_model_is_refused_and_stays_lazy(trial):
    model = nn.LazyLinear(4)
    with pytest.raises(ckconf.CkconfError, match="Run one forward first"):
        trial(model, ckconf.Step(torch.ones(2, 3), lambda model, x: model(x).sum()))
    assert model.has_uninitialized_params()


def test_the_cpu_computes_as_before_after_an_estimate_for_cuda():
    model, step = case(layers=1)

    def loss():
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            return step.loss(model, step.batch)

    before = loss()
    ckconf.estimate(model, replace(step, autocast=torch.bfloat16), target="cuda")
    assert torch.equal(loss(), before)


def test_a_policy_stands_in_for_the_applied_one_and_none_means_the_model_as_it_is():
    model, step = case(layers=3)
    plain, full = (ckconf.estimate(model, step, policy).peak_bytes for policy in (None, "full"))
    ckconf.apply(model, "full")
    assert ckconf.estimate(model, step).peak_bytes == full < plain
    assert ckconf.estimate(model, step, "none").peak_bytes == plain


def test_an_estimate_allocates_nothing():
    """The profiler lists a shape tensor's storage no more than a meta tensor's."""
    model, step = case(layers=1, seq_len=8192, optimizer=torch.optim.AdamW)
    found = []
    assert max(levels(lambda: found.append(ckconf.estimate(model, step, "full")))) < 2**16
    assert found[0].peak_bytes > 2**25


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_model_on_the_meta_device_gets_the_same_figure(target):
    model, step = case(layers=2, optimizer=torch.optim.AdamW, autocast=torch.bfloat16)
    real = ckconf.estimate(model, step, "full", target=target).peak_bytes
    model.to("meta")
    assert ckconf.estimate(model, step, "full", target=target).peak_bytes == real
    assert (
        ckconf.estimate(model, replace(step, batch=step.batch.to("meta")), "full", target=target).peak_bytes
        == real
    )
    assert all(parameter.is_meta for parameter in model.parameters())
