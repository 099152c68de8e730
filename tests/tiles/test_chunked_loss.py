import copy
import gc
import io
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ckconf
from tests.runtime.support import as_on_an_accelerator
from tests.tiles import losses
from tests.tiles.support import (
    VOCAB,
    WIDTH,
    Tiny,
    Watch,
    assert_same,
    chunked,
    outcome,
    tiled,
    tokens,
    with_policy,
)

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

ROWS = tokens().numel()


def tiny(frozen=False, **options):
    torch.manual_seed(0)
    model = Tiny(**options).double()
    model.head.requires_grad_(not frozen)
    return model


def step(loss):
    return lambda model: loss(model(tokens()), tokens(seed=2), model)


@pytest.mark.parametrize(
    "frozen", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["trained", "frozen"]
)
@pytest.mark.parametrize("name", losses.BY_ROWS)
def test_a_loss_runs_unchanged_and_the_logits_never_exist(name, frozen):
    plain = tiny(frozen)
    model, handle = with_policy(plain, chunked())
    expected = outcome(plain, step(losses.BY_ROWS[name]))
    for _ in range(2):  # the second step follows the first one's habits
        with Watch(weights=[model.head.weight]) as watch:
            assert_same(outcome(model, step(losses.BY_ROWS[name])), expected)
    assert not handle.notes
    has_whole_target = name in ("soft targets", "distillation", "reverse distillation", "multi-label")
    assert watch.most_rows <= (ROWS if has_whole_target else 5)


@pytest.mark.parametrize("op", losses.WHOLE)
def test_any_other_use_gets_the_whole_tensor_and_a_note(op):
    plain = tiny()
    model, handle = with_policy(plain, chunked())
    assert_same(outcome(model, step(losses.WHOLE[op])), outcome(plain, step(losses.WHOLE[op])))
    assert any(op in note and "cannot go by rows" in note for note in handle.notes)


SPELLINGS = {
    "keepdims": lambda x: x.sum(axis=(1, 2), keepdims=True),
    "keepdims of all": lambda x: x.mean(dim=None, keepdims=True),
    "keepdims in turn": lambda x: x.logsumexp((1, 2), keepdims=True),
    "other": lambda x: torch.max(x, other=x.new_zeros(x.shape)),
    "NumPy's integer": lambda x: x.sum(np.int64(2)),
    "a tensor as dim": lambda x: x.sum(torch.tensor(2)),
    "torch.kl_div": lambda x: torch.kl_div(x, torch.full(x.shape, 0.5)),
    "memory_format": lambda x: x[None].float(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_to_write_a_call_gives_the_plain_result(name):
    def loss(model):
        result = SPELLINGS[name](model(tokens()))
        return result.double().sin().sum() * (1 + result.ndim)

    plain = tiny()
    assert_same(outcome(with_policy(plain, chunked())[0], loss), outcome(plain, loss))


OPS = {
    "scale": lambda x: x * 1.5,
    "scale in place": lambda x: x.mul_(0.5),
    "add the first": lambda x: x + x[:1],
    "cut": lambda x: x[1:] if len(x) > 1 else x,
    "every other": lambda x: x[::2],
    "reverse": lambda x: x[list(range(len(x)))[::-1]],
    "swap": lambda x: x.transpose(0, -1),
    "rotate": lambda x: x.movedim(0, -1),
    "merge": lambda x: x.flatten(0, 1) if x.ndim > 2 else x,
    "add an axis": lambda x: x.unsqueeze(0),
    "copy": lambda x: x.contiguous(),
    "normalize": lambda x: x.log_softmax(-1).clone(),
    "normalize the first": lambda x: x.log_softmax(0).clone(),
    "narrow": lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
    "centre": lambda x: x - x.mean(-1, keepdim=True),
    "half detached": lambda x: x + x.detach().clone(),
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(OPS)), max_size=5), st.integers(1, 50), st.integers(0, 1))
def test_any_chain_of_ops_gives_the_plain_gradients(chain, rows, axis):
    def loss(x, y, model):
        first = x
        for name in chain:
            x = OPS[name](x)
        reduced = (x + 0).logsumexp(-axis)
        return (reduced * losses.noise(reduced)).sum() + losses.plain(first, y)

    plain = tiny()
    assert_same(outcome(with_policy(plain, chunked(rows))[0], step(loss)), outcome(plain, step(loss)), 1e-9)


