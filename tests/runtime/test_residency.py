"""Weights that accelerate's and diffusers' hooks offload."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import ckconf
from ckconf.runtime import regions
from tests import zoo

WIDTH = 16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Mlp(nn.Module):
    """Frozen, but for an adapter."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH).requires_grad_(False)
        self.down = nn.Linear(4 * WIDTH, WIDTH).requires_grad_(False)
        self.adapter = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(nn.functional.dropout(self.up(x).relu(), 0.1)) + self.adapter(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH).requires_grad_(False), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def rule(kind, **keys):
    return {"rules": {"rule": {"match": {"type": kind}, **keys}}}


POLICIES = {
    "full": rule("Block"),
    "group": rule("Block", group=2),
    "reentrant": rule("Block", mode="reentrant"),
    "tiled": rule("Mlp", mode="tiled", rows=8),
}


def gradients(model, device, after_forward=lambda: None):
    torch.manual_seed(1)
    found = []
    for _ in range(3):
        x = torch.randn(2, 12, WIDTH, device=device, requires_grad=True)
        loss = model(x)
        after_forward()
        loss.backward()
        found += [
            x.grad,
            *(each.grad.to(device, copy=True) for each in model.parameters() if each.requires_grad),
        ]
    return found


def assert_trains_as_the_plain_model(model, policy, device, after_forward):
    tolerance = {} if policy == "tiled" or device == "cuda" else {"rtol": 0, "atol": 0}
    plain = Stack().to(device)
    for theirs, ours in zip(plain.parameters(), model.parameters(), strict=True):
        theirs.requires_grad_(ours.requires_grad)
    expected = gradients(plain, device)
    torch.testing.assert_close(gradients(model, device, after_forward), expected, **tolerance)


class Reloaded(dict):
    """Gives a new copy of a weight each time, as a disk does, and knows which of them are alive."""

    alive = property(lambda self: sum(each() is not None for each in self.given))

    def __init__(self, weights):
        super().__init__(weights)
        self.given = []

    def __getitem__(self, name):
        copy = super().__getitem__(name).clone()
        self.given.append(weakref.ref(copy.untyped_storage()))
        return copy


@pytest.mark.filterwarnings("ignore:.*runs as `full`")
@pytest.mark.filterwarnings("error:.*untiled")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_applied_first", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_weights_that_accelerate_offloads_stay_away_until_backward(policy, is_applied_first, device):
    hooks = pytest.importorskip("accelerate.hooks")
    model, stores = Stack().to(device), []
    if is_applied_first:
        ckconf.apply(model, POLICIES[policy])
    for block in model.blocks:
        for layer in (block.mlp.up, block.mlp.down):
            stores.append(Reloaded({name: each.cpu() for name, each in layer.state_dict().items()}))
            hooks.add_hook_to_module(
                layer, hooks.AlignDevicesHook(device, offload=True, weights_map=stores[-1])
            )
    if not is_applied_first:
        ckconf.apply(model, POLICIES[policy])

    def none_is_held():
        assert all(store.given and not store.alive for store in stores)

    assert_trains_as_the_plain_model(model, policy, device, none_is_held)
    assert all(block.mlp.up.weight.is_meta for block in model.blocks)


def test_a_replay_that_differs_is_refused_though_weights_are_on_the_meta_device():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(Stack().requires_grad_(False), torch.device("cpu"))
    ckconf.apply(model, "full")
    loss = model(torch.randn(4, WIDTH, requires_grad=True))
    with mock.patch.object(torch.Tensor, "relu", torch.Tensor.sigmoid), pytest.raises(ckconf.RecomputeError):
        loss.backward()


def test_a_head_that_accelerate_offloads_keeps_its_logits_chunked():
    accelerate = pytest.importorskip("accelerate")
    plain, offloaded = (zoo.build("llama", layers=1, tie_word_embeddings=False) for _ in range(2))
    accelerate.cpu_offload(offloaded.model.requires_grad_(False), torch.device("cpu"))
    handle = ckconf.apply(offloaded.model, "long_context")
    found = []
    for model, batch, _ in (plain, offloaded):
        embedded = torch.linspace(-1, 1, 2 * 32 * model.config.hidden_size).view(2, 32, -1).requires_grad_()
        output = model(inputs_embeds=embedded, labels=batch["labels"])
        found.append((output.loss, *torch.autograd.grad(output.loss, embedded)))
    torch.testing.assert_close(*found)
    assert all("matches no module" in note for note in handle.notes)
    assert type(output.logits) is not torch.Tensor and model.lm_head.weight.is_meta


