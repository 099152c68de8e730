"""A plain loop under a supervisor, as `ckconf run` joins them, against the same loop without one."""

import gc
import logging
import multiprocessing
import re
import weakref
from collections import UserDict
from contextlib import suppress
from functools import cache

import pytest
import torch
from torch import nn

import ckconf
from ckconf._torch.counters import around_resets
from ckconf.integrations.scripts.exchange import Exchange, RunRequest
from ckconf.integrations.scripts.finding import trained_through_copies
from ckconf.integrations.scripts.watch import Watch
from ckconf.integrations.steps import Calls
from ckconf.supervision.batches import CallLoss
from ckconf.supervision.forecaster import NoEstimate
from ckconf.supervision.optimizers import rebuilt
from ckconf.supervision.planning import Planning
from ckconf.supervision.prelude import Prelude
from ckconf.supervision.record import Record
from ckconf.supervision.supervisor import Supervisor
from ckconf.supervision.training import Training
from tests.integrations.peaks import peak_of
from tests.memory.truth import allocator_peak


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        return x + self.mlp(x)


def network(width=64):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(4)))


def supervised(models, optimizers, policy="none", planning=None, publish=lambda report: None, **limits):
    supervisor = Supervisor({"defaults": [policy], "validate": limits}, planning=planning)
    training = Training(models[0], optimizers)
    training.models += models[1:]
    supervisor.start(training, Record(supervisor.policy, publish))
    calls = Calls(supervisor)
    for model in models:
        calls.watch(model, model)
    optimizers[-1].register_step_post_hook(lambda *_: supervisor.end_step())
    return supervisor


def ended(supervisor):
    supervisor.finish()
    supervisor.record.close()
    return supervisor.record.report()


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def train(model, optimizer, order, rows=256, device="cpu"):
    """`order` has a letter for each of forward, backward, step, and zero_grad with or without freeing."""
    for letter in order:
        if letter == "f":
            loss = model(torch.ones(rows, 64, device=device)).mean()
        elif letter == "b":
            loss.backward()
        elif letter == "s":
            optimizer.step()
        else:
            optimizer.zero_grad(set_to_none=letter == "z")


@pytest.mark.parametrize("order", ["fbsz", "zfbs", "fzbs", "fbfbsz", "fbs0", "f0bs"])
@pytest.mark.slow
def test_the_estimate_has_the_gradients_that_the_loop_keeps(order):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    truth = weight_bytes(model) + peak_of(lambda: train(model, optimizer, order * 3))[1]
    optimizer.zero_grad()
    supervisor = supervised([model], [optimizer], budget="1GiB")
    train(model, optimizer, order * 3)
    assert ended(supervisor)["validated_peak_bytes"] == pytest.approx(truth, rel=0.01)


def test_a_step_with_a_late_zero_grad_has_the_work_of_one():
    model, steps = (
        network(),
        [
            ckconf.Step(torch.ones(256, 64), lambda m, x: m(x).mean(), late_zero_grad=each)
            for each in (False, True)
        ],
    )
    early, late = (ckconf.estimate(model, each) for each in steps)
    assert late.flops == early.flops and late.peak_bytes > early.peak_bytes
    assert late.peak_bytes == pytest.approx(ckconf.measure(model, steps[1]).peak_bytes, rel=0.005)


@pytest.mark.parametrize(("clears", "deletes"), [(True, False), (False, False), (True, True)])
@pytest.mark.slow
def test_evaluation_counts_what_training_has_left_and_no_more(clears, deletes):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    supervisor, reference = supervised([model], [optimizer], budget="1GiB"), weakref.ref(optimizer)
    train(model, optimizer, "zfbs" * 3 + "z" * clears)
    if deletes:
        del optimizer
        gc.collect()
    assert (reference() is None) == deletes
    with torch.no_grad():
        batch = torch.ones(2048, 64)
        model(batch)
    found = ended(supervisor)["evaluation_peak_bytes"]
    with torch.no_grad():
        truth = batch.nbytes + peak_of(lambda: model(batch))[1]
    assert found == pytest.approx(
        truth + (1 + (not clears) + 2 * (not deletes)) * weight_bytes(model), rel=0.005
    )


