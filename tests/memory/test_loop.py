"""The training loop as people write it, against the allocator under a loop that is written out."""

from collections import deque, namedtuple
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import ckconf
from tests.memory.truth import levels, storage_bytes

Output = namedtuple("Output", "logits loss")
FORMS = {
    "attribute": lambda loss, logits: Output(logits, loss),
    "mapping": lambda loss, logits: {"logits": logits, "loss": loss},
    "tuple": lambda loss, logits: (loss, logits),
}


def classifier(rows=256):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128, False), nn.GELU(), nn.Linear(128, 512, False))
    return model, (torch.randn(rows, 64), torch.randint(512, (rows,)))


def outputs(model, batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1]), logits


def scalar(model, batch):
    return outputs(model, batch)[0]


def peak_of(run, model, batch, optimizer=None):
    for _ in range(2):
        run()
    state = list(optimizer.state.values()) if optimizer else []
    return storage_bytes(list(model.parameters()), batch, state) + max(levels(run))


def assert_peak(model, step, truth):
    for find in (ckconf.estimate, ckconf.measure):
        assert find(model, step).peak_bytes == pytest.approx(truth, rel=0.005)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_a_returned_output_is_held_through_backward(form, accumulate):
    model, batch = classifier()

    def run():
        for _ in range(accumulate):
            out = outputs(model, batch)
            out[0].backward()
        model.zero_grad()

    truth = peak_of(run, model, batch)
    assert_peak(
        model, ckconf.Step(batch, lambda m, b: FORMS[form](*outputs(m, b)), accumulate=accumulate), truth
    )
    assert ckconf.estimate(model, ckconf.Step(batch, scalar, accumulate=accumulate)).peak_bytes < 0.9 * truth


def test_an_output_serves_plans_and_verification():
    model, batch = classifier()
    step = ckconf.Step(batch, outputs)
    ckconf.apply(model, ckconf.plan(model, step, budget="100%"), step=step)
    assert ckconf.verify(model, step).ok


@pytest.mark.parametrize(
    ("output", "words"), [({"logits": None}, "no loss in it"), ((torch.ones(3),), "shape"), ((), "tuple")]
)
def test_an_output_without_a_loss_is_refused(output, words):
    model, batch = classifier()
    with pytest.raises(ckconf.CkconfError, match=words):
        ckconf.estimate(model, ckconf.Step(batch, lambda m, b: output))