def moves_for_real(monkeypatch, group_class):
    """On a CPU a group's weights go nowhere. With this they are NaN while away, and copied when loaded."""
    values = {}

    def move(group, *, is_loading):
        for weight in (
            each for module in group.modules for each in module.parameters() if not each.requires_grad
        ):
            saved = values.setdefault(weight, weight.data)
            weight.data = saved.clone() if is_loading else torch.full_like(saved, torch.nan)

    monkeypatch.setattr(group_class, "onload_", lambda group: move(group, is_loading=True))
    monkeypatch.setattr(group_class, "offload_", lambda group: move(group, is_loading=False))


@pytest.mark.filterwarnings("ignore:.*runs as `full`")
@pytest.mark.filterwarnings("error:.*untiled")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_applied_first", [False, True])
@pytest.mark.parametrize("blocks_per_group", [1, 2, None])
@pytest.mark.parametrize("policy", ["full", "group", "reentrant", "nested"])
def test_weights_that_diffusers_offloads_come_back_for_a_replay(
    policy, blocks_per_group, is_applied_first, device, monkeypatch
):
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")
    model = Stack()
    nested = {"rules": {"blocks": {"match": {"type": "Block"}, "nested": True}} | POLICIES["tiled"]["rules"]}
    apply = partial(ckconf.apply, model, POLICIES.get(policy, nested))
    if device == "cpu":
        moves_for_real(monkeypatch, offloading.ModuleGroup)
    else:  # autograd cannot give a gradient to a weight that has left the device
        model.requires_grad_(False)
    if is_applied_first:
        apply()
    kind = "block_level" if blocks_per_group else "leaf_level"
    offloading.apply_group_offloading(model, device, offload_type=kind, num_blocks_per_group=blocks_per_group)
    if not is_applied_first:
        apply()

    def all_are_away():
        weights = [block.mlp.up.weight for block in model.blocks]
        assert all(each.isnan().all() if device == "cpu" else each.is_cpu for each in weights)

    assert_trains_as_the_plain_model(model, "tiled" if policy == "nested" else policy, device, all_are_away)
    all_are_away()


@pytest.mark.parametrize("is_applied_first", [False, True])
@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
@pytest.mark.parametrize("types", ["Block", "LayerNorm|Mlp"])
@pytest.mark.parametrize("is_in_one_group", [False, True])
def test_weights_that_diffusers_keeps_on_disk_come_back_for_a_replay(
    is_in_one_group, types, kind, is_applied_first, tmp_path
):
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")
    model = Stack().requires_grad_(False)
    if is_in_one_group:  # with no list of blocks among its children, the root's hook moves everything
        model = nn.Sequential(model)
    policy = {"rules": {each: {"match": {"type": each}} for each in types.split("|")}}
    if is_applied_first:
        ckconf.apply(model, policy)
    offloading.apply_group_offloading(
        model, "cpu", offload_type=kind, num_blocks_per_group=2, offload_to_disk_path=str(tmp_path)
    )
    if not is_applied_first:
        ckconf.apply(model, policy)
    assert_trains_as_the_plain_model(model, "full", "cpu", lambda: None)