def test_another_models_gradients_count_against_the_limit():
    def run(budget):
        large, small = network(256), network()
        optimizers = [torch.optim.SGD(each.parameters()) for each in (large, small)]
        supervisor = supervised([large, small], optimizers, budget=f"{budget}B")
        try:
            large(torch.ones(1, 256)).mean().backward()
            small(torch.ones(1024, 64))
        finally:
            supervisor.stop()

    small, large = network(), weight_bytes(network(256))
    alone = allocator_peak(small, ckconf.Step(torch.ones(1024, 64), lambda m, x: m(x).mean()))
    run(alone + int(2.1 * large))
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        run(alone + int(1.9 * large))


class Towers(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.left, self.right, self.scale, self.form = (
            network(),
            network(),
            nn.Parameter(torch.ones([])),
            form,
        )

    def forward(self, x):
        return self.form(self.left(x), self.right(x), self.scale.exp())


FORMS = {
    "scalar last": lambda a, b, scale: (a, b, scale),
    "scalar first": lambda a, b, scale: (scale, a, b),
    "mapping": lambda a, b, scale: {"a": a, "penalty": b.mean(), "scale": scale},
    "loss first": lambda a, b, scale: ((a * b).mean() * scale, a, b),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_backward_from_a_models_outputs_reaches_every_weight(form):
    model = Towers(form)
    CallLoss([model])(model, [((torch.ones(2, 64),), {})]).backward()
    assert all(each.grad is not None for each in model.parameters())


def test_an_estimate_between_two_calls_leaves_autocasts_cache():
    def gradients(is_supervised):
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        supervisor = supervised([model], [optimizer]) if is_supervised else Supervisor(None)
        with torch.autocast("cpu", torch.bfloat16):
            loss = (model(torch.randn(8, 64)) * model(torch.randn(8, 64))).sum()
        loss.backward()
        supervisor.stop()
        return [each.grad for each in model.parameters()]

    assert all(map(torch.equal, gradients(True), gradients(False)))


class Narrow(torch.optim.Optimizer):
    def __init__(self, params, copies, dtype=torch.float32):
        super().__init__(params, {"lr": 1.0})
        self.copies, self.dtype = copies, dtype

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["moments"] = weight.new_zeros(self.copies, *weight.shape, dtype=self.dtype)


@pytest.mark.parametrize(
    ("make", "share"), [(lambda weights: Narrow(weights, 2, torch.uint8), 0.5), (torch.optim.Adagrad, 1)]
)
def test_an_optimizer_is_traced_with_the_settings_that_it_has(make, share):
    model = network()
    optimizer = make(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step = ckconf.Step(
        torch.ones(1, 64), lambda m, x: m(x).mean(), rebuilt([optimizer], [*model.parameters()])
    )
    state = ckconf.estimate(model, step).by_kind["optimizer state"]
    assert state == pytest.approx(share * weight_bytes(model), rel=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(("tiling", "evaluates_first"), [(None, False), (None, True), (False, False)])
def test_a_plan_gets_the_tiles_that_evaluation_needs(tiling, evaluates_first):
    model, batch = network(16), torch.ones(1, 2**16, 16)
    optimizer = torch.optim.SGD(model.parameters())
    with torch.no_grad():
        budget = int(0.75 * (batch.nbytes + peak_of(lambda: model(batch))[1]))

    def run():
        supervisor = supervised([model], [optimizer], planning=Planning(budget, options={"tiling": tiling}))
        for trains in not evaluates_first, True:
            if trains:
                model(batch[:, :8]).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                model(batch)
        return ended(supervisor)

    if tiling is False:
        with pytest.raises(ckconf.BudgetError, match="gradients off"):
            run()
    else:
        assert run()["fits"]
        with torch.no_grad():
            assert batch.nbytes + peak_of(lambda: model(batch))[1] < budget


def test_a_step_that_fails_is_not_taken_for_evaluation():
    model = network()
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())], budget="8MiB")
    model(torch.ones(1, 64)) + torch.ones(2**16, 64)
    supervisor.stop()
    supervisor.record.close()
    assert "so the step holds" in supervisor.record.report()["error"]


@pytest.mark.cuda
@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator])
def test_a_peak_is_read_before_the_script_resets_it(module):
    model = network().cuda()
    optimizer = torch.optim.SGD(model.parameters())
    (reset := module.reset_peak_memory_stats)()
    supervisor = supervised([model], [optimizer], budget="8GiB")
    train(model, optimizer, "fbsz", device="cuda")
    torch.empty(2**28, device="cuda")
    reset()
    train(model, optimizer, "fbsz", device="cuda")
    assert ended(supervisor)["measured_peak_bytes"] > 2**30 > torch.cuda.max_memory_allocated()