@pytest.mark.parametrize(
    ("name", "frozen", "first", "later"),
    [
        ("cross-entropy", False, 3, 3),
        ("cross-entropy", True, 2, 2),
        ("for each token", True, 2, 2),
        ("soft cap", False, 3, 3),
        ("learnt scale and bias", False, 3, 3),
        ("distillation", False, 3, 3),
        ("with accuracy", False, 6, 3),
        ("preference", False, 4, 4),
        ("z-loss", False, 7, 4),
        ("entropy bonus", False, 5, 4),
    ],
)
def test_reductions_share_their_passes(name, frozen, first, later):
    model, _ = with_policy(tiny(frozen), chunked())
    rows = ROWS - 3 * (name == "entropy bonus")
    for matmuls in (first, later):
        with Watch() as watch:
            outcome(model, step(losses.BY_ROWS[name]))
        assert watch.flops == matmuls * rows * WIDTH * VOCAB


class Adapted(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.base = nn.Linear(WIDTH, VOCAB).requires_grad_(False)
        self.drop, self.down, self.up = nn.Dropout(dropout), nn.Linear(WIDTH, 2), nn.Linear(2, VOCAB)
        self.scale = 2.0

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.drop(x))) * self.scale


@pytest.mark.parametrize("name", ["cross-entropy", "entropy bonus", "two forwards"])
@pytest.mark.parametrize("head", ["tied", "adapted", "with dropout"])
def test_other_heads(head, name):
    plain = tiny(tied=True, bias=False)
    if head != "tied":
        plain.head = Adapted(0.3 * (head == "with dropout")).double()
    model, handle = with_policy(plain, chunked(name="head"))
    assert_same(outcome(model, step(losses.BY_ROWS[name])), outcome(plain, step(losses.BY_ROWS[name])))
    assert not handle.notes


def test_a_head_that_mixes_its_rows_runs_whole():
    plain = tiny()
    plain.head = nn.Sequential(plain.head, nn.Softmax(1))
    model, handle = with_policy(plain, chunked(name="head"))
    assert_same(outcome(model, step(losses.plain)), outcome(plain, step(losses.plain)), 0)
    assert "aten::_softmax works along the tokens" in handle.notes[0]


def test_the_output_is_that_of_the_module_as_it_was_called():
    plain = tiny()
    plain.head = Adapted(0).double()
    model, _ = with_policy(plain, chunked(name="head"))
    logits = model(tokens())
    model.head.scale = 0.0
    assert_same(logits.mean(0), plain(tokens()).mean(0))


@pytest.mark.parametrize("fused", [False, True])
def test_the_output_can_be_read_after_an_optimizer_step(fused):
    model, _ = with_policy(plain := tiny(), chunked())
    logits, expected = model(tokens()), plain(tokens())
    losses.plain(logits, tokens()).backward()
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=fused).step()
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert_same(torch.tensor(logits[1, -1].tolist(), dtype=torch.double), expected[1, -1])
    assert_same(torch.from_numpy(logits.detach().numpy()), expected)


@pytest.mark.parametrize("device", [nullcontext, as_on_an_accelerator])
def test_the_output_can_be_read_after_a_step_on_master_weights(device):
    model, _ = with_policy(plain := tiny(), chunked())
    with device():
        logits = model(tokens())
        losses.plain(logits, tokens()).backward()
        master = nn.utils.parameters_to_vector(model.parameters()).detach()
        master.grad = torch.ones_like(master)
        torch.optim.SGD([master], lr=1.0).step()
        for weight, values in zip(
            model.parameters(), master.split([each.numel() for each in model.parameters()]), strict=True
        ):
            weight.data.copy_(values.view_as(weight))
        assert_same(logits.logsumexp(-1), plain(tokens()).logsumexp(-1))


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x.half()).float()


class Wide(nn.Linear):
    def forward(self, x):
        return F.linear(x.float(), self.weight, self.bias)