@pytest.mark.cuda
def test_a_backward_inside_forward_leaves_the_group_that_diffusers_has_loaded():
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")

    class Forces(Block):
        def forward(self, x):
            return self.norm(torch.autograd.grad(self.mlp(x).sum(), x)[0])

    model = Forces().requires_grad_(False)
    offloading.apply_group_offloading(model, "cuda", offload_type="block_level", num_blocks_per_group=1)
    ckconf.apply(model, rule("Mlp"))
    assert model(torch.zeros(2, WIDTH, device="cuda", requires_grad=True)).is_cuda


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*untiled")
@pytest.mark.parametrize("policy", ["full", "long_context"])
@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_no_layer_that_diffusers_prefetches_stays_on_the_device_after_backward(policy, kind):
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")
    model = Stack().requires_grad_(False)
    offloading.apply_group_offloading(
        model, "cuda", offload_type=kind, num_blocks_per_group=1, use_stream=True
    )
    ckconf.apply(model, policy)
    for _ in range(3):
        x = torch.zeros(1, 1100, WIDTH, device="cuda", requires_grad=True)
        model(x).backward()
    assert x.grad is not None and not any(each.is_cuda for each in model.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("is_applied_first", [False, True])
@pytest.mark.parametrize("policy", ["full", "long_context"])
def test_layers_that_diffusers_prefetches_keep_their_order_and_do_not_race(
    timeline, policy, is_applied_first
):
    offloading = pytest.importorskip("diffusers.hooks.group_offloading")

    def prefetching(first, last):
        model = nn.Sequential(*Stack().blocks[:2], nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
        first(model)
        offloading.apply_group_offloading(model, "cuda", offload_type="leaf_level", use_stream=True)
        last(model)
        for _ in range(3):
            output = model(torch.zeros(1, 1100, WIDTH, device="cuda", requires_grad=True))
            if regions(model):  # without them, backward finds the norms' weights on the host
                output.sum().backward()
        registries = (each._diffusers_hook for each in model.modules() if hasattr(each, "_diffusers_hook"))
        hooks = [each.get_hook("group_offloading") for each in registries]
        return [[each.next_group is other.group for other in hooks] for each in hooks]

    apply = partial(ckconf.apply, policy=policy)
    with timeline() as clock:
        found = prefetching(apply, id) if is_applied_first else prefetching(id, apply)
    assert not clock.races
    assert found == prefetching(id, id)


def accelerates_hook(block):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(block, hooks.ModelHook())
    return partial(hooks.remove_hook_from_module, block)


def accelerates_replaced_hook(block):
    accelerates_hook(block)
    return partial(accelerates_hook, block)


def diffusers_hook(block, name="first"):
    hooks = pytest.importorskip("diffusers.hooks")
    registry = hooks.HookRegistry.check_if_exists_or_initialize(block)
    registry.register_hook(hooks.ModelHook(), name)
    return partial(registry.remove_hook, name)


def diffusers_hook_under_a_later_one(block):
    remove = diffusers_hook(block)
    return lambda: (diffusers_hook(block, "second"), remove())


def patch_that_no_one_can_see_through(block):
    block.forward = partial(block.forward)

    def patch():
        inner = [block.forward]
        block.forward = lambda x: inner[0](x)

    return patch


@pytest.mark.parametrize(
    "patch",
    [
        accelerates_hook,
        accelerates_replaced_hook,
        diffusers_hook,
        diffusers_hook_under_a_later_one,
        patch_that_no_one_can_see_through,
    ],
)
def test_a_policy_outlasts_a_change_to_the_forward_that_it_found(patch):
    model, runs = Stack(), []
    changes = [patch(block) for block in model.blocks]
    handle = ckconf.apply(model, POLICIES["full"])
    for change in changes:
        change()
    assert_trains_as_the_plain_model(model, "full", "cpu", lambda: None)
    assert [region.calls for region in regions(model)] == [3] * 4
    handle.remove()
    model.blocks[0].norm.register_forward_hook(lambda *_: runs.append(1))
    model(torch.ones(2, WIDTH, requires_grad=True)).backward()
    assert runs == [1] and not model._forward_pre_hooks


def test_a_replay_has_the_attention_backend_that_diffusers_had_in_forward():
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")

    class Attention(torch.nn.Linear):
        def forward(self, x):
            return dispatch.dispatch_attention_fn(super().forward(x), x, x)

    gradients = []
    for rules in ({}, {"main": {"match": {"name": "0"}}}):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Attention(8, 8))
        ckconf.apply(model, {"rules": rules})
        with dispatch.attention_backend("_native_math"):
            output = model(torch.randn(2, 16, 2, 8))
        output.square().sum().backward()
        gradients.append(model[0].weight.grad)
    assert torch.equal(*gradients)


def test_a_replay_that_stops_inside_a_layer_leaves_its_weights_as_diffusers_stores_them():
    casting = pytest.importorskip("diffusers.hooks.layerwise_casting")
    model = nn.Sequential(nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, WIDTH))).requires_grad_(False)
    casting.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    ckconf.apply(model, {"rules": {"block": {"match": {"name": "0"}}}})
    for _ in range(4):
        model(torch.ones(4, WIDTH, requires_grad=True)).sum().backward()
        assert {each.dtype for each in model.parameters()} == {torch.float8_e4m3fn}
