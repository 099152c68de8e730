"""Programs that share memory with weights give the values that they give without a policy."""

import copy
import importlib
import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckconf
from benchmarks.harness import assert_same
from ckconf.runtime.residency.offloaded import Offloaded
from ckconf.runtime.residency.offloaded.imports import once_imported
from tests.weights.support import Stack, away, batch, offloaded, policy, stack, step


def trainable(**options):
    return stack(depth=2, **options).requires_grad_(True)


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        step(model)
        optimizer.step()


def swap(model, other):
    for one, two in zip(model.parameters(), other.parameters(), strict=True):
        one.data, two.data = two.data, one.data


def swapped_with_an_average(rules):
    average = copy.deepcopy(model := trainable())
    ckconf.apply(model, rules)
    found = []
    for pair in [(model, average), (average, model)] * 2:
        train(model)
        swap(*pair)
        found += [each(batch()) for each in pair]
    return found, model.state_dict(), average.state_dict()


def tied_both_ways(rules):
    found = []
    for names in (("embedding", "head"), ("head", "embedding")):
        with ckconf.loading(rules):
            model = trainable(tied=False)
            getattr(model, names[0]).weight.data = getattr(model, names[1]).weight.data
        ckconf.apply(model, rules)
        train(model)
        found.append(model.state_dict())
    return found


def pointed_into_a_buffer(rules):
    ckconf.apply(model := trainable(), rules)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    train(model)
    flat.mul_(0.5)
    return flat, model(batch())


def aliased_before_and_after(rules):
    model = trainable()
    early, views = model.state_dict(), [each.detach().view(-1) for each in model.parameters()]
    array = model.blocks[0].mlp[0].weight.detach().numpy()
    ckconf.apply(model, rules)
    late = model.state_dict()
    train(model)
    ckconf.apply(model, rules and policy("disk"))
    torch._foreach_mul_(views, 0.5)
    handle = ckconf.apply(model, rules)
    handle.remove()
    train(model)
    assert not any(isinstance(each, Offloaded) for each in (*early.values(), *late.values(), *views))
    return early, late, views, torch.tensor(array)


def twins(rules):
    with ckconf.loading(rules):
        model, twin = trainable(), trainable().requires_grad_(False)
        twin.load_state_dict(model.state_dict(), assign=True)
    ckconf.apply(model, rules)
    train(model)
    ckconf.apply(twin, rules)
    train(model)
    return twin(batch())


def set_to_a_weight(rules):
    ckconf.apply(model := stack(depth=2, tied=False), rules)
    other = torch.empty(0).set_(model.blocks[0].mlp[0].weight)
    model.head.weight.set_(model.embedding.weight)
    for each in (other, model.embedding.weight):
        each.mul_(2)
    return model.state_dict()


def gradients_assigned(rules):
    ckconf.apply(model := trainable(), rules)
    step(model)
    other, flat = nn.Parameter(torch.zeros(64, 32)), torch.zeros(2, 96, 32)
    other.grad = torch.ones(64, 32)
    other.grad.data = model.blocks[0].mlp[0].weight.grad.data
    model.head.weight.grad.data = flat[1]
    model(batch()).backward()
    return other.grad, flat


def saved_with_a_tie(rules):
    ckconf.apply(model := trainable(tied=False), rules)
    model.head.weight.data = model.embedding.weight.data
    torch.save(model, file := io.BytesIO())
    train(model := torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return model.state_dict()


def copied_apart(rules):
    with torch.device("meta"):
        model = trainable()
    model.load_state_dict(trainable().state_dict(), assign=True)
    ckconf.apply(model, rules)
    twin = copy.deepcopy(model)
    twin.head.weight.data.zero_()
    return twin.state_dict()


def quantized_by_hand(rules):
    bnb = pytest.importorskip("bitsandbytes")
    with ckconf.loading(rules):
        model = stack(depth=2)
    weight = model.blocks[0].mlp[0].weight
    return bnb.nn.Params4bit(weight.data, requires_grad=False).to("cpu").data, weight.data


@pytest.mark.parametrize("hosts", [False, True], ids=["disk", "both keys"])
@pytest.mark.parametrize(
    "program",
    [
        swapped_with_an_average,
        tied_both_ways,
        pointed_into_a_buffer,
        aliased_before_and_after,
        twins,
        set_to_a_weight,
        gradients_assigned,
        saved_with_a_tie,
        copied_apart,
        pytest.param(quantized_by_hand, marks=pytest.mark.slow),
    ],
)
def test_a_program_gives_what_it_gives_without_a_policy(program, hosts, request):
    expected = program(None)
    if hosts:
        request.getfixturevalue("link")
    rules = {"defaults": ["offload_weights", "offload_optimizer"]} if hosts else policy("disk")
    assert_same(program(rules), expected)


def test_an_assigned_tensor_and_an_earlier_state_dict_leave_with_the_weight(store):
    model = stack()
    state, loss = model.state_dict(), model(batch())
    ckconf.apply(model, policy(store))
    model.head.weight.data = (values := torch.zeros(model.head.weight.shape)).data
    values += 1
    assert away(model) == away(offloaded(store)) and (model.head.weight == 1).all()
    assert isinstance(state["head.weight"], Offloaded) and torch.equal(
        state["head.weight"], stack().head.weight
    )
    loss.backward()


@pytest.mark.parametrize("mode", ["full", "selective"])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_block_that_changes_its_weight_is_replayed_from_a_copy_on_the_host(
    link, mode, rebinds, monkeypatch
):
    def change(layer, args):
        if rebinds:
            layer.weight.data = layer.weight.data * 1.5
        else:
            layer.weight.data.mul_(1.5)

    found = []
    for rules in (None, policy("cpu", mode=mode)):
        model = stack(depth=2)
        for block in model.blocks:
            block.mlp[0].register_forward_pre_hook(change)
        ckconf.apply(model, rules)
        monkeypatch.setattr(Offloaded, "plain_copy", None)
        for _ in range(3):
            step(model)
        found.append([[each.grad for each in model.parameters()], model.state_dict()])
    monkeypatch.undo()
    assert_same(*found)


def read_back(state, path, how):
    if how == "safetensors":
        files = pytest.importorskip("safetensors.torch")
        files.save_file(state, path)
        return files.load_file(path)
    torch.save(state, path)
    return torch.load(path, mmap=how == "mmap")


@pytest.mark.parametrize("how", ["safetensors", "pickle", "mmap"])
def test_a_checkpoint_that_is_still_held_follows_and_an_array_of_it_does_not(how, tmp_path):
    expected, model = stack(depth=2, tied=False), stack(depth=2, tied=False)
    model.load_state_dict(state := read_back(model.state_dict(), tmp_path / "file", how), assign=True)
    array = state["head.weight"].numpy()
    ckconf.apply(expected, policy("disk"))
    with pytest.warns(ckconf.CkconfWarning, match="cannot move head.weight,"):
        ckconf.apply(model, policy("disk"))
    assert away(model) == [name for name in away(expected) if name != "head.weight"]
    assert_same(state, dict(expected.state_dict()))
    model.head.weight.zero_()
    assert not array.any()


@pytest.mark.slow
def test_an_estimate_counts_the_weights_that_an_array_keeps():
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512)) for _ in range(12)))
    weights = [block[1].requires_grad_(False).weight for block in model]
    job = ckconf.Step(torch.ones(2, 512), lambda model, x: model(x).sum())

    def peak(store):
        rules = {"rules": {"blocks": {"match": {"role": "block"}, "mode": "full", "offload_weights": store}}}
        return ckconf.estimate(model, job, rules, target="a100-80gb").peak_bytes

    free = peak("cpu")
    _arrays = [each.numpy() for each in weights]
    assert free < peak("cpu") == peak("none")