@pytest.mark.parametrize(
    "make",
    [torch.optim.SGD, partial(torch.optim.AdamW, fused=True), torch.optim.Adafactor, torch.optim.Muon],
    ids=["sgd", "fused", "adafactor", "muon"],
)
def test_optimizers_after_clipping(make):
    model, batch = classifier(rows=2)
    optimizer = make(model.parameters())

    def run():
        scalar(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()

    assert_peak(
        model, ckconf.Step(batch, scalar, make, max_grad_norm=1.0), peak_of(run, model, batch, optimizer)
    )


def test_gradients_are_clipped_to_the_norm():
    model, batch = classifier()
    step = ckconf.Step(batch, scalar, torch.optim.SGD, max_grad_norm=1e-3)
    ckconf.memory.run_step(model, step, step.optimizer(model.parameters()))
    assert nn.utils.get_total_norm([p.grad for p in model.parameters()]) == pytest.approx(1e-3, rel=1e-3)


def test_adafactor_keeps_its_loop_on_a_gpu():
    model, batch = classifier(rows=2)
    peaks = [
        ckconf.estimate(
            model, ckconf.Step(batch, scalar, partial(torch.optim.Adafactor, **keys)), target="cuda"
        )
        for keys in ({}, {"foreach": False})
    ]
    assert peaks[0].peak_bytes == peaks[1].peak_bytes


def test_a_stage_holds_the_batches_in_flight():
    model, batch = classifier()

    def run():
        waiting = [scalar(model, batch) for _ in range(3)]
        for _ in range(2):
            waiting.pop(0).backward()
            waiting.append(scalar(model, batch))
        while waiting:
            waiting.pop(0).backward()
        model.zero_grad()

    assert_peak(model, ckconf.Step(batch, scalar, accumulate=5, in_flight=3), peak_of(run, model, batch))
    one, three = (ckconf.estimate(model, ckconf.Step(batch, scalar, in_flight=n)) for n in (1, 3))
    assert three.activation_bytes == 3 * one.activation_bytes


@pytest.mark.parametrize("keys", [{"in_flight": 0}, {"max_grad_norm": 0}, {"max_grad_norm": "1"}])
def test_bad_settings_are_refused(keys):
    with pytest.raises(ckconf.CkconfError, match=next(iter(keys))):
        ckconf.Step(None, scalar, **keys)


@pytest.mark.parametrize("find", [ckconf.estimate, ckconf.measure])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_callers_autocast_block_is_for_the_forward_only(find, autocast):
    model, batch = classifier(rows=8)
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        with torch.autocast("cpu", torch.bfloat16):
            loss = outputs(model, batch)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step = ckconf.Step(batch, lambda *given: outputs(*given)[0], torch.optim.AdamW, autocast)
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        found = find(model, step)
        assert model(batch[0]).dtype == torch.bfloat16
    assert found.peak_bytes == pytest.approx(peak_of(train, model, batch, optimizer), rel=0.01)


@pytest.mark.parametrize("place", [0, 1])
def test_an_estimate_inside_autocast_leaves_the_casts_shared_as_they_were(place):
    def gradients(estimates):
        (model, batch), (other, _), loss = classifier(), classifier(), 0
        with torch.autocast("cpu", torch.bfloat16):
            for index in range(2):
                if estimates and index == place:
                    ckconf.estimate(other, ckconf.Step(batch, outputs))
                loss = loss + outputs(model, (batch[0] + index, batch[1]))[0]
        return torch.autograd.grad(loss, list(model.parameters()))

    assert all(map(torch.equal, gradients(True), gradients(False)))


def test_another_model_may_refer_to_a_data_set():
    (model, batch), (average, _) = classifier(), classifier()
    step = ckconf.Step(batch, outputs, others=[average])
    average.data = torch.utils.data.TensorDataset(torch.ones(4))
    truth = ckconf.measure(model, step).peak_bytes
    assert ckconf.estimate(model, step).peak_bytes == pytest.approx(truth, rel=0.01)


class Averaging(torch.optim.SGD):
    """Every sixth step it moves towards slow weights, which it makes the first time."""

    steps = 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        for weight in self.param_groups[0]["params"] if self.steps % 6 == 0 else ():
            state = self.state[weight]
            state["slow"] = state["slow"] if state else weight.clone()
            weight.copy_(state["slow"].add_(weight - state["slow"]))


class Bank(nn.Linear):
    def __init__(self, size):
        super().__init__(64, 64, bias=False)
        self.bank = deque(maxlen=size)

    def forward(self, x):
        self.bank.append((z := super().forward(x)).detach())
        return z @ torch.cat(list(self.bank)).T


LATE = {
    "RAdam": (lambda: nn.Linear(64, 4096, False), partial(torch.optim.RAdam, foreach=False), 2),
    "slow weights": (lambda: nn.Linear(64, 4096, False), Averaging, 2),
    "memory bank": (lambda: Bank(8), torch.optim.SGD, 128),
}


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
@pytest.mark.parametrize(("build", "make", "rows"), LATE.values(), ids=LATE)
def test_the_peak_is_that_of_a_run_which_takes_more_in_later_steps(build, make, rows):
    model, x = build(), torch.randn(rows, 64)
    found = ckconf.estimate(model, ckconf.Step(x, lambda model, x: model(x).square().mean(), make))

    def train():
        optimizer = make(model.parameters())
        for _ in range(14):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert found.peak_bytes == pytest.approx(storage_bytes(model.weight, x) + max(levels(train)), rel=0.01)
    assert not found.assumptions


def test_growth_without_an_end_is_named():
    with pytest.warns(ckconf.CkconfWarning, match="keeps 32.0 KiB more each time"):
        found = ckconf.estimate(Bank(None), ckconf.Step(torch.randn(128, 64), lambda m, x: m(x).sum()))
    assert "32.0 KiB more" in found.assumptions[0]