@pytest.mark.parametrize(
    ("head", "dtype", "then"),
    [
        (lambda: Widening(WIDTH, VOCAB).half().requires_grad_(False), torch.float32, lambda x: x),
        (lambda: Wide(WIDTH, VOCAB), torch.float16, lambda x: x),
        (lambda: nn.Linear(WIDTH, VOCAB).half(), torch.float16, lambda x: x.float()),
        (lambda: nn.Linear(WIDTH, VOCAB), torch.float32, lambda x: x.half().float()),
    ],
    ids=["inside", "input", "output", "loss"],
)
def test_a_gradient_is_scaled_before_it_passes_through_float16(head, dtype, then):
    def gradient(model):
        x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
        loss = F.cross_entropy(then(model.head(x)) * 1e-5, tokens().flatten())
        (loss * 2.0**24).backward()
        return x.grad.float()

    plain = tiny()
    plain.head = head()
    model, handle = with_policy(plain, chunked(name="head"))
    expected = gradient(plain)
    assert (gradient(model) - expected).norm() < 2e-3 * expected.norm() and not handle.notes


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, model: losses.plain(x, tokens()),
        lambda x, model: losses.plain(x, tokens()) + x.logsumexp(-1).square().mean(),
        lambda x, model: losses.plain(x / model.temperature + model.offset, tokens()),
        lambda x, model: losses.plain(x, tokens()) + x.cumsum(1).square().mean(),
    ],
    ids=["early", "two reductions", "trained operands", "then whole"],
)
def test_a_zero_bubble_pipeline_takes_the_weights_gradients_later(loss):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    def gradients(model):
        weights = [*model.mlp.parameters(), *model.head.parameters()]
        weights += [model.temperature, model.offset] * ("temperature" in loss.__code__.co_names)
        inputs = [model.embed(tokens(seed=seed)).detach().requires_grad_() for seed in (3, 4)]
        later = [
            stage_backward_input([loss(model.head(model.mlp(x)), model)], None, [x], iter(weights))[1]
            for x in inputs
        ]
        for groups in later:
            stage_backward_weight(iter(weights), groups)
        return torch.cat([each.grad.flatten() for each in (*inputs, *weights)])

    model, _ = with_policy(plain := tiny(), chunked())
    assert_same(gradients(model), gradients(plain))


def test_a_head_whose_node_is_given_other_gradients_refuses():
    model, _ = with_policy(tiny(), chunked())
    logits = model(tokens())
    node = logits.grad_fn.next_functions[0][0]
    node.register_prehook(lambda given: tuple(each if each is None else each * 2 for each in given))
    with pytest.raises(ckconf.RecomputeError, match="was replaced"):
        losses.plain(logits, tokens()).backward()