@pytest.mark.cuda
def test_a_run_that_has_caught_an_out_of_memory_error_is_not_said_to_fit():
    model = network().cuda()
    optimizer = torch.optim.SGD(model.parameters())
    supervisor = supervised([model], [optimizer], fits="8GiB")
    train(model, optimizer, "fbsz", device="cuda")
    assert supervisor.record.report()["fits"]
    with suppress(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")
    torch.cuda.reset_accumulated_memory_stats()
    report = ended(supervisor)
    assert report["fits"] is None and "ran out of memory" in report["warnings"][-1]


class Orthogonal(Narrow):
    def __init__(self, params):
        assert isinstance(params[0], nn.Parameter)
        super().__init__(params, 3)


class Sharp(torch.optim.Optimizer):
    def __init__(self, params, base):
        super().__init__(params, {})
        self.base = base(self.param_groups)

    def step(self, closure):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "share"), [(Orthogonal, 3), (lambda weights: Sharp(weights, torch.optim.Adagrad), 1)]
)
def test_an_optimizer_is_traced_though_it_cannot_be_constructed_again(make, share):
    model = network()
    optimizer = make([*model.parameters()])
    step = Training(model, [optimizer]).completed(ckconf.Step(torch.ones(1, 64), lambda m, x: m(x).mean()))
    state = ckconf.estimate(model, step).by_kind["optimizer state"]
    assert state == pytest.approx(share * weight_bytes(model), rel=0.001)


@pytest.mark.slow
def test_weights_that_thaw_are_estimated_before_they_train():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    truth = weight_bytes(model) + peak_of(lambda: train(model, optimizer, "fbsz"))[1]
    model[:-1].requires_grad_(False)
    supervisor = supervised([model], [optimizer], budget=f"{int(0.9 * truth)}B")
    train(model, optimizer, "fbsz" * 4)
    model.requires_grad_(True)
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        train(model, optimizer, "f")
    assert not supervisor.is_active


@pytest.mark.slow
def test_every_call_of_a_step_is_in_its_estimate():
    cell = network()[0]
    optimizer = torch.optim.SGD(cell.parameters())

    def unrolled():
        train(nn.Sequential(*[cell] * 11), optimizer, "fbsz")

    truth = weight_bytes(cell) + peak_of(unrolled)[1]
    supervisor = supervised([cell], [optimizer], budget="1GiB")
    unrolled()
    assert ended(supervisor)["validated_peak_bytes"] == pytest.approx(truth, rel=0.02)


