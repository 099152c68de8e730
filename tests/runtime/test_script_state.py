"""What a script's own code names outside the model: banks, sums and logs, and what other threads own."""

import queue
import threading
from collections import Counter, deque
from contextlib import AbstractContextManager
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import torch
from torch import nn

import ckconf
from benchmarks.harness import RULES, Places, assert_same, observe, seed

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

WIDTH = 40
every_replay = pytest.mark.parametrize("key", ["full", "reentrant", "tiled-optional"])


def model_with(inside, key):
    """`inside` takes the block's hidden activation, and returns it."""

    class Block(nn.Sequential):
        def forward(self, x):
            return self[1](inside(self[0](x)).tanh())

    model = nn.Sequential(nn.Linear(4, 4), Block(nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4)))
    if key is not None:
        ckconf.apply(model, RULES[key].policy(Places(block="1", part="1", head=""), rows=4))
    return model


class Bank:
    def __init__(self):
        self.mean = torch.zeros(WIDTH)

    def update(self, rows):
        self.mean.lerp_(rows.detach().mean(0), 0.5)
        return rows - self.mean


def a_bank():
    bank = Bank()
    return lambda h: bank.update(h), lambda: bank.mean.clone()


def a_large_sum():
    sums = {"hessian": torch.zeros(WIDTH, WIDTH)}

    def inside(h):
        sums["hessian"] += h.detach().T @ h.detach()
        return h

    return inside, lambda: sums["hessian"].clone()


def a_nested_log():
    log = {"train": {"early": {"sizes": [torch.zeros(())] * 5000}}}
    return (
        lambda h: log["train"]["early"]["sizes"].append(h.detach().norm()) or h,
        lambda: torch.stack(log["train"]["early"]["sizes"]),
    )


def a_submodules_method():
    sums = {"total": torch.zeros(WIDTH)}

    class Observer(nn.Module):
        def observe(self, h):
            sums["total"] += h.detach().sum(0)
            return h

    observer = Observer()
    return lambda h: observer.observe(h), lambda: sums["total"].clone()


def a_list_of_sums():
    totals = [0.0] * 12

    def inside(h):
        totals[10] += h.detach().sum()
        return h

    return inside, lambda: totals[10] * 1


def an_attribute_of_a_weight():
    weights = [nn.Parameter(torch.ones(WIDTH))]

    def inside(h):
        weights[0].uses = getattr(weights[0], "uses", 0) + 1
        return h * weights[0]

    return inside, lambda: weights[0].uses


def a_log_of_objects():
    log = []
    return lambda h: log.append(SimpleNamespace(h=h.detach())) or h, lambda: [each.h for each in log]


def a_window_of_numbers():
    recent = deque(maxlen=4)
    return lambda h: recent.append(float(h.detach().norm())) or h, lambda: list(recent)


def a_count_of_choices():
    chosen = Counter()
    return lambda h: chosen.update(h.argmax(-1).tolist()) or h, lambda: sorted(chosen.items())


def a_bank_with_a_base(base, *arguments):
    class Derived(Bank, base):
        def __init__(self):
            base.__init__(self, *arguments)
            Bank.__init__(self)

        def __exit__(self, *error):
            pass

    bank = Derived()
    return lambda h: bank.update(h), lambda: bank.mean.clone()


def a_context_manager():
    return a_bank_with_a_base(AbstractContextManager)


def an_optimizer_that_gathers_statistics():
    return a_bank_with_a_base(torch.optim.Optimizer, [nn.Parameter(torch.ones(1))], {})


def a_weak_dictionary():
    banks = WeakKeyDictionary({Bank: Bank()})
    return lambda h: banks[Bank].update(h), lambda: banks[Bank].mean.clone()


def an_alias_of_apply():
    class Scaled(torch.autograd.Function):
        largest = torch.zeros(())

        @staticmethod
        def forward(ctx, h):
            Scaled.largest.add_(h.abs().max())
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / Scaled.largest

    return Scaled.apply, Scaled.largest.clone


@pytest.mark.parametrize("key", ["tiled", "chunked_loss"])
def test_a_mask_that_is_looked_up_by_its_weight_is_applied(key):
    class Pruned(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * masks.get(id(self.weight), 1))

    def run(policy):
        seed()
        model = nn.Sequential(nn.Linear(4, 4), Pruned(4, 4))
        masks[id(model[1].weight)] = torch.eye(4)
        ckconf.apply(model, policy)
        return observe(model, lambda m: m(torch.randn(9, 4)).square().sum().backward(), 2)

    masks = {}
    assert_same(run(RULES[key].policy(Places(block="", part="1", head="1"), rows=4)), run("none"))


def test_a_head_whose_weight_is_written_through_data_before_backward_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, WIDTH))
    ckconf.apply(model, RULES["chunked_loss"].policy(Places(block="", part="", head="1"), rows=4))
    loss = nn.functional.cross_entropy(model(torch.randn(9, 4)), torch.arange(9))
    model[1].weight.data.clamp_(-0.1, 0.1)
    with pytest.raises(ckconf.RecomputeError, match="weights has been changed"):
        loss.backward()


BY_LENGTH = {
    "a list": lambda h: h * torch.tensor([1 / len(h)]),
    "a sum of ones": lambda h: h / h.new_ones(len(h)).sum(0, keepdim=True),
    "a cast": lambda h: h.to(torch.bfloat16 if len(h) > 8 else torch.float32).float(),
}


