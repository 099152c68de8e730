"""How an offloaded parameter looks to code outside its module."""

import copy
import ctypes
import gc
import io
import weakref

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ckconf
from benchmarks.harness import assert_same
from ckconf.runtime.residency.offloaded import Offloaded, Pager, offload
from tests.weights.support import DEPTH, Stack, away, batch, offloaded, pager_of, policy, stack, step, trained

MOVED = 2 * DEPTH + 1


def assert_trains_like(model, plain):
    assert_same(trained(model, 1), trained(plain, 1))


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_parameters_stay_the_same_objects_and_come_back_with_remove(store):
    model = stack()
    model.head.weight.tag = "mine"
    before = [(id(each), each.shape, each.stride(), each.device, each.dtype) for each in model.parameters()]
    handle = ckconf.apply(model, policy(store))
    for is_on in (True, False):
        assert [(id(p), p.shape, p.stride(), p.device, p.dtype) for p in model.parameters()] == before
        assert all(isinstance(each, nn.Parameter) for each in model.parameters())
        assert len(away(model)) == MOVED * is_on and model.head.weight.tag == "mine"
        assert_trains_like(model, stack())
        handle.remove()
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert vars(model.head.weight) == {"tag": "mine"}


def test_on_a_cpu_the_cpu_store_moves_nothing():
    model = stack()
    addresses = [each.data_ptr() for each in model.parameters()]
    handle = ckconf.apply(model, policy("cpu"))
    assert [each.data_ptr() for each in model.parameters()] == addresses
    handle.remove()
    assert [each.data_ptr() for each in model.parameters()] == addresses


def test_another_policy_moves_the_weights_that_differ(link):
    model = offloaded("cpu")
    ckconf.apply(model, {"rules": {"b": {"match": {"name": r"blocks\.[01]"}, "offload_weights": "disk"}}})
    assert len(away(model)) == 4 and pager_of(model).store.kind == "disk"
    assert_trains_like(model, stack())


def test_a_state_dict_saves_as_plain_tensors_and_loads_in_place(store):
    model, other = offloaded(store), Stack()
    state = reloaded(model.state_dict(), weights_only=True)
    assert {type(each) for each in state.values()} == {torch.Tensor}
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
    assert_same(state, stack().state_dict())
    step(model)
    model.load_state_dict(other.state_dict())
    assert len(away(model)) == MOVED
    assert_trains_like(model, other)


@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_safetensors_saves_the_weights_and_knows_the_tied_ones(store, tmp_path):
    model, other = offloaded(store), Stack()
    save_model(model, tmp_path / "model")
    load_model(other, tmp_path / "model")
    assert_trains_like(model, other)
    save_file(model.blocks.state_dict(), tmp_path / "blocks")
    assert_same(load_file(tmp_path / "blocks"), other.blocks.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: reloaded(model, weights_only=False)])
def test_a_copy_is_independent_and_still_offloads(store, copier):
    model = offloaded(store)
    step(model)
    twin = copier(model)
    assert away(twin) == away(model) and twin.head.weight is twin.embedding.weight
    assert pager_of(twin) is not pager_of(model) and pager_of(twin).nbytes == pager_of(model).nbytes
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_trains_like(twin, stack())


def test_an_averaged_model_is_offloaded_and_right(store):
    averages = []
    for model in (offloaded(store), stack()):
        averages.append(average := AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)))
        for _ in range(2):
            average.update_parameters(model)
            model.head.weight.data += 1
    assert len(away(averages[0])) == MOVED
    assert_trains_like(*averages)


def test_casting_the_model_keeps_it_offloaded(store):
    model = offloaded(store)
    step(model)
    before = pager_of(model).nbytes
    assert len(away(model.double())) == MOVED and pager_of(model).nbytes == 2 * before
    assert_trains_like(model, stack().double())