def test_a_step_over_a_planned_budget_is_a_failure_though_training_goes_on():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    peak = weight_bytes(model) + peak_of(lambda: train(model, optimizer, "fbsz"))[1]
    supervisor = supervised([model], [optimizer], planning=Planning(int(1.1 * peak)))
    loss = model(torch.ones(256, 64)).mean()
    torch.ones(peak // 3, dtype=torch.uint8)
    loss.backward()
    optimizer.step()
    report = ended(supervisor)
    assert report["fits"] is False and "new plan" in report["error"] and not report["warnings"]


@pytest.mark.slow
def test_one_model_of_several_can_be_deleted():
    first, second = network(), network()
    optimizers = [torch.optim.SGD(each.parameters()) for each in (first, second)]
    supervisor = supervised([first, second], optimizers, "full", budget="1GiB")
    train(first, optimizers[0], "fbsz")
    train(second, optimizers[1], "fbsz" * 4)
    weight = weakref.ref(first[0].mlp[0].weight)
    del first, optimizers[0]
    gc.collect()
    assert weight() is None
    train(second, optimizers[0], "fbsz", rows=512)
    assert ended(supervisor)["fits"]


def test_a_run_of_which_a_part_was_not_measured_is_not_said_to_fit():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    supervisor = supervised([model], [optimizer], budget="1GiB")
    train(model, optimizer, "fbsz")
    peak_of(lambda: train(model, optimizer, "fbsz"))
    assert ended(supervisor)["fits"] is None


def test_an_estimate_of_like_blocks_leaves_no_copy_of_the_model():
    class Marked(Block):
        pass

    model = nn.Sequential(*(Marked(8) for _ in range(12)))
    ckconf.estimate(model, ckconf.Step(torch.ones(4, 8), lambda m, x: m(x).mean()), "full")
    gc.collect()
    assert sum(type(each) is Marked for each in gc.get_objects()) == 12


@pytest.mark.cuda
def test_the_peak_before_training_is_held_to_the_limits():
    prelude = Prelude()
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    with around_resets(prelude.before_reset):
        torch.cuda.reset_peak_memory_stats()
    model = network().cuda()
    supervisor = Supervisor({"validate": {"budget": "1GiB"}})
    (record := Record(supervisor.policy)).prelude = prelude
    prelude.ran_out = False
    torch.cuda.reset_accumulated_memory_stats()
    supervisor.start(Training(model), record)
    supervisor.before_batch(ckconf.Step(torch.ones(1, 64, device="cuda"), lambda m, x: m(x).mean()))
    with pytest.raises(ckconf.BudgetError, match="before training"):
        supervisor.end_step()


def test_a_run_is_said_to_fit_only_once_its_last_stretch_is_read():
    model, reports = network(), []
    optimizer = torch.optim.SGD(model.parameters())
    supervisor = supervised([model], [optimizer], publish=reports.append, budget="1GiB")
    train(model, optimizer, "fbsz")
    assert reports[-1]["measured_peak_bytes"] and reports[-1]["fits"] is None
    ended(supervisor)
    assert reports[-1]["fits"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_read_to_its_end_and_closes_no_record_of_its_parents():
    def in_a_fork(work):
        (process := multiprocessing.get_context("fork").Process(target=work)).start()
        process.join(60)
        process.kill()

    def work():
        torch.set_num_threads(1)
        supervisor = watch.new_supervisor(is_loop=True)
        kept.extend([supervisor, model := network(8)])
        supervisor.start(Training(model), watch.new_record(supervisor.policy))
        in_a_fork(int)
        supervisor.end_step()
        torch.empty(2**22)

    kept, policy = [], ckconf.load_policy({"validate": {"budget": "8MiB"}})
    with Exchange.opened(RunRequest(policy=policy)) as exchange:
        watch = Watch(exchange, Prelude())
        in_a_fork(work)
        (report,) = exchange.reports()
    assert report["fits"] is False and report["measured_peak_bytes"] > 2**24


class Widening(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, source, target, copies=1, step=0):
        return self.layer(source).sum() + self.layer(target).repeat(1, 2**12 * (copies or 64)).sum()


@pytest.mark.parametrize(
    ("rows", "keywords"), [((512, 256), {}), ((1024, 8), {"copies": 0}), ((1024, 8), {"copies": 64})]
)
def test_a_call_is_estimated_if_any_one_argument_asks_for_more(rows, keywords):
    model = Widening()
    supervised([model], [torch.optim.SGD(model.parameters())], budget="2MiB")
    with torch.no_grad():
        model(torch.ones(1024, 1), torch.ones(8, 1), **dict.fromkeys(keywords, 1))
        with pytest.raises(ckconf.BudgetError, match="estimated peak"):
            model(*(torch.ones(each, 1) for each in rows), **keywords)


def test_a_counter_among_the_arguments_is_estimated_only_as_it_doubles():
    model, batch = Widening(), torch.ones(8, 1)
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())], budget="200KiB")
    with torch.no_grad():
        for step in range(1, 65):
            model(batch, batch, step=step)
    supervisor.stop()
    assert len(supervisor.record.forecasts) == 7


