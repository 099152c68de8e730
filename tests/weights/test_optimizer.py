"""`offload_optimizer` with real values, on streams that delay each copy as long as they may."""

import copy
import io
import signal
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import ckconf
from benchmarks.harness import assert_same, differences, observe, seed
from ckconf._torch.optimizers import owners_of_gradients
from ckconf.runtime import regions
from ckconf.runtime.residency.offloaded import Offloaded, host_ops
from ckconf.runtime.residency.offloaded.homes import Pinned
from tests.weights.support import BLOCK_BYTES, DEPTH, VOCABULARY, WIDTH, away, batch, stack

HEAD_BYTES = VOCABULARY * WIDTH * 4
MATRIX_BYTES = DEPTH * BLOCK_BYTES + HEAD_BYTES
FUSED = partial(optim.AdamW, fused=True)


def trainable(**options):
    return stack(**options).requires_grad_(True)


def policy(weights="cpu", *built_ins, **keys):
    rules = {name: {"offload_weights": weights} for name in ("blocks", "embedding", "head")}
    rules["blocks"] |= keys
    return {"defaults": [*built_ins, "offload_optimizer"], "rules": rules}


def offloaded(weights="cpu", *built_ins, depth=DEPTH, **keys):
    ckconf.apply(model := trainable(depth=depth), policy(weights, *built_ins, **keys))
    return model


@pytest.fixture(params=["none", "cpu"], ids=["resident", "offloaded"])
def weights(request, link):
    yield request.param
    link.drain()
    assert link.used_after_free == 0


def step_of(optimizer, accumulate=1, set_to_none=True):
    def step(model):
        optimizer.zero_grad(set_to_none=set_to_none)
        losses = [model(batch().roll(shift, 1) + shift & 63) for shift in range(accumulate)]
        for loss in losses:
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return losses, norm, [list(state.values()) for state in optimizer.state.values()]

    return step


def trained(model, make=FUSED, steps=2, **options):
    seed()
    return observe(model, step_of(make(model.parameters()), **options), steps)


def matrices(model):
    return [each for each in model.parameters() if each.ndim > 1]


def state_of(optimizer):
    values = (each for state in optimizer.state.values() for each in state.values())
    return [each for each in values if torch.is_tensor(each) and each.ndim > 1]


def is_away(tensors):
    return bool(tensors) and all(isinstance(each, Offloaded) and each.part.data is None for each in tensors)


def host_of(model):
    (host,) = {region.host for region in regions(model)}
    return host


class Handwritten(optim.Optimizer):
    """Makes its state without `zeros_like`, writes through a local name, and assigns to `data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter not in self.state:
                mean = self.state[parameter]["mean"] = torch.zeros(parameter.shape, device=parameter.device)
                mean += 0.01
            mean = self.state[parameter]["mean"] = 0.9 * self.state[parameter]["mean"] + parameter.grad
            parameter.data = parameter.data - 0.01 * (mean.sign() + torch.rand_like(mean))


class LooksAhead(optim.SGD):
    """As sharpness-aware optimizers do, it gives each weight the memory of a copy in its state."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        for parameter in parameters:
            self.state[parameter]["earlier"] = parameter.data.clone()
            parameter.add_(parameter.grad)
        for parameter in parameters:
            parameter.data = self.state[parameter]["earlier"]
            self.state[parameter]["earlier"] = parameter.grad.clone()
        super().step()


def adafactor(parameters):
    return pytest.importorskip("transformers.optimization").Adafactor(parameters, beta1=0.9)


def in_8_bits(parameters):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, min_8bit_size=1024)


OPTIMIZERS = {
    "fused": FUSED,
    "foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "one by one": partial(optim.Adam, foreach=False, weight_decay=0.1, amsgrad=True),
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "fused sgd": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "adagrad": optim.Adagrad,  # which makes its state as it is built
    "adafactor": optim.Adafactor,
    "muon": lambda parameters: optim.Muon([each for each in parameters if each.ndim == 2]),
    "handwritten": Handwritten,
    "looks ahead": LooksAhead,
    "bitsandbytes": pytest.param(in_8_bits, marks=pytest.mark.slow),
    "transformers' adafactor": pytest.param(adafactor, marks=pytest.mark.slow),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_users_optimizer_gives_what_it_gives_without_the_policy(make, weights):
    expected, model = trained(trainable(depth=3), make), trainable(depth=3)
    optimizer = make(model.parameters())
    ckconf.apply(model, policy(weights))
    assert_same(trained(model, lambda _: optimizer), expected)
    assert is_away([each.grad for each in matrices(model)]) and is_away(state_of(optimizer))
    assert len(away(model)) == (weights == "cpu") * len(matrices(model)) and "data" not in vars(nn.Parameter)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "keys", [{"mode": "full", "offload": "cpu"}, {"mode": "none"}, {"mode": "selective", "keep": []}], ids=str
)
def test_gradients_accumulate(weights, keys, set_to_none):
    options = {"accumulate": 3, "set_to_none": set_to_none}
    assert_same(
        trained(offloaded(weights, depth=4, **keys), **options), trained(trainable(depth=4), **options)
    )