def test_a_backup_of_data_keeps_its_values_when_the_weight_is_assigned(store):
    model = offloaded(store)
    weight = model.blocks[0].mlp[0].weight
    backup, weight.data = weight.data, torch.zeros(weight.shape)
    step(model)
    assert not weight.any() and backup.any()
    weight.data = backup
    assert_trains_like(model, stack())


def test_a_parameter_that_replaces_an_offloaded_one_is_offloaded(store):
    model = offloaded(store)
    layer = model.blocks[0].mlp[0]
    layer.weight = nn.Parameter(layer.weight + 0, requires_grad=False)
    assert len(away(model)) == MOVED
    step(model)
    model.blocks.load_state_dict(stack().blocks.state_dict(), assign=True)  # they leave at the next call
    step(model)
    assert len(away(model)) == MOVED
    assert_trains_like(model, stack())


@pytest.mark.slow
def test_weights_that_are_frozen_after_apply_leave_at_the_first_call():
    model = stack().requires_grad_()
    ckconf.apply(model, policy("disk"))
    for block in model.blocks:
        block.mlp.requires_grad_(False)
    model.head.requires_grad_(False)
    assert_trains_like(model, stack())
    assert len(away(model)) == MOVED


def test_a_rule_with_nothing_frozen_says_so():
    model = stack().requires_grad_()
    handle = ckconf.apply(model, policy("disk"))
    with pytest.warns(ckconf.CkconfWarning, match="moves nothing"):
        step(model)
    assert not away(model) and handle.notes


def test_a_weight_that_is_thawed_later_trains_exactly(store):
    models = offloaded(store), stack()
    for model in models:
        optimizer = torch.optim.AdamW(model.requires_grad_().parameters())
        for _ in range(2):
            step(model)
            optimizer.step()
    assert_trains_like(*models)


def test_a_weight_that_shares_memory_with_a_trained_one_stays():
    model = stack()
    model.alias = nn.Parameter(model.blocks[0].mlp[0].weight.data[:4])
    ckconf.apply(model, policy("disk"))
    assert len(away(model)) == MOVED - 1 and "blocks.0.mlp.0.weight" not in away(model)


def test_weights_in_one_buffer_move_apart_and_aliases_stay_together(store):
    def sharing():
        model = stack()
        frozen = [each for each in model.blocks.parameters() if each.ndim > 1]
        flat = torch.cat([torch.zeros(3), *(each.flatten() for each in frozen)])[3:]
        for each, values in zip(frozen, flat.split([each.numel() for each in frozen]), strict=True):
            each.data = values.view_as(each)
        model.blocks[1].mlp[2].weight.data = model.blocks[0].mlp[0].weight.data.t()
        return model

    model, plain = sharing(), sharing()
    ckconf.apply(model, policy(store))
    for each in (model, plain):
        each.blocks[0].mlp[0].weight.data.mul_(2)
    assert len(pager_of(model).parts) == MOVED - 1
    assert_trains_like(model, plain)


def test_reading_past_the_dispatcher_gives_the_values(store):
    weight, plain = offloaded(store).head.weight, stack().head.weight
    for each in (weight, plain):
        each.data[1:].neg_()  # so that the home is behind
    assert ctypes.string_at(weight[2].data_ptr(), 8) == ctypes.string_at(plain[2].data_ptr(), 8)
    assert weight.tolist() == plain.tolist() and (weight.numpy() == plain.numpy()).all()
    assert torch.equal(torch.from_dlpack(weight), plain) and torch.equal(nn.Parameter(weight), plain)
    assert repr(plain.data) in repr(weight) and f"{weight[0, 0]:.3f}" == f"{plain[0, 0]:.3f}"


def test_an_address_that_a_kernel_takes_stays_valid_through_the_call(link):
    model, found = offloaded("cpu", mode="none"), []

    def kernel(layer, args):
        weights = [block.mlp[0].weight for block in model.blocks]
        addresses = [weight.data_ptr() for weight in weights]  # far more than the window holds
        link.compute.synchronize()
        found.extend(ctypes.string_at(address, 64) for address in addresses)

    model.blocks[0].mlp.register_forward_pre_hook(kernel)
    model(batch())
    plain = stack()
    assert found == [ctypes.string_at(block.mlp[0].weight.data_ptr(), 64) for block in plain.blocks]