def test_a_refusal_promises_nothing_of_calls_to_come_and_knows_which_blocks_ran():
    first, second = network(8), nn.Sequential(*(Block(8) for _ in range(12)))
    batch, optimizer = torch.ones(4096, 8), torch.optim.SGD(first.parameters())
    supervisor = supervised([first, second], [optimizer], "full", budget="1GiB")
    second(first(batch))
    supervisor.stop()
    assert not any(note.is_shortfall for note in supervisor.record.forecasts[-1].estimate.advice)

    supervised([first, second], [optimizer], budget="4MiB").training.has_several = True
    with pytest.raises(ckconf.BudgetError, match="calls so far need") as caught:
        first(batch)
    assert "it fits" not in str(caught.value)


@pytest.mark.slow
def test_a_model_goes_with_its_last_reference():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    supervisor, reference = supervised([model], [optimizer], "full", budget="1GiB"), weakref.ref(model)
    train(model, optimizer, "fbsz" * 4)
    gc.collect()
    gc.disable()
    try:
        del model, optimizer
        assert reference() is None
    finally:
        gc.enable()
    assert ended(supervisor)["fits"]


def test_the_model_inside_a_wrapper_is_watched_and_still_compiles_as_one_graph():
    inner = network(8)
    model = torch.compile(inner, backend="eager", fullgraph=True)
    supervised([model], [torch.optim.SGD(model.parameters())], budget="1MiB")
    model(torch.ones(2, 8))
    with torch.no_grad(), pytest.raises(ckconf.BudgetError, match="gradients off"):
        inner(torch.ones(2**14, 8))


@pytest.mark.cuda
def test_the_limits_follow_a_model_to_the_gpu_and_stay_there():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    supervisor = supervised([model], [optimizer], budget="1GiB")
    train(model, optimizer, "f")
    train(model.cuda(), optimizer, "fbsz", device="cuda")
    with torch.no_grad():
        model.cpu()(torch.ones(8, 64))
    report = ended(supervisor)
    assert list(report["measured_by_device"]) == ["cuda:0"] and report["evaluation_peak_bytes"] is None


@pytest.mark.slow
def test_a_fabric_module_in_mixed_precision_has_an_estimate():
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", precision="bf16-mixed")
    model, batch = fabric.setup(network()), torch.ones(512, 64)
    found = ckconf.estimate(model, ckconf.Step(batch, lambda m, x: m(x).mean()))
    truth = weight_bytes(model) + batch.nbytes + peak_of(lambda: fabric.backward(model(batch).mean()))[1]
    assert found.peak_bytes == pytest.approx(truth, rel=0.1)


def test_what_a_library_says_once_is_not_used_up_by_an_estimate(monkeypatch, caplog):
    monkeypatch.setattr(logging.Logger, "warning_once", cache(logging.Logger.warning), raising=False)
    model = network(8)
    model[0].register_forward_hook(lambda *_: logging.getLogger("a_library").warning_once("once"))
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())])
    model(torch.ones(2, 8))
    supervisor.stop()
    assert supervisor.record.forecasts and caplog.messages == ["once"]