@pytest.mark.parametrize("wait", ["settle", "wait"])
def test_the_stand_ins_expose_a_copy_that_is_not_waited_for(link, monkeypatch, wait):
    expected, model = trained(trainable(depth=3), accumulate=2), offloaded("none", depth=3)
    monkeypatch.setattr(Pinned, wait, lambda *_: None)
    if wait == "settle":  # the stand-in's compute stream would otherwise have waited, and so the host
        monkeypatch.setattr(Pinned, "release", lambda *_: None)
    assert differences(expected, trained(model, accumulate=2))


def test_gradients_leave_while_backward_runs_and_come_back_ahead_of_a_sum(link):
    model, levels, were_fetched = offloaded("none"), [], []
    for weight in matrices(model.blocks):
        weight.register_hook(
            lambda _, p=weight: were_fetched.append(p.grad is not None and p.grad.part.data is not None)
        )
        weight.register_post_accumulate_grad_hook(
            lambda _: levels.append(
                sum(part.nbytes for part in host_of(model).parts if part.data is not None)
            )
        )
    for most in (1.5 * BLOCK_BYTES, 2 * BLOCK_BYTES + HEAD_BYTES):
        levels.clear(), were_fetched.clear()
        model(batch()).backward()
        assert BLOCK_BYTES <= max(levels) <= most and is_away([each.grad for each in matrices(model)])
    assert were_fetched == [False] + [True] * (2 * DEPTH - 1)


def test_a_step_moves_each_gradient_once_and_takes_no_more_pinned_memory(link, monkeypatch):
    model, saved, save = offloaded(), [], Pinned.save
    optimizer, levels = FUSED(model.parameters()), []
    monkeypatch.setattr(
        Pinned, "save", lambda home, *rest: saved.append(home.storage.nbytes()) or save(home, *rest)
    )
    for _ in range(3):
        saved.clear()
        step_of(optimizer)(model)
        link.drain()
        levels.append(link.pinned_bytes)
    assert sum(saved) == MATRIX_BYTES and levels[0] == levels[-1] <= 2.2 * MATRIX_BYTES
    assert host_of(model).store.peak_bytes == 3 * MATRIX_BYTES


def test_state_leaves_as_it_is_made(weights):
    model, seen = offloaded(weights), []

    class Watched(optim.AdamW):
        def _init_group(self, *args):
            super()._init_group(*args)
            seen.append(is_away(state_of(self)))

    step_of(optimizer := Watched(model.parameters()))(model)
    assert seen == [True] and {type(each) for each in optimizer.state.values()} == {dict}


def test_a_gradient_that_is_kept_is_not_overwritten_by_the_next(weights):
    found = []
    for model in (trainable(), offloaded(weights)):
        found.append([])
        for shift in range(3):
            model.zero_grad()
            model(batch() + shift & 63).backward()
            found[-1].append(model.head.weight.grad)
    assert_same(*found)


def test_gradients_that_lie_in_the_users_buffer_stay_there(weights):
    found = []
    for model in (trainable(), offloaded(weights)):
        found.append(flat := torch.zeros(sum(each.numel() for each in model.parameters())))
        for each, part in zip(
            model.parameters(), flat.split([each.numel() for each in model.parameters()]), strict=True
        ):
            each.grad = part.view(each.shape)
        for _ in range(2):
            model(batch()).backward()
    assert_same(*found)


def test_what_a_hook_from_before_the_policy_takes_is_still_the_gradient(weights):
    found = []
    for rules in (None, policy(weights)):
        model, bucket = trainable(depth=2), []
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(lambda p, bucket=bucket: bucket.append(p.grad.data))
        ckconf.apply(model, rules)
        model(batch()).backward()
        for each in bucket:
            each.div_(4)
        found.append([each.grad for each in model.parameters()])
    assert_same(*found)
    assert is_away([each.grad for each in matrices(model)])