@pytest.mark.parametrize("inside", BY_LENGTH.values(), ids=BY_LENGTH)
def test_tiles_never_use_their_own_length(inside):
    def run(key):
        seed()
        return observe(model_with(inside, key), lambda m: m(torch.randn(9, 4)).sum().backward(), 2)

    assert_same(run("tiled"), run(None))


@every_replay
@pytest.mark.parametrize(
    "make",
    [
        a_bank,
        a_large_sum,
        a_nested_log,
        a_submodules_method,
        a_list_of_sums,
        a_log_of_objects,
        a_window_of_numbers,
        a_count_of_choices,
        a_context_manager,
        an_optimizer_that_gathers_statistics,
        a_weak_dictionary,
        an_alias_of_apply,
        an_attribute_of_a_weight,
    ],
)
def test_what_forward_adds_to_is_added_to_once(make, key):
    def run(key):
        seed()
        inside, read = make()
        return observe(model_with(inside, key), lambda m: (m(torch.randn(9, 4)).sum().backward(), read()), 6)

    assert_same(run(key), run(None), 1e-5)


@every_replay
@pytest.mark.parametrize("holder", ["object", "dict"])
def test_what_another_thread_writes_beside_a_setting_is_kept(key, holder):
    args = SimpleNamespace(scale=0.5, loaded=deque())
    table, writes = vars(args), SimpleNamespace(count=0, lock=threading.Lock())

    def load():
        args.loaded.append(writes.count)
        args.latest = writes.count = writes.count + 1

    readers = {"object": lambda h: h * args.scale, "dict": lambda h: h * table["scale"]}
    model = model_with(readers[holder], key)
    other = SimpleNamespace(load=load, lock=threading.Lock())  # as out of reach as a thread is
    model[1][0].forward = lambda x, usual=model[1][0].forward: vars(other)["load"]() or usual(x)
    for _ in range(5):
        model(torch.randn(9, 4)).sum().backward()
    assert list(args.loaded) == list(range(writes.count)) and args.latest == writes.count


@every_replay
def test_a_model_that_forward_only_asks_about_may_be_stepped_before_backward(key):
    other = nn.Linear(2, 2)
    model = model_with(lambda h: h * other.training, key)
    for _ in range(5):
        loss = model(torch.randn(9, 4)).sum()
        other.weight.detach().add_(1)
        loss.backward()
    assert model[0].weight.grad.any()


def test_a_module_that_feeds_a_queue_runs_whole():
    sent = queue.Queue()
    model_with(lambda h: sent.put(h.detach()) or h, "tiled")(torch.randn(9, 4)).sum().backward()
    assert [each.shape for each in sent.queue] == [(9, WIDTH)]


def test_a_chunked_output_cannot_be_another_tensors_data():
    model, other = nn.Sequential(nn.Linear(4, 4)), torch.zeros(9, 4)
    ckconf.apply(model, RULES["chunked_loss"].policy(Places(block="", part="", head="0"), rows=4))
    other.data = model(torch.randn(9, 4))
    with pytest.raises(RuntimeError, match="no memory for `data` to share"):
        other.sum()
    with pytest.raises(RuntimeError, match="no memory for `data` to share"):
        model(other).sum().backward()


def test_a_hook_on_chunked_logits_after_a_gradient_penalty_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, WIDTH))
    ckconf.apply(model, RULES["chunked_loss"].policy(Places(block="", part="", head="1"), rows=4))
    logits = model(torch.randn(9, 4))
    torch.autograd.grad(
        nn.functional.cross_entropy(logits, torch.arange(9)), model[0].weight, create_graph=True
    )
    with pytest.raises(ckconf.RecomputeError, match="create_graph"):
        logits.register_hook(torch.neg)


@pytest.mark.parametrize("mode", ["full", "reentrant"])
def test_a_sparse_buffer_that_forward_changes_is_changed_once(mode):
    class Decaying(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * self.table.mul_(0.9).to_dense()).sin()

    def run(mode):
        seed()
        model = nn.Sequential(nn.Linear(4, 4), Decaying(4, 4))
        model[1].register_buffer("table", torch.ones(4).to_sparse())
        if mode is not None:
            ckconf.apply(model, {"rules": {"layer": {"match": {"name": "1"}, "mode": mode}}})
        for _ in range(5):
            model(torch.randn(3, 4)).sum().backward()
        return model[1].table.to_dense(), model[0].weight.grad

    torch.testing.assert_close(run(mode), run(None))


class RoundingItsInput(nn.Linear):
    def forward(self, x):
        x.data.copy_((x.data * 2).round() / 2)
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    "keys",
    [{"mode": "full"}, {"mode": "selective"}, {"mode": "reentrant"}, {"mode": "none", "offload": "disk"}],
)
def test_a_block_may_write_through_data_to_what_the_one_before_has_saved(keys):
    def gradients(rules):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), *(RoundingItsInput(8, 8) for _ in range(4)))
        ckconf.apply(model, {"rules": rules})
        for _ in range(5):
            model(torch.randn(256, 8)).square().mean().backward()
        return [each.grad for each in model.parameters()]

    found = gradients({"blocks": {"match": {"name": "[1-4]"}, **keys}})
    torch.testing.assert_close(found, gradients({}), rtol=0, atol=0)
