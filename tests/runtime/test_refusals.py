"""Where a replay cannot be exact, the error says where, why and what to do; and `reentrant` gives way."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ckconf
from ckconf._torch.releases import INSTALLED
from ckconf.errors import CkconfWarning
from tests.runtime.support import Block, Chain, Hidden, as_on_an_accelerator, policy, train

ROWS, WIDTH = 256, 8
outside = Hidden()


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(ROWS, WIDTH)


def wrapped(block=Block, **rule):
    model = Chain(1, WIDTH, block)
    ckconf.apply(model, policy(**rule))
    return model


def block_with(change):
    class Changed(Block):
        def forward(self, x):
            return super().forward(change(x))

    return Changed


def fails_on_odd_calls(x):
    return x * [1.0][next(outside) % 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x * next(outside), "had other values"),
        (lambda x: x.roll(next(outside), 0), "had other values"),
        (lambda x: x[: 100 + next(outside)], r"it saved .*100.* and .*101"),
        (lambda x: x.sin() if next(outside) % 2 else x, "it saved"),
        (fails_on_odd_calls, "raised IndexError"),
    ],
)
def test_hidden_state_that_changes_the_second_run_is_caught(x, change, cause):
    outside.clear()
    with pytest.raises(
        ckconf.RecomputeError, match=rf"blocks\.0 \(rule 'main'\).*{cause}.*`mode: selective`"
    ):
        train(wrapped(block_with(change)), x)
    outside.clear()
    train(wrapped(block_with(change), mode="selective"), x)


def test_a_difference_that_a_zero_weight_hides_from_the_output_is_caught(x):
    class Masked(Block):
        def forward(self, x):
            return x + self.down(self.up(x) * next(outside))

    model = wrapped(Masked)
    nn.init.zeros_(model.blocks[0].down.weight)
    with pytest.raises(ckconf.RecomputeError, match="had other values"):
        train(model, x)


def test_a_write_that_goes_round_torch_is_caught_under_selective(x):
    def doubles_unseen(x):
        x = x + 1
        x.detach().numpy()[:] *= 2
        return x

    with pytest.raises(ckconf.RecomputeError, match=r"Triton.*`mode: full`"):
        train(wrapped(block_with(doubles_unseen), mode="selective"), x)
    train(wrapped(block_with(doubles_unseen)), x)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
def test_a_weight_changed_before_backward_is_refused(x, mode):
    model = wrapped(mode=mode)
    train(model, x, 3)
    loss = model(x)
    with torch.no_grad():
        model.blocks[0].norm.bias.add_(1)
    with pytest.raises(ckconf.RecomputeError, match="changed in place before backward"):
        loss.backward()


@as_on_an_accelerator()
def test_on_an_accelerator_an_input_first_overwritten_late_is_refused_once_and_then_copied(x):
    model = wrapped(block_with(lambda x: nn.functional.leaky_relu(x, 0.5, inplace=in_place)))
    in_place = False
    train(model, x, 3)
    expected = model.stem.weight.grad
    in_place = True
    with pytest.raises(ckconf.RecomputeError, match="input 0 was changed in place"):
        train(model, x)
    train(model, x)
    assert torch.equal(model.stem.weight.grad, expected)


@pytest.mark.parametrize("rule", [{}, {"mode": "selective"}, {"mode": "none", "offload": "disk"}])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_what_autograd_rejects_is_still_rejected(x, rule, earlier_steps):
    model = wrapped(block_with(lambda x: x.exp().add_(1) if in_place else x.exp() + 1), **rule)
    in_place = False
    train(model, x, earlier_steps)
    in_place = True
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(model, x)


def test_reentrant_reenters_from_the_second_step(x):
    model, with_gradients = wrapped(mode="reentrant"), []
    model.blocks[0].up.register_forward_hook(lambda *_: with_gradients.append(torch.is_grad_enabled()))
    with warnings.catch_warnings(action="error"):
        train(model, x, 2)
    assert with_gradients == [True, True, False, True]


@pytest.mark.parametrize(
    ("block", "prepare", "reason"),
    [
        (block_with(torch.relu_), lambda model: None, "changed in place"),
        (Block, lambda model: model.stem.requires_grad_(False), "no input needs a gradient"),
        (Block, lambda model: model.blocks.append(model.blocks[0]), "runs more than once"),
        (Block, lambda model: model.blocks[0].up.bias.register_hook(lambda grad: grad), "gradient hook"),
    ],
)
def test_reentrant_says_why_it_gives_way(x, block, prepare, reason):
    model = wrapped(block, mode="reentrant")
    prepare(model)
    with pytest.warns(CkconfWarning, match=f"runs as `full`.*{reason}"):
        train(model, x, 2)


def test_reentrant_refuses_a_side_output_that_appears_late(x):
    model, collected = wrapped(mode="reentrant"), Hidden()
    train(model, x, 3)
    model.blocks[0].up.register_forward_hook(lambda module, args, output: collected.__setitem__(0, output))
    with pytest.raises(ckconf.RecomputeError, match=r"hands out tensors.*`mode: full`"):
        model(x)


def test_reentrant_refuses_a_forward_that_looks_at_the_gradient_mode(x):
    model = wrapped(block_with(lambda x: x * (1 + torch.is_grad_enabled())), mode="reentrant")
    with pytest.raises(ckconf.RecomputeError, match="another result with gradients on"):
        train(model, x, 2)


def test_under_torch_func_the_model_runs_plain_and_says_so(x):
    model = wrapped()
    expected = torch.autograd.grad(model(x.requires_grad_()), x)[0]
    with pytest.warns(CkconfWarning, match="torch.func"):
        assert torch.equal(torch.func.grad(model)(x), expected)


def test_a_large_buffer_that_grows_in_place_is_replayed_or_refused_in_plain_words(x):
    class Grows(Block):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("table", torch.ones(ROWS, width))

        def forward(self, x):
            self.table.resize_(len(self.table) + 1, WIDTH).fill_(len(self.table) / ROWS)
            return super().forward(x * self.table[:ROWS])

    def trained(mode):
        torch.manual_seed(0)
        model = wrapped(Grows, mode=mode)
        train(model, x, 3)
        return [*model.buffers(), *(weight.grad for weight in model.parameters())]

    torch.testing.assert_close(trained("selective"), trained("none"), rtol=0, atol=0)
    if INSTALLED >= (2, 16):  # which can resize a copy-on-write tensor
        torch.testing.assert_close(trained("full"), trained("none"), rtol=0, atol=0)
    else:
        with pytest.raises(ckconf.RecomputeError, match=r"resizes a buffer.*`mode: selective`"):
            trained("full")


@as_on_an_accelerator()
def test_on_an_accelerator_a_weight_first_overwritten_late_is_refused_once_and_then_copied(x):
    def shrink(block, _):
        with torch.no_grad():
            block.weight.mul_(0.5)

    model = wrapped()
    train(model, x, 3)
    model.blocks[0].up.register_forward_pre_hook(shrink)
    with pytest.raises(ckconf.RecomputeError, match=r"up\.weight was changed in place"):
        train(model, x)
    before = model.blocks[0].up.weight.clone()
    train(model, x)
    assert torch.equal(model.blocks[0].up.weight, before / 2)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
def test_a_region_gives_way_to_torchs_selective_checkpoint(x, mode):
    def gradients(model):
        torch.manual_seed(1)
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
        checkpoint(model, x, use_reentrant=False, context_fn=lambda: contexts).square().sum().backward()
        return [each.grad for each in model.parameters()]

    plain, model = Chain(1, WIDTH, Block), wrapped(mode=mode)
    model.load_state_dict(plain.state_dict())
    with pytest.warns(CkconfWarning, match="selective checkpoint"):
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