@pytest.mark.parametrize("taker", ["the loop", "a hook"])
def test_a_gradient_stays_while_another_tensor_shares_its_memory(weights, taker):
    found = []
    for model in (trainable(depth=2), offloaded(weights, depth=2)):
        weight, views = model.blocks[0].mlp[0].weight, []
        if taker == "a hook":
            weight.register_hook(lambda gradient, views=views: views.append(gradient.data))
        else:
            weight.grad = torch.zeros(weight.shape)
            views.append(weight.grad.view(-1))
        with pytest.warns(ckconf.CkconfWarning, match="leaves a gradient") if found else nullcontext():
            model(batch()).backward()
        views[0].mul_(3)
        views.clear()
        model(batch()).backward()
        found.append(weight.grad)
    assert_same(*found)
    assert is_away([weight.grad])


def test_gradients_that_autograd_cuts_from_one_tensor_leave(weights):
    pair = matrices(offloaded(weights, depth=2).blocks)[::2]
    torch.cat(pair).square().sum().backward()
    assert is_away([each.grad for each in pair]) and all(torch.equal(p.grad, 2 * p) for p in pair)


def test_a_weight_that_autocast_casts_twice_has_the_gradient_that_it_has_without_the_cache(link):
    found = []
    for model in (trainable(depth=2), offloaded(depth=2)):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=bool(found)):
            loss = model(batch()) + model(batch() + 1 & 63)
        loss.backward()
        found.append([each.grad for each in model.parameters()])
    assert_same(*found)


@pytest.mark.parametrize("make", [FUSED, optim.AdamW], ids=["fused", "default"])
def test_a_scaler_and_a_scheduler_work_and_an_overflow_skips_the_step(weights, make):
    found = []
    for model in (trainable(depth=3), offloaded(weights, depth=3)):
        optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**10)
        scheduler, factors = optim.lr_scheduler.StepLR(optimizer, 1, 0.5), iter([1, torch.inf, 1, 1])
        model.blocks[1].mlp[0].weight.register_hook(lambda gradient, each=factors: gradient * next(each))

        def step(model, optimizer=optimizer, scaler=scaler, scheduler=scheduler):
            optimizer.zero_grad()
            scaler.scale(model(batch())).backward()
            if scheduler.last_epoch == 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            return scaler.get_scale()

        found.append([{**each, "gradients": None} for each in observe(model, step)])
    assert_same(*found)
    assert found[1][1]["results"] == "512.0" and not differences(
        *(each["parameters"] for each in found[1][:2])
    )


def test_a_closure_and_a_step_inside_backward(weights):
    found = []
    for model in (trainable(depth=3), offloaded(weights, depth=3)):
        optimizer = FUSED(model.parameters())
        for _ in range(2):
            optimizer.step(lambda m=model: (m.zero_grad(), m(batch()).backward()))
        optimizer.zero_grad()
        for parameter in model.parameters():
            own = optim.AdamW([parameter])
            parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
        found.append(observe(model, lambda model: model(batch()).backward(), 2))
    assert_same(*found)


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_a_run_is_saved_as_plain_tensors_and_resumed_on_the_host(weights):
    expected, first = trained(trainable(depth=3), steps=3), offloaded(weights, depth=3)
    step_of(optimizer := FUSED(first.parameters()))(first)
    saved = [first.state_dict(), optimizer.state_dict()]
    for state, model in (
        (through_a_file(saved), trainable(depth=3)),
        (through_a_file(saved), offloaded(weights, depth=3)),
        (copy.deepcopy(saved), offloaded(weights, depth=3)),
    ):
        model.load_state_dict(state[0])
        (resumed := FUSED(model.parameters())).load_state_dict(state[1])
        assert is_away(state_of(resumed)) == bool(regions(model))
        assert_same(trained(model, lambda _, each=resumed: each), expected[1:])


@pytest.mark.parametrize(
    "rules", [policy("none"), policy("cpu"), "full"], ids=["resident", "offloaded", "other"]
)
def test_state_that_is_loaded_before_the_policy_goes_on_waits_on_the_host(link, rules):
    expected, first = trained(trainable(depth=3), steps=3), trainable(depth=3)
    step_of(optimizer := FUSED(first.parameters()))(first)
    resumed = FUSED(first.parameters())
    with ckconf.loading("offload_optimizer"):
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert is_away(state_of(resumed))
    ckconf.apply(first, rules)
    assert_same(trained(first, lambda _: resumed), expected[1:])
    assert is_away(state_of(resumed)) == (rules != "full")
    assert rules == "full" or host_of(first).store.peak_bytes >= 3 * (3 * BLOCK_BYTES + HEAD_BYTES)