@pytest.mark.filterwarnings("ignore:.*runs without its policy")
def test_a_model_can_be_mapped_under_a_limit():
    model, batch = network(), torch.randn(5, 4, 64)
    expected = torch.vmap(model)(batch)
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())], "full", budget="1GiB")
    assert torch.equal(torch.vmap(model)(batch), expected)
    supervisor.stop()


def test_bytes_that_an_estimate_of_the_batch_shows_are_not_taken_for_unseen():
    class Shared(nn.Sequential):
        def forward(self, x, share):
            return super().forward(x.repeat(int(1024 * share), 1))

    model, planning = Shared(*network(16)), Planning(2**21, options={"tiling": False})
    optimizer = torch.optim.SGD(model.parameters())
    supervisor = supervised([model], [optimizer], planning=planning)
    for share in 0.1, 1.0:
        model(torch.ones(1, 16), share).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    supervisor.stop()
    assert planning.count == 2 and planning.unseen_bytes < 2**21 // 20


def test_a_step_from_before_the_plan_adds_nothing_to_its_reserve():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    peak = weight_bytes(model) + peak_of(lambda: train(model, optimizer, "fbsz", rows=1024))[1]
    planning = Planning(int(0.8 * peak), waits=True)
    supervisor = supervised([model], [optimizer], planning=planning)
    train(model, optimizer, "fbsz", rows=1024)
    assert "new plan" in ended(supervisor)["error"] and (planning.count, planning.unseen_bytes) == (1, 0)


def test_a_model_may_have_lazy_weights():
    model = nn.Sequential(nn.LazyLinear(64), network())
    assert trained_through_copies(model, [torch.optim.SGD(model.parameters())]) == set()
    assert trained_through_copies(model, []) == set()


@pytest.mark.slow
def test_a_budget_is_not_refused_for_a_loss_that_the_loop_does_not_have():
    model = nn.Sequential(*network(), nn.Linear(64, 4096))
    optimizer = torch.optim.SGD(model.parameters())

    def loop():
        for _ in range(3):
            train(model, optimizer, "fbsz", rows=1024)

    budget = int(1.1 * (weight_bytes(model) + peak_of(loop)[1]))
    supervisor = supervised([model], [optimizer], planning=Planning(budget))
    loop()
    assert ended(supervisor)["fits"] and "cross-entropy" in supervisor.record.policy.description