@pytest.mark.parametrize("hosts", [False, True], ids=["frozen", "trained"])
def test_parameters_that_a_state_dict_replaces_leave_at_once(hosts, link):
    found = []
    for rules in (None, {"defaults": ["offload_weights", *["offload_optimizer"] * hosts]}):
        ckconf.apply(model := trainable(tied=False) if hosts else stack(depth=2, tied=False), rules)
        before, state = away(model), {name: each * 2 for name, each in trainable().state_dict().items()}
        model.load_state_dict(state, assign=True)
        assert away(model) == before and bool(before) == bool(rules)
        train(model)
        found.append([state, model.state_dict()])
    assert_same(*found)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_asynchronous_checkpoint_has_the_values_at_its_start(store, tmp_path):
    model = offloaded(store)
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(tmp_path / "blocking")
    saves = [
        dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "default"),
        dcp.async_save(model.state_dict(), storage_writer=writer),
    ]
    model.head.weight.zero_()
    for save, folder in zip(saves, ("default", "blocking"), strict=True):
        save.result()
        found = {name: torch.zeros(each.shape) for name, each in model.state_dict().items()}
        dcp.load(found, checkpoint_id=tmp_path / folder)
        assert_same(found, dict(stack().state_dict()))


def test_a_library_is_adapted_whenever_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "a_late_library.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    once_imported("a_late_library", lambda module: seen.append(module.value))
    assert not seen
    importlib.import_module("a_late_library")
    once_imported("a_late_library", lambda module: seen.append(module.value))
    del sys.modules["a_late_library"]
    assert seen == [7, 7]


def test_a_weight_that_an_optimizer_holds_stays_while_it_is_frozen_for_a_pass():
    model = trainable()
    ckconf.apply(model, policy("disk"))
    _optimizer = torch.optim.SGD(model.blocks[0].parameters())
    model.requires_grad_(False)(batch())
    assert away(model.blocks[1]) and not away(model.blocks[0])


@pytest.mark.parametrize("moment", ["apply", "call", "remove"])
def test_ddp_still_averages_a_weight_that_was_frozen_at(moment, link):
    def sevens(state, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer().fill_(7))
        return done

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model := Stack(depth=2).requires_grad_(True))
        wrapped.register_comm_hook(None, sevens)
        model.requires_grad_(moment != "apply")
        handle = ckconf.apply(
            model, {"defaults": ["offload_weights", *["offload_optimizer"] * (moment == "remove")]}
        )
        model.requires_grad_(False)(batch())
        assert bool(away(model)) == (moment == "remove")
        if moment == "remove":
            handle.remove()
        model.requires_grad_(True)
        wrapped(batch()).backward()
    finally:
        dist.destroy_process_group()
    assert all((each.grad == 7).all() for each in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch._dynamo"], ids=["imported later", "imported earlier"])
def test_other_code_still_compiles_whole_once_a_weight_has_been_offloaded(first):
    program = f"""
import torch, ckconf
{first}
ckconf.apply(
    torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False),
    {{"rules": {{"all": {{"match": {{"name": "0"}}, "offload_weights": "disk"}}}}}},
)
assert "data" in vars(torch.Tensor)
class Thin(torch.Tensor):
    pass
def function(x, weight):
    weight.data = x.data + weight.data
    return torch.Tensor._make_subclass(Thin, x + weight)
weight = torch.nn.Parameter(torch.ones(2), requires_grad=False)
result = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2), weight)
assert result.tolist() == [3, 3] and weight.tolist() == [2, 2]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