@pytest.mark.parametrize("store", ["none", "cpu", "disk"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, partial(through_a_file, weights_only=False)], ids=["copy", "file"]
)
def test_a_copy_has_the_policy_and_trains_by_itself(link, store, clone):
    expected, model = trained(trainable(depth=3), steps=3), offloaded(store, depth=3)
    step_of(optimizer := FUSED(model.parameters()))(model)
    for each, own in (clone((model, optimizer)), (model, optimizer)):
        assert_same(trained(each, lambda _, own=own: own), expected[1:])
        assert away(each) == away(model) and is_away([*state_of(own), each.head.weight.grad])


def test_remove_brings_everything_back_even_between_forward_and_backward(weights):
    found, model = [], trainable(depth=3)
    for each, handle in ((trainable(depth=3), None), (model, ckconf.apply(model, policy(weights)))):
        step_of(optimizer := FUSED(each.parameters()))(each)
        loss = each(batch())
        if handle is not None:
            handle.remove()
        loss.backward()
        found.append(
            [[p.grad.clone() for p in each.parameters()], trained(each, lambda _, own=optimizer: own)]
        )
    assert_same(*found)
    tensors = [*state_of(optimizer), *model.parameters(), *(each.grad for each in model.parameters())]
    assert {type(each) for each in tensors} == {torch.Tensor, nn.Parameter}


def test_the_search_for_a_gradients_owner_passes_over_a_view_that_autograd_refuses():
    base = torch.ones(4)
    stale, _ = base.chunk(2)
    base.add_(weight := torch.ones(4, requires_grad=True))
    weight.grad = torch.ones(4)
    assert [id(owner) for owner, _ in owners_of_gradients([weight.grad])] == [id(weight)]
    with pytest.raises(RuntimeError, match="modified inplace"):
        stale.sum()


def test_trained_weights_wait_in_memory_and_frozen_ones_on_disk_until_they_are_thawed(link):
    found = []
    for rules in (None, policy("disk")):
        model = trainable(depth=3)
        model.blocks[0].requires_grad_(False)
        ckconf.apply(model, rules)
        found.append(trained(model) + trained(model.requires_grad_(True)))
    assert_same(*found)
    assert [each.part.pager.store.kind for each in matrices(model.blocks)] == ["disk"] * 2 + ["cpu"] * 4
    assert is_away([each.grad for each in matrices(model)])


def test_autocast_keeps_no_copy_of_an_offloaded_weight(link):
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op is torch.ops.aten._to_copy.default and isinstance(args[0], Offloaded):
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

    model, casts = offloaded(), []
    with torch.autocast("cpu", torch.bfloat16), Casts():
        loss = model(batch())
        assert len(casts) > 2 * DEPTH and sum(not each.expired() for each in casts) == 1  # the head's
    assert loss.requires_grad and torch.is_autocast_cache_enabled()


def test_on_a_cpu_nothing_moves():
    model = offloaded("none")
    assert_same(trained(model), trained(trainable()))
    assert type(model.head.weight.grad) is torch.Tensor and host_of(model).store.peak_bytes == 0


def test_too_little_host_memory_is_refused_before_anything_moves(link, monkeypatch):
    model = trainable()
    monkeypatch.setenv("CKCONF_HOST_GIB", str(1.9 * MATRIX_BYTES / 2**30))
    with pytest.raises(
        ckconf.CkconfError, match=r"offload_optimizer: cpu needs 0.27 MiB .* weights and gradients"
    ):
        ckconf.apply(model, policy())
    assert not away(model) and not regions(model)
    ckconf.apply(model, policy("none"))
    with (
        monkeypatch.context() as patch,
        pytest.raises(ckconf.CkconfError, match=r"0.14 MiB .* the gradients"),
    ):
        patch.setenv("CKCONF_HOST_GIB", "1e-4")
        model(batch())
    optimizer = FUSED(model.parameters())
    with pytest.raises(
        ckconf.CkconfError, match=r"needs 0.27 MiB .* state of AdamW, and 0.26 MiB is available"
    ):
        step_of(optimizer)(model)
    monkeypatch.delenv("CKCONF_HOST_GIB")
    assert_same(trained(model, lambda _: optimizer), trained(trainable()))


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (Pinned, "save", 2),
        (Pinned, "fetch", 9),
        (Pinned, "release", 12),
        (ckconf.runtime.residency.offloaded.optimizers, "offload", 4),
    ],
)
def test_after_a_fault_the_next_step_is_right(weights, monkeypatch, error, owner, name, call):
    model, calls, real = offloaded(weights, depth=3), iter(range(999)), getattr(owner, name)
    optimizer = FUSED(model.parameters())

    def failing(*args):
        if next(calls) == call:
            raise error
        return real(*args)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(owner, name, failing)
        step_of(optimizer, accumulate=2)(model)
    through_a_file(optimizer.state_dict())
    assert_same(trained(model, lambda _: optimizer), trained(trainable(depth=3)))


