"""`ckconf.loading`, with real values. Over the stand-in link, a CPU's tensors are taken for a GPU's."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckconf
from ckconf.runtime.residency.offloaded import Offloaded
from tests.weights.support import DEPTH, Stack, away, batch, policy, stack, step

MATRICES = 2 * DEPTH + 1


def gradients(model):
    step(model)
    return [each.grad for each in model.parameters() if each.requires_grad]


def assert_equal(ours, theirs):
    assert len(ours) == len(theirs) > 0 and all(map(torch.equal, ours, theirs))


@pytest.fixture(params=["disk", "cpu over a link", "disk over a link"])
def moving_store(request):
    if "link" in request.param:
        request.getfixturevalue("link")
    return request.param.split()[0]


def test_a_model_that_is_built_inside_has_the_same_weights_and_gradients(moving_store):
    plain = stack()
    with ckconf.loading(policy(moving_store)):
        model = stack()
    assert len(away(model)) == MATRICES and model.head.weight is model.embedding.weight
    assert_equal(list(model.parameters()), list(plain.parameters()))
    homes = [each.part.home for each in model.parameters() if isinstance(each, Offloaded)]
    ckconf.apply(model, policy(moving_store))
    assert [each.part.home for each in model.parameters() if isinstance(each, Offloaded)] == homes
    assert_equal(gradients(model), gradients(plain))


def test_no_more_than_two_weights_are_in_memory_at_once():
    layers, most = nn.ModuleList(), 0
    with ckconf.loading(policy("disk")):
        for _ in range(6):
            layers.append(nn.Linear(16, 16, bias=False))
            most = max(most, len(layers) - len(away(layers)))
    assert most <= 2 and len(away(layers)) == 6


def test_apply_brings_in_what_is_to_stay():
    half = policy("disk", select={"first": DEPTH // 2})
    with ckconf.loading(half):
        model = stack()
    model.blocks[0].requires_grad_()
    ckconf.apply(model, half)
    assert {name.split(".")[1] for name in away(model)} == {"weight", "1", "2", "3"}
    assert type(model.blocks[0].mlp[0].weight) is type(model.blocks[-1].mlp[0].weight) is nn.Parameter


@pytest.mark.parametrize("rules", [None, "full", policy("cpu")])
def test_it_does_nothing_where_the_policy_would_free_nothing(rules):
    with ckconf.loading(rules):
        assert not away(stack())


def test_weights_that_share_memory_still_do():
    with ckconf.loading(policy("disk")):
        flat, model = torch.zeros(2, 64, 64), nn.Module()
        model.kept = nn.Parameter(flat[0], requires_grad=False)
        model.first = nn.Parameter(torch.zeros(64, 64), requires_grad=False)
        model.second = nn.Parameter(model.first.data[:32], requires_grad=False)
    flat += 1
    model.first.data += 2
    assert away(model) == ["first", "second"]
    assert (model.kept == 1).all() and (model.second == 2).all()


def test_a_weight_in_a_graph_keeps_its_gradient():
    with ckconf.loading(policy("disk")):
        layer = nn.Linear(16, 16, bias=False)
        loss = layer(torch.ones(16)).sum()
        nn.Linear(16, 16)
        loss.backward()
    assert (layer.weight.grad == 1).all()


def test_a_model_is_left_alone_once_it_has_a_policy():
    with ckconf.loading(policy("disk")):
        model = stack()
        ckconf.apply(model, "full")
        model.head.weight = nn.Parameter(torch.ones(96, 32))
        model.to("meta").to_empty(device="cpu")
    assert not away(model)


def test_an_optimizer_gets_plain_weights_that_stay_so():
    with ckconf.loading(policy("disk")):
        model = stack()
        model.blocks[0].requires_grad_()
        torch.optim.SGD(model.parameters())
    assert len(away(model)) == MATRICES - 2 and not away(model.blocks[0])


def test_a_model_that_has_an_optimizer_can_be_cast_by_swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with ckconf.loading(policy("disk")):
            model = stack()
            model.blocks[0].requires_grad_()
            optimizer = torch.optim.SGD(model.parameters())
            model.bfloat16()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert {each.dtype for each in optimizer.param_groups[0]["params"]} == {torch.bfloat16}


def test_ddp_averages_the_gradients_of_weights_that_were_held(tmp_path):
    with ckconf.loading(policy("disk")):
        model = stack()
    model.blocks[0].requires_grad_()
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)

        def sevens(state, bucket):
            (done := torch.futures.Future()).set_result(bucket.buffer().fill_(7))
            return done

        wrapped.register_comm_hook(None, sevens)
        ckconf.apply(model, policy("disk"))
        wrapped(batch()).backward()
    finally:
        dist.destroy_process_group()
    assert all((each.grad == 7).all() for each in model.parameters() if each.requires_grad)


def test_a_model_without_data_is_filled_one_weight_at_a_time_whoever_fills_it():
    accelerate = pytest.importorskip("accelerate")
    plain = stack(tied=False)
    with accelerate.init_empty_weights():
        built_before = Stack(tied=False)
    with ckconf.loading(policy("disk")):
        with accelerate.init_empty_weights():
            model = Stack(tied=False)
        torch.save(copy.deepcopy(model), io.BytesIO())
        assert ckconf.estimate(model, ckconf.Step(batch(), lambda model, ids: model(ids))).peak_bytes
        for each in model, built_before:
            for name, value in plain.state_dict().items():
                accelerate.utils.set_module_tensor_to_device(each, name, "cpu", value.clone())
            assert len(away(each)) >= MATRICES
    assert_equal(list(model.parameters()), list(plain.parameters()))


def test_an_error_leaves_nothing_changed():
    def state():
        return dict(vars(nn.Module)), dict(vars(torch.optim.Optimizer)), dict(os.environ)

    torch.optim.SGD(stack().parameters())
    before = state()
    with pytest.raises(KeyError), ckconf.loading(policy("disk")):
        with torch.device("meta"):
            hollow = Stack()
        raise KeyError
    assert state() == before and not away(stack())
    assert all(type(vars(each)["_parameters"]) is dict for each in hollow.modules())


def test_too_little_room_on_the_host_is_refused_with_the_sizes(link, monkeypatch):
    monkeypatch.setenv("CKCONF_HOST_GIB", "0")
    with pytest.raises(ckconf.CkconfError, match="of host memory"), ckconf.loading(policy("cpu")):
        stack()


@pytest.mark.slow
def test_a_pretrained_model_generates_merges_averages_and_saves_as_without_it(tmp_path, link):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
    config = transformers.LlamaConfig(num_hidden_layers=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    def outcome(rules, folder):
        torch.manual_seed(0)
        with ckconf.loading(rules):
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float64)
            assert bool(away(model)) == bool(rules)
            found = [model.generate(batch()[:, :4], max_new_tokens=4, do_sample=False)]
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        ckconf.apply(model, rules)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(2):
            model(batch(), labels=batch(), use_cache=False).loss.backward()
            optimizer.step()
            average.update_parameters(model)
        with torch.no_grad():
            found.append(average(batch()).logits)
        model.merge_and_unload().save_pretrained(folder)
        return [*found, *transformers.AutoModelForCausalLM.from_pretrained(folder).parameters()]

    assert_equal(outcome("offload_weights", tmp_path / "ours"), outcome(None, tmp_path / "plain"))