class LikeAMetric(nn.Linear):
    """As in torchmetrics, its hash changes with its state, and it equals everything."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def __hash__(self):
        return hash((id(self), self.calls))

    def __eq__(self, other):
        return True


def test_a_module_with_a_hash_of_its_own_is_watched_once_and_seen_in_each_call(monkeypatch):
    model, metric, seen = network(), LikeAMetric(64, 64), []
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())])
    monkeypatch.setattr(supervisor, "before_batch", seen.append)
    calls = Calls(supervisor)
    for _ in range(3):
        calls.watch(metric)
        metric(torch.ones(1, 64))
    supervisor.stop()
    assert len(seen) == 3


def test_a_loops_plan_has_room_for_the_output_that_the_loop_holds():
    class WithLoss(nn.Sequential):
        def forward(self, x):
            y = super().forward(x).repeat(1, 16)
            return {"loss": nn.functional.cross_entropy(y, x[:, 0].long()), "logits": y}

    def train(model, optimizer):
        for _ in range(2):
            output = model(torch.ones(2048, 64))
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    model = WithLoss(*network())
    optimizer = torch.optim.SGD(model.parameters())
    budget = int(0.9 * peak_of(lambda: train(model, optimizer))[1])
    supervisor = supervised([model], [optimizer], planning=Planning(budget))
    train(model, optimizer)
    assert ended(supervisor)["measured_peak_bytes"] <= budget
    assert supervisor.record.overrun is None


def test_advice_for_a_loop_keeps_the_examples_of_a_step():
    model = network()
    supervised([model], [torch.optim.SGD(model.parameters())], "full", budget="12MiB")
    with pytest.raises(ckconf.BudgetError, match="times the accumulation") as caught:
        model(torch.ones(8192, 64))
    share, factor = re.search(r"1/(\d+) of the batch size at (\d+) times", str(caught.value)).groups()
    step = ckconf.Step(torch.ones(8192 // int(share), 64), lambda m, x: m(x).mean(), accumulate=2)
    assert share == factor and allocator_peak(network(), step, "full") <= 12 * 2**20


def test_an_evaluation_with_gradients_on_is_told_so():
    model = network().eval()
    supervised([model], [torch.optim.SGD(model.parameters())], budget="8MiB")
    with pytest.raises(ckconf.BudgetError, match=r"eval mode.*no_grad"):
        model(torch.ones(8192, 64))


def test_the_optimizer_state_of_an_earlier_stage_is_counted_before_the_step():
    earlier, model = network(256), network(8)
    old, new = torch.optim.Adam(earlier.parameters()), torch.optim.SGD(model.parameters())
    earlier(torch.ones(256)).sum().backward()
    old.step()
    supervised([model], [old, new], budget=2 * weight_bytes(earlier) + 2**20)
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        model(torch.ones(2048, 8))  # which takes about 3 MiB


def test_a_loss_that_cannot_be_traced_is_measured_from_its_start():
    model, batches = network(), (each for each in [torch.ones(1, 64)])
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())], budget="8MiB")
    with pytest.raises(NoEstimate):
        supervisor.before_batch(ckconf.Step(None, lambda m, _: m(next(batches)).sum()), has_fallback=True)
    torch.empty(2**22)
    with pytest.raises(ckconf.BudgetError, match="measured peak"):
        ended(supervisor)


@pytest.mark.cuda(devices=2)
def test_every_gpu_is_held_to_the_limits():
    budget = max(map(torch.cuda.max_memory_allocated, (0, 1))) + 2**28
    model = network().cuda()
    supervisor = supervised([model], [optimizer := torch.optim.SGD(model.parameters())], budget=budget)
    train(model, optimizer, "fbsz", device="cuda")
    torch.empty(2 * budget, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(ckconf.BudgetError, match="measured peak"):
        ended(supervisor)
    torch.cuda.reset_peak_memory_stats(1)


@pytest.mark.cuda(devices=2)
def test_calls_on_two_gpus_are_estimated_together():
    towers = nn.ModuleList(network().to(f"cuda:{index}") for index in (0, 1))
    calls = [((torch.ones(256, 64, device=f"cuda:{index}"),), {}) for index in (0, 1)]
    found = ckconf.estimate(towers, ckconf.Step(calls, CallLoss(list(towers))))
    assert min(found.by_device["cuda:0"], found.by_device["cuda:1"]) >= 2 * weight_bytes(towers[0])


@pytest.mark.parametrize("wrap", [dict, UserDict])
def test_no_batch_is_held_past_its_use(wrap):
    model = network()
    supervisor = supervised([model], [torch.optim.SGD(model.parameters())], budget="1GiB")
    batch = wrap(images=torch.ones(256, 64))
    supervisor.before_batch(ckconf.Step(batch, lambda m, given: m(given["images"]).mean()))
    images = weakref.ref(batch["images"])
    del batch
    assert images() is None


def test_what_follows_an_exception_in_the_trainer_is_measured():
    model, reports = network(), []
    optimizer = torch.optim.SGD(model.parameters())
    supervisor = supervised([model], [optimizer], publish=reports.append, budget="8MiB")
    train(model, optimizer, "fbszf")
    supervisor.interrupt()
    torch.empty(2**22)
    supervisor.record.close()
    assert reports[-1]["fits"] is False


@pytest.mark.cuda
def test_a_script_that_leaves_training_to_its_workers_is_held_to_the_limits():
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    with Exchange.opened(RunRequest(policy=ckconf.load_policy({"validate": {"budget": "1GiB"}}))) as exchange:
        Watch(exchange, Prelude()).check_unsupervised()
        (report,) = exchange.reports()
    torch.cuda.reset_peak_memory_stats()
    assert "outside the training" in report["error"]