def test_a_state_that_ran_out_of_memory_half_made_is_made_again(weights, monkeypatch):
    model, calls, zeros_like = offloaded(weights, depth=3), iter(range(999)), torch.zeros_like
    optimizer = FUSED(model.parameters())

    def failing(*args, **kwargs):
        if next(calls) == 7:
            raise torch.OutOfMemoryError
        return zeros_like(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "zeros_like", failing)
        step_of(optimizer)(model)
    assert_same(trained(model, lambda _: optimizer), trained(trainable(depth=3)))


def test_a_gradient_keeps_the_dtype_that_its_parameter_asks_for(weights):
    model = trainable(depth=2)
    model.head.weight.grad_dtype = torch.float64
    ckconf.apply(model, policy(weights))
    model(batch()).backward()
    assert model.head.weight.grad.dtype == torch.float64 and is_away([model.head.weight.grad])


def test_a_hook_that_moving_a_weight_would_lose_is_refused(link):
    model, calls = trainable(depth=2), []
    node = torch.autograd.graph.get_gradient_edge(model.head.weight).node
    node.register_hook(lambda *_: calls.append(1))
    with pytest.raises(ckconf.CkconfError, match="`offload_optimizer` alone"):
        ckconf.apply(model, policy())
    ckconf.apply(model, policy("none"))
    model(batch()).backward()
    assert calls == [1] and not away(model) and is_away([model.head.weight.grad])


@pytest.mark.slow
def test_verify_and_measure_know_the_key_and_leave_no_trace(weights):
    model, step = trainable(depth=3), ckconf.Step(batch(), lambda model, ids: model(ids), FUSED)
    assert "bitwise" in str(ckconf.verify(model, step, policy(weights)))
    assert ckconf.measure(model, step, policy(weights)).host_bytes >= 3 * (3 * BLOCK_BYTES + HEAD_BYTES)
    assert "offload_optimizer cpu" in str(ckconf.apply(trainable(depth=3), policy(weights)))
    assert_same(trained(model), trained(trainable(depth=3)))
    assert not away(model) and type(model.head.weight.grad) is torch.Tensor
    ckconf.apply(model := trainable(depth=3), policy(weights))
    assert ckconf.verify(model, step) and ckconf.measure(model, step, "none") and ckconf.estimate(model, step)
    assert_same(trained(model), trained(trainable(depth=3)))
    assert is_away([model.head.weight.grad])


@pytest.mark.slow
def test_transformers_trainer_trains_saves_and_resumes(link, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(160).view(16, 10) * 7 % 50]

    def train(name, rules, resume=None):
        seed()
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes)
        )
        ckconf.apply(model, rules)
        options = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "optim": "adamw_torch_fused",
        }
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=4,
            save_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        assert is_away(state_of(trainer.optimizer)) == (rules != "none")
        return dict(model.named_parameters())

    expected, both = train("plain", "none"), {"defaults": ["offload_weights", "offload_optimizer"]}
    for name, rules, resume in (("whole", both, None), ("on", both, "whole"), ("off", "none", "whole")):
        assert_same(train(name, rules, resume), expected)