@pytest.mark.parametrize("write", [lambda w: w.detach().mul_(2), lambda w: w.data.mul_(2)])
@pytest.mark.parametrize("read", [lambda x: x.argmax(-1), repr, lambda x: x.mean(0)])
@pytest.mark.parametrize("device", [nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("has_graph", [False, True])
def test_the_output_is_never_silently_stale(write, read, device, has_graph):
    model, _ = with_policy(plain := tiny(), chunked())
    with device(), torch.set_grad_enabled(has_graph):
        logits = model(tokens())
        write(model.head.weight)
        if has_graph and device is as_on_an_accelerator:
            with pytest.raises(
                ckconf.RecomputeError, match=r"head \(rule 'head'\).*weights has been changed"
            ):
                read(logits)
        else:
            assert_same(read(logits.detach()), read(plain(tokens()).detach()))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_batch_with_no_label_gives_zeros_though_its_loss_is_divided_by_zero(frozen, reduction):
    def gradients(model):
        loss = F.cross_entropy(model(tokens()).flatten(0, 1), torch.full((ROWS,), -100), reduction=reduction)
        (loss.sum() / torch.tensor(0)).backward()
        return [each.grad for each in model.parameters()]

    assert_same(gradients(with_policy(plain := tiny(frozen), chunked())[0]), gradients(plain))


@pytest.mark.parametrize("has_graph", [False, True])
def test_small_results_that_are_kept_let_go_of_the_head(has_graph):
    model, _ = with_policy(plain := tiny(), chunked())
    inputs, kept, expected = [], [], plain(tokens())[[0, 1], [3, 4], :2].detach()
    model.head.register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    with torch.set_grad_enabled(has_graph):
        for _ in range(3):
            kept.append(model(tokens())[[0, 1], [3, 4], :2].detach())
    assert [storage() for storage in inputs[:-1]] == [None, None]
    assert_same(torch.stack(kept), torch.stack([expected] * 3))


def test_the_output_can_become_a_parameter():
    model, _ = with_policy(plain := tiny(), chunked())
    parameter = nn.Parameter(model(tokens()).detach())
    parameter.square().sum().backward()
    assert_same(parameter.grad, 2 * plain(tokens()).detach())


def test_the_output_can_be_saved_copied_and_printed():
    model, _ = with_policy(plain := tiny(), chunked())
    expected = plain(tokens()).detach()
    torch.save(model(tokens()).detach(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)
    assert_same(copy.deepcopy(model(tokens()).detach()), expected)
    assert_same(torch.tensor(0.0).double() + torch.as_tensor(model(tokens())), expected)
    assert repr(model(tokens())[0, 0, :3]) == repr(expected[0, 0, :3])
    with torch.no_grad():
        assert_same(model(tokens()).sort()[0], expected.sort()[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_goes_by_rows_and_a_decoding_step_runs_as_it_is(mode):
    model, handle = with_policy(plain := tiny(), {"rules": chunked()["rules"] | tiled()["rules"]})
    for each in (model, plain):
        each.mlp.append(nn.LayerNorm(WIDTH).double())
    with mode():
        expected = losses.plain(plain(tokens()), tokens())
        with Watch(weights=[model.head.weight]) as logits, Watch(32, [model.mlp[0].weight]) as hidden:
            assert_same(losses.plain(model(tokens()), tokens()), expected)
        assert logits.most_rows == hidden.most_rows == 5
        assert not handle.notes
        assert type(step := model(tokens((3, 1)))) is torch.Tensor
        assert torch.equal(step, plain(tokens((3, 1))))


@pytest.mark.parametrize("derive", [lambda x: x, lambda x: x.tanh(), lambda x: x.flatten(0, 1)])
@pytest.mark.parametrize("way", ["grad", "retain_grad", "inputs"])
def test_the_gradient_of_logits_that_were_made_whole_after_a_loss(derive, way):
    def gradient(model):
        logits = derive(model(tokens()))
        loss = logits.logsumexp(-1).sum() + logits.norm()
        if way == "grad":
            return torch.autograd.grad(loss, logits)[0]
        if way == "retain_grad":
            logits.retain_grad()
        loss.backward(inputs=[logits] if way == "inputs" else None)
        return logits.grad

    assert_same(gradient(with_policy(plain := tiny(), chunked())[0]), gradient(plain))


def test_the_gradient_of_the_logits_can_be_had_after_the_loss():
    def gradients(model):
        logits = model(tokens())
        loss = losses.plain(logits.tanh(), tokens())
        logits.retain_grad()
        asked = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward()
        return asked, logits.grad, model.head.weight.grad

    model, _ = with_policy(plain := tiny(), chunked())
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("name", ["cross-entropy", "z-loss", "learnt scale and bias"])
def test_hooks_fire_once_and_a_graph_can_be_retained(name):
    def fired(model):
        seen = {}
        for key, parameter in model.named_parameters():
            parameter.register_hook(
                lambda gradient, key=key: seen.setdefault(key, []).append(gradient.clone())
            )
        loss = step(losses.BY_ROWS[name])(model)
        torch.autograd.grad(loss, model.embed.weight, retain_graph=True)
        (loss * 3).backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return seen

    model, _ = with_policy(plain := tiny(), chunked())
    assert_same(fired(model), fired(plain))


def test_a_kept_loss_holds_nothing_after_backward():
    model, _ = with_policy(tiny(), chunked())
    inputs = []
    model.head.register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        kept = [step(losses.BY_ROWS[name])(model) for name in ("z-loss", "cross-entropy", "two forwards")]
        for loss in kept:
            loss.backward()
        assert [storage() for storage in inputs] == [None] * 4
    finally:
        gc.enable()


def test_bad_arguments_get_torchs_own_error():
    model, _ = with_policy(tiny(), chunked())
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(model(tokens()).flatten(0, 1), tokens()[0])
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(tokens())[:, 1:].view(-1, VOCAB)


def test_cross_entropy_holds_one_tile_of_the_logits_at_a_time():
    model = nn.ModuleDict({"head": nn.Linear(2, 4000).requires_grad_(False)})
    rows, labels = torch.randn(300, 2, requires_grad=True), torch.zeros(300, dtype=torch.long)
    one_step = ckconf.Step(rows, lambda model, rows: F.cross_entropy(model.head(rows), labels))
    found = ckconf.measure(model, one_step, chunked(100))
    assert found.peak_bytes - found.resident_bytes == pytest.approx(100 * 4000 * 4, rel=0.05)


def test_logits_in_a_dict_may_go_to_a_recomputed_module():
    class Criterion(nn.Module):
        def forward(self, output):
            return F.cross_entropy(output["logits"].mT, tokens(), reduction="none").square().mean()

    def gradient(model):
        model.criterion({"logits": model(tokens())}).backward()
        return model.head.weight.grad

    (plain := tiny()).criterion = Criterion()
    policy = chunked()
    policy["rules"]["criterion"] = {"match": {"name": "criterion"}}
    assert_same(gradient(with_policy(plain, policy)[0]), gradient(plain))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("way", ["numpy", "data", "in place"])
def test_outputs_are_of_the_inputs_as_they_were_when_one_buffer_is_reused(mode, way):
    def outputs(model):
        found, buffer = [], torch.zeros(ROWS, WIDTH, dtype=torch.float64)
        buffer = torch.from_numpy(array := buffer.numpy().copy()) if way == "numpy" else buffer
        with mode():
            for value in range(3):
                if way == "numpy":
                    array[:] = value
                else:
                    (buffer.data if way == "data" else buffer).fill_(value)
                found.append(model.head(buffer))
            return torch.cat(found).detach()

    model, _ = with_policy(plain := tiny(), chunked())
    assert_same(outputs(model), outputs(plain))
