"""More cases for `hazards.CASES`: what research code does, and stock layers with odd insides."""

import threading
import warnings
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tests import torchscript
from tests.runtime.hazards import ROWS, Case, D, Net, case, data, mlp, plain_step


class Does(nn.Module):
    """`function(self, x)` as a layer, with attributes; plain tensors among them become buffers."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def large_step(model):
    return plain_step(model, ROWS, D)


def around(function, note, call=None, **attributes):
    return Case(Net(mlp(Does(function, **attributes)), call), "block", large_step, note)


def weight(*shape):
    return nn.Parameter(torch.randn(shape or (D,)))


# ------------------------------------------------------------------ Parameters


@case
def frozen_for_one_forward():
    def call(block, h):
        block.requires_grad_(False)
        fooled = block(h)
        block.requires_grad_(True)
        return fooled + block(h.detach())

    return Case(Net(mlp(), call), "block", plain_step, "a critic is trainable again by backward")


@case
def frozen_before_backward():
    def step(model):
        loss = model.requires_grad_(True)(data())
        model.block[0].requires_grad_(False)
        loss.backward()
        return {"loss": loss}

    return Case(Net(mlp()), "block", step, "a layer is frozen between forward and backward")


@case
def weights_binarised_through_data():
    def binarise(self, x):
        if not hasattr(self.weight, "real_valued"):
            self.weight.real_valued = self.weight.data.clone()
        self.weight.real_valued = self.weight.real_valued + 0.3
        self.weight.data = self.weight.real_valued.sign()
        return x * self.weight

    return around(binarise, "state hangs on the parameter, whose data is swapped", weight=weight(ROWS, D))


@case
def weight_swapped_and_put_back():
    def noisy(self, x):
        clean = self.weight.data
        self.weight.data = clean + torch.randn_like(clean)
        x = x + self.weight
        self.weight.data = clean
        return x

    return around(noisy, "the parameter has other data for one op", weight=weight(ROWS, D))


@case
def parameter_hook_registered_once():
    def register(self, x):
        if not self.registered:
            self.registered = True
            self.weight.register_hook(lambda grad: grad * 0.5)
        return x * self.weight

    return around(register, "a second registration would halve twice", weight=weight(), registered=False)


@case
def parameter_hook_registered_every_call():
    def register(self, x):
        self.weight.register_hook(lambda grad: grad * 0.5)
        return x * self.weight

    return around(register, "the hooks pile up, one for each call", weight=weight())


@case
def input_hook_registered_in_forward():
    def reverse(self, x):
        x.register_hook(torch.neg)
        return self.body(x)

    return Case(Net(Does(reverse, body=mlp())), "block", plain_step, "a gradient reversal by a hook")


@case
def backward_inside_forward():
    def local_loss(self, x):
        with torch.enable_grad():
            self.probe(x.detach()).square().mean().backward()
        return x

    return around(local_loss, "forward accumulates gradients of its own", probe=nn.Linear(D, 1))


@case
def weight_from_a_hypernetwork():
    def call(block, h):
        block[1].scale = h.mean(0)
        return block(h)

    return around(lambda self, x: x * self.scale, "an attribute is part of the outer graph", call)


@case
def pruned_and_renormalised():
    def look_up(self, x):
        return self.pruned(x) * self.table(torch.arange(len(x)) % 300)

    pruned = prune.l1_unstructured(nn.Linear(D, D), "weight", 0.5)
    return around(
        look_up, "stock layers that set weights", pruned=pruned, table=nn.Embedding(300, D, max_norm=1)
    )


# ----------------------------------------------------------------------- State


@case
def fake_quantisation():
    block = mlp(quantization.FakeQuantize(), quantization.FusedMovingAvgObsFakeQuantize())
    return Case(Net(block), "block", large_step, "observers move the range that they round to")


@case
def state_updated_with_gradients_on():
    def track(self, x):
        if torch.is_grad_enabled():
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return x

    return around(track, "a reentrant first run would skip the update", mean=torch.zeros(D))


@case
def large_input_overwritten_afterwards():
    def call(block, h):
        h += block(h)
        return h.sin()

    block = nn.Sequential(Does(lambda self, x: (x + 1).sin()), mlp())
    return Case(Net(block, call), "block", large_step, "the input is on its way to the disk by then")


@case
def attribute_on_an_input():
    def call(block, h):
        h.strength = 3
        return block(h)

    block = Does(lambda self, x: self.body(x * getattr(x, "strength", 1)), body=mlp())
    return Case(Net(block, call), "block", plain_step, "the caller tags the tensor that it passes")


@case
def preallocated_cache():
    def attend(self, x, cache, start):
        cache[start : start + len(x)] = x.detach().sin()
        return self.body(x * cache.mean(0) + cache[: len(x)].cos())

    def call(block, h):
        cache = torch.ones(ROWS, D)
        return torch.cat([block(part, cache, i * len(part)) for i, part in enumerate(h.chunk(2))])

    return Case(Net(Does(attend, body=mlp()), call), "block", large_step, "each call fills in one argument")


@case
def buffer_resized_between_steps():
    layer = Does(lambda self, x: x * self.table[: len(x)], table=torch.randn(ROWS, D))

    def step(model):
        results = large_step(model)
        layer.table.resize_(len(layer.table) + 1, D).normal_()
        return results

    return Case(Net(mlp(layer)), "block", step, "a watched buffer must be an ordinary tensor again")


@case
def reseeded_inside():
    def noise(self, x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.calls)
            fixed = torch.rand_like(x)
        self.calls += 1
        chosen = torch.multinomial(x.detach().softmax(1), 2)
        return F.gumbel_softmax(x * fixed, hard=True)[torch.randperm(len(x))] * x.gather(1, chosen[:, :1])

    return around(noise, "seeds, permutations and samples", calls=0)


@case
def rrelu_first_reached_late():
    def late(self, x):
        self.calls += 1
        return F.rrelu(x, training=True) if self.calls > 2 else x.tanh()

    block = nn.Sequential(nn.Linear(D, D), Does(late, calls=0))
    return Case(
        Net(block), "block", large_step, "the first steps do not show the op that fills what it saved"
    )


@case
def made_on_another_thread():
    def threaded(self, x):
        made = []
        thread = threading.Thread(target=lambda: made.append((x * 2).sin()))
        thread.start()
        thread.join()
        return made[0].exp() + x

    return around(threaded, "hooks and modes do not follow a thread")


# -------------------------------------------------------------------- Settings


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield  # with no `finally`, as is common
    torch.set_default_dtype(torch.float32)


@case
def default_dtype_changed_inside():
    def precise(self, x):
        with default_dtype(torch.float64):
            return (x * (torch.arange(x.numel()).view_as(x) / 7).sin() * x).float()

    block = nn.Sequential(nn.Linear(D, D), Does(precise))
    return Case(Net(block), "block", large_step, "a replay that stops early never switches it back")


@case
def matmul_precision_chosen():
    matmul = torch.backends.cuda.matmul

    def call(block, h):
        earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        h = block(h)
        matmul.fp32_precision = earlier
        return h

    def rounds(self, x):  # as a GPU would
        return x.bfloat16().float() if matmul.fp32_precision == "tf32" else x

    return around(rounds, "TF32 is on around forward only", call)


@case
def failure_caught_inside():
    def careful(self, x):
        hidden = x.sin()
        try:
            return self.body(hidden)
        except Exception:
            return hidden.zero_()

    return Case(Net(Does(careful, body=mlp())), "block", plain_step, "it swallows what ends a replay early")


# ---------------------------------------------------------------- Odd insides


def batch_norm_case(norm, arrange, autocast=False):
    def apply(self, x):
        with torch.autocast("cpu", enabled=autocast):
            images = arrange(self.widen(x).view(4, -1, 8, 16))
            return self.norm(images).relu_().flatten(1).view(ROWS, -1, D).mean(1).float()

    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return around(apply, "its replay takes a shortcut", norm=norm, widen=nn.Linear(D, norm.num_features))


@case
def batch_norm_dense():
    return batch_norm_case(nn.BatchNorm2d(24, momentum=None), lambda x: x)


@case
def batch_norm_channels_last_in_bfloat16():
    return batch_norm_case(
        nn.BatchNorm2d(24), lambda x: x.contiguous(memory_format=torch.channels_last), True
    )


@case
def batch_norm_strided():
    return batch_norm_case(nn.BatchNorm2d(24, track_running_stats=False), lambda x: x.mT)


@case
def instance_norm():
    return batch_norm_case(nn.InstanceNorm2d(24, affine=True, track_running_stats=True), lambda x: x)


@case
def recurrent_cells():
    def unroll(self, x):
        hidden, memory = self.lstm(x, self.lstm(x))
        return self.gru(memory, self.gru(hidden))

    return around(
        unroll, "gates are written in place, piece by piece", lstm=nn.LSTMCell(D, D), gru=nn.GRUCell(D, D)
    )


@case
def statistics_changed_in_place():
    def normalise(self, x):
        wide = x.repeat(1, 8)
        with torch.no_grad():
            peak = wide.amax(1, keepdim=True)
            shifted = wide - peak
            peak.abs_().add_(1)
            spread = torch.var(shifted, 1, keepdim=True, out=torch.empty(0))
        return (
            x * shifted[:, :D] / peak * spread * wide.square().mean(1, keepdim=True).add_(1).rsqrt()
        ).sin()

    return around(normalise, "a held reduction is read, then overwritten")


class SpendsItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(2 * grad)


@case
def saved_tensor_spent_in_backward():
    return around(lambda self, x: SpendsItsInput.apply(x * 2), "a fused kernel reuses what it saved")


@case
def checkpoint_inside():
    def both(self, x):
        x = checkpoint(self.first, x, use_reentrant=False)
        return checkpoint(self.second, x, use_reentrant=True) if x.requires_grad else self.second(x)

    return around(both, "the model recomputes by itself", first=mlp(nn.Dropout()), second=mlp(nn.Dropout()))


@case
def checkpoint_outside():
    model = Net(
        mlp(nn.Dropout()), lambda block, h: checkpoint(lambda h: block(h.sin()).cos(), h, use_reentrant=False)
    )
    return Case(model, "block", large_step, "the region is inside torch's checkpoint")


@case
def scripted_batch_norm():
    def step(model):
        loss = model.train()(data())
        model.eval()
        loss.backward()
        return {"loss": loss}

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        scripted = torchscript.script(nn.BatchNorm1d(D))
    return Case(Net(mlp(scripted)), "block", step, "its buffers and its mode are kept in C++")


class Tagged(torch.Tensor):
    pass


@case
def tensor_subclass_input():
    block = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp(nn.LayerNorm(D)))
    model = Net(block, lambda block, h: block(h.as_subclass(Tagged)).as_subclass(torch.Tensor))
    return Case(model, "block", large_step, "a subclass, as images and medical volumes come in")


@case
def jagged_input():
    def call(block, h):
        return block(torch.nested.nested_tensor_from_jagged(h, torch.tensor([0, 100, ROWS]))).values()

    return Case(Net(mlp(nn.GELU()), call), "block", large_step, "a nested tensor goes in and comes out")


@case
def jagged_tensor_from_an_argument():
    def ragged(self, values, offsets):
        return self.body(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    def call(block, h):
        offsets = torch.tensor([0, 100, ROWS])
        return block(block(h, offsets), offsets)

    return Case(Net(Does(ragged, body=mlp()), call), "block", large_step, "torch knows offsets by identity")


@case
def jagged_input_beside_its_offsets():
    def add(self, rows, offsets):
        return self.body(rows * torch.nested.nested_tensor_from_jagged(rows.values().sin(), offsets))

    def call(block, h):
        offsets = torch.tensor([0, 100, ROWS])
        return block(torch.nested.nested_tensor_from_jagged(h, offsets), offsets).values()

    return Case(Net(Does(add, body=mlp()), call), "block", large_step, "the two must still match in a replay")


@case
def jagged_tensor_made_inside():
    def ragged(self, values):
        offsets = torch.tensor([0, 100, ROWS - 100]).cumsum(0)
        return self.body(torch.nested.nested_tensor_from_jagged(values, offsets)).values()

    return around(ragged, "each run has offsets of its own", body=mlp())


@torch.library.custom_op("ckconf_tests::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, torch.linspace(-1, 1, D * D).view(D, D)).float()


project.register_autograd(lambda ctx, gradient: gradient)


@case
def custom_op_under_autocast():
    def call(block, h):
        with torch.autocast("cpu"):
            return block(h).float()

    return around(lambda self, x: project(x.float()).sin(), "its kernel's own ops obey autocast", call)


@case
def attribute_replaced_and_read_late():
    def remember(self, x):
        self.calls += 1
        y = x + self.latest.mean(0) if self.calls == 3 else x
        self.latest = x.detach() * self.latest.ndim
        return y

    layer = Does(remember, calls=0)
    layer.latest = torch.ones(ROWS, D)
    return Case(Net(mlp(layer)), "block", large_step, "the earlier calls did without its old value")


class CacheLayer:
    def __init__(self):
        self.length, self.keys = 0, None


@case
def deep_cache():
    def attend(self, x, cache, place):
        own, next_one = cache[place], cache[place + 1]
        own.length += len(x)
        own.keys = x.sin() if own.keys is None else torch.cat([own.keys, x.sin()])
        return self.body(x + cache[0].keys.mean(0) * own.length / (1 + next_one.length) / ROWS)

    def call(block, h):
        cache = [CacheLayer() for _ in range(9)]
        for place in (0, 1, 2, 0):
            h = block(h, cache, place)
        return h

    return Case(Net(Does(attend, body=mlp()), call), "block", large_step, "its layers are noted in bulk")


@case
def calls_itself():
    def recurse(self, x, depth=2):
        x = self.body(x)
        return self(x, depth - 1) * x if depth else x

    return Case(
        Net(Does(recurse, body=mlp(nn.BatchNorm1d(D)))), "block", large_step, "a region inside itself"
    )


# ------------------------------------------------------------- Orders of a step


@case
def microbatches_out_of_order():
    def step(model):
        losses = [model(data(ROWS, D, seed=seed)) for seed in range(3)]
        losses[0].backward()
        losses.append(model(data(ROWS, D, seed=3)))
        for place in (2, 1, 3):
            losses[place].backward()
        return {"losses": losses}

    return Case(Net(mlp(nn.BatchNorm1d(D), nn.Dropout())), "block", step, "as in a pipeline")


@case
def batched_gradients():
    def step(model):
        x = data()
        loss = model(x)
        (rows,) = torch.autograd.grad(loss, x, torch.tensor([1.0, 2.0]), is_grads_batched=True)
        return {"rows": rows}

    return Case(Net(mlp(nn.Dropout())), "block", step, "backward runs under vmap, which forbids random ops")


@case
def forward_mode_derivative():
    def step(model):
        with torch.autograd.forward_ad.dual_level():
            x = torch.autograd.forward_ad.make_dual(data(), data(seed=1).detach())
            loss, slope = torch.autograd.forward_ad.unpack_dual(model(x))
        (loss + slope).backward()
        return {"slope": slope}

    return Case(Net(mlp()), "block", step, "the tangents are differentiated too")