def test_ctrl_c_waits_until_every_layer_has_been_updated(weights, monkeypatch):
    model, calls, run = offloaded(weights, depth=3), iter(range(999)), host_ops.run_on_host
    optimizer = FUSED(model.parameters())

    def interrupted(facts, *rest):
        if "fused" in facts.name and next(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return run(facts, *rest)

    monkeypatch.setattr(host_ops, "run_on_host", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step_of(optimizer)(model)
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_same(trained(model, lambda _: optimizer), trained(trainable(depth=3), steps=3)[1:])


def test_an_optimizer_with_kernels_of_its_own_is_refused_before_it_changes_anything(weights):
    class ByAddress(optim.SGD):
        def step(self):
            return [each.grad.data_ptr() for each in self.param_groups[0]["params"]]

    known = type("FusedAdam", (optim.AdamW,), {"__module__": "apex.optimizers.fused_adam"})
    model = offloaded(weights, depth=3)
    for kind in (ByAddress, known):
        with pytest.raises(ckconf.CkconfError, match=r"offload_optimizer: cpu .* Use `torch.optim.AdamW"):
            step_of(kind(model.parameters()))(model)
    assert_same(trained(model), trained(trainable(depth=3)))


def test_an_op_that_does_not_say_what_it_writes_to_loses_no_update(weights):
    class Undeclared(optim.SGD):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                torch.ops.undeclared.descend(each, each.grad)

    library = torch.library.Library("undeclared", "FRAGMENT")
    library.define("descend(Tensor weight, Tensor gradient) -> ()")
    library.impl("descend", lambda weight, gradient: (weight.sub_(gradient.mul_(0.1)), None)[1], "CPU")
    assert_same(trained(offloaded(weights, depth=2), Undeclared), trained(trainable(depth=2), Undeclared))
    library._destroy()


def test_deepspeed_is_refused_by_its_own_setting_whenever_it_comes():
    late, early = offloaded("none"), trainable()
    loss = late(batch())
    for model in (late, early):
        model.head.weight._hp_mapping = None  # as ZeRO's stages 1 and 2 mark each parameter
    for attempt in (loss.backward, lambda: ckconf.apply(early, "offload_optimizer")):
        with pytest.raises(ckconf.CkconfError, match=r"zero_optimization\.offload_optimizer"):
            attempt()


@pytest.mark.parametrize("make", [FUSED, partial(optim.AdamW, foreach=True)], ids=["fused", "foreach"])
def test_the_estimate_has_the_hosts_bytes(weights, make):
    step = ckconf.Step(batch(), lambda model, ids: model(ids), make, max_grad_norm=1.0)
    guess = ckconf.estimate(trainable(), step, policy(weights, mode="none"), target="rtx4090")
    trained(model := offloaded(weights), make)
    copies = 3 + (weights == "cpu") + (make is not FUSED)
    staged = 0 if weights == "cpu" else 2**13 + 2**14  # a matrix of each size
    assert guess.host_bytes == copies * MATRIX_BYTES + staged
    assert host_of(model).store.peak_bytes == guess.host_bytes - (weights == "cpu") * MATRIX_BYTES


@pytest.mark.slow
def test_a_compiled_model_and_a_compiled_step(weights):
    found = []
    for model in (trainable(depth=2), offloaded(weights, depth=2)):
        optimizer = optim.AdamW(model.parameters(), foreach=False)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        with pytest.warns(ckconf.CkconfWarning, match="uncompiled") if away(model) else nullcontext():
            found.append(observe(torch.compile(model, backend="eager"), step_of(optimizer), 2))
        torch.compiler.reset()
    assert_same(*found, 1e-5)
    assert is_away(state_of(optimizer))


@pytest.mark.slow
def test_compiling_whole_what_is_given_a_gradient_is_refused_with_a_way_out(link):
    whole = torch.compile(lambda x: x / x.norm(), backend="eager", fullgraph=True)
    (model := offloaded(depth=2))(batch()).backward()
    gradient = model.head.weight.grad
    try:
        with pytest.raises(ckconf.CkconfError, match="force_eager"):
            whole(gradient)
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(whole(gradient), gradient / gradient.norm())
        with pytest.raises(torch._dynamo.exc.Unsupported) as other:
            torch.compile(lambda: print(), backend="eager", fullgraph=True)()
        assert not isinstance(other.value, ckconf.CkconfError)
    finally:
        torch.compiler.reset()


def test_ddp_and_its_hook_follow_weights_that_move_under_it(link):
    def doubling(state, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer().mul_(2))
        return future

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        found = []
        for rules in ("none", policy()):
            model = nn.parallel.DistributedDataParallel(trainable(depth=2))
            model.register_comm_hook(None, doubling)
            before = trained(model, steps=1)
            handle = ckconf.apply(model, rules)
            during, count = trained(model), len(away(model))
            handle.remove()
            found.append([before, during, trained(model)])
    finally:
        dist.destroy_process_group()
    assert_same(*found)
    assert count == len(matrices(model))