def test_deleting_the_model_frees_the_homes_at_once(link):
    gc.disable()
    try:
        model = offloaded("cpu")
        gc.collect(0)  # what matching the policy has left
        step(model)
        part = weakref.ref(model.head.weight.part)
        del model
        link.drain()
        assert part() is None and link.pinned_bytes == 0
    finally:
        gc.enable()


OPS = {
    "t": lambda x: x.transpose(0, -1),
    "slice": lambda x: x[..., ::2],
    "chunk": lambda x: x.chunk(2)[-1],
    "reshape": lambda x: x.reshape(-1, 1),
    "contiguous": lambda x: x.contiguous(),
    "as integers": lambda x: x.view(torch.int32).view(torch.float32),
    "data": lambda x: x.data,
    "type_as": lambda x: x.type_as(torch.ones(1)),
    "add_": lambda x: x.add_(1),
    "out": lambda x: torch.neg(x, out=x),
    "setitem": lambda x: (x.__setitem__(0, 3.0), x)[1],
    "unsqueeze_": lambda x: x.detach().unsqueeze_(0),
    "like": lambda x: torch.ones_like(x),
    "cat": lambda x: torch.cat([x, x]),
}


@settings(max_examples=60)
@example(names=["data", "type_as", "add_"], is_inference=True)
@given(names=st.lists(st.sampled_from(list(OPS)), max_size=5), is_inference=st.booleans())
def test_any_chain_of_views_and_writes_is_that_of_a_plain_tensor(link, names, is_inference):
    results = []
    for is_offloaded in (True, False):
        x = weight = nn.Parameter(torch.arange(48.0).view(6, 8), requires_grad=False)
        offload([[weight]] * is_offloaded, Pager("cpu"))
        assert isinstance(weight, Offloaded) == is_offloaded
        with torch.inference_mode(is_inference):
            for name in names:
                x = OPS[name](x)
        if is_offloaded:
            weight.part.release()
        results.append([x.stride(), x.tolist(), weight.tolist(), weight._version])
    assert results[0] == results[1]


def test_a_first_call_may_be_under_torch_func(store):
    def by_sample(model):
        weights = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
        gradient = torch.func.grad(lambda given, x: torch.func.functional_call(model, given, x).sum())
        return torch.vmap(gradient, (None, 0))(weights, torch.ones(3, 8))

    blocks = (nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)) for _ in range(2))
    model = copy.deepcopy(plain := nn.Sequential(*blocks))
    ckconf.apply(model, {"rules": {"blocks": {"match": {"name": r"\d"}, "offload_weights": store}}})
    with pytest.warns(ckconf.CkconfWarning, match="torch.func"):
        assert_same(by_sample(model), by_sample(plain))


@torch.library.custom_op("ckconf_tests::times", mutates_args=())
def times(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "op", [times, torch.inner, torch.cdist, lambda x, weight: torch.einsum("bi,oi->bo", x, weight)]
)
def test_the_ops_inside_an_op_obey_autocast(op, mode):
    plain, model, x = stack(), offloaded(), torch.randn(40, 32)
    with mode(), torch.autocast("cpu"):
        expected, found = (op(x, each.head.weight) for each in (plain, model))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_op_on_a_list_that_is_not_its_first_argument():
    expected, found = (
        torch._foreach_pow(2.0, [model.head.weight, model.blocks[0].mlp[0].weight])
        for model in (stack(), offloaded())
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_branch_that_reads_a_weight_is_refused_with_a_way_out():
    mlp, x = offloaded().blocks[0].mlp, torch.randn(4, 32)
    try:
        with pytest.raises(ckconf.CkconfError, match="force_eager"):
            torch.cond(x.sum() > 0, lambda x: mlp(x), lambda x: -mlp(x), (x,))
    finally:
        torch.compiler.reset()
