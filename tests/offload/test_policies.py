"""Offloading through `ckconf.apply`, on a real transformer."""

import pytest
import torch

import ckconf
from benchmarks import measuring, models, recipes
from ckconf.runtime.offload import host, offloaded_bytes
from tests.offload.harness import all_equal, files, gradients, watch
from tests.offload.stand_ins import StandInLink

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

MODES = ["none", "full", "selective", "reentrant"]


def small_llama(layers=4):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=88,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=64,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    return models.Workload(
        model, models.token_batch(2, 64, 64), models.language_loss, list(model.model.layers)
    )


def on_blocks(**keys):
    return {"rules": {"blocks": {"match": {"role": "block"}, **keys}}}


def loss_of(workload):
    return workload.loss(workload.model, workload.batch)


def step_gradients(workload):
    workload.model.zero_grad()
    loss = loss_of(workload)
    loss.backward(retain_graph=True)
    loss.backward()
    return [parameter.grad for parameter in workload.model.parameters()]


@pytest.mark.parametrize(
    "keys",
    [*({"mode": mode} for mode in MODES), {"group": 2}, {"mode": "selective", "drop_output": True}],
    ids=str,
)
@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_every_mode_is_exact_over_two_backwards(tmp_path, monkeypatch, keys, offload):
    if offload == "cpu":
        link = StandInLink()
        monkeypatch.setattr(host, "link_for", lambda device: link)
    expected, workload = step_gradients(small_llama()), small_llama()
    ckconf.apply(workload.model, on_blocks(offload=offload, **keys), offload_dir=tmp_path)
    for _ in range(3):
        with offloaded_bytes() as account:
            assert all_equal(step_gradients(workload), expected)
        assert account.peak[offload] > account.held[offload] == 0
    assert files(tmp_path) == []


@pytest.mark.parametrize(("policy", "inputs_left"), [("full", 6), ("disk", 1)])
def test_disk_leaves_one_block_s_input_in_memory_after_forward(policy, inputs_left):
    workload, inputs = recipes.policy(policy)(small_llama(layers=6)), []
    measuring.warm_up(workload)
    for block in workload.blocks:
        block.register_forward_pre_hook(lambda block, args: inputs.append(watch(args[0])))
    loss = loss_of(workload)
    assert sum(memory() is not None for memory in inputs) == inputs_left
    loss.backward()


@pytest.mark.parametrize("mode", MODES)
def test_parameters_stay_where_they_are(tmp_path, mode):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    rule = {"match": {"type": "Linear"}, "mode": mode, "offload": "disk"}
    ckconf.apply(model, {"rules": {"layers": rule}}, offload_dir=tmp_path)
    x = torch.randn(4, 256, requires_grad=True)
    with offloaded_bytes() as account:
        model(x).sum().backward()
    assert account.sent["disk"] == 3 * x.nbytes


@pytest.mark.parametrize("mode", MODES)
def test_a_forward_with_no_backward_leaves_no_file(tmp_path, no_cycle_collector, mode):
    workload = small_llama()
    ckconf.apply(workload.model, on_blocks(mode=mode, offload="disk"), offload_dir=tmp_path)
    loss = loss_of(workload)
    assert files(tmp_path)
    del loss
    assert files(tmp_path) == []


def test_an_unwritable_directory_is_an_error_that_names_it(tmp_path):
    workload = small_llama()
    (tmp_path / "taken").touch()
    with pytest.raises(ckconf.CkconfError, match="taken"):
        ckconf.apply(workload.model, "disk", offload_dir=tmp_path / "taken")
        loss_of(workload)


def test_a_change_in_place_after_saving_is_refused_as_autograd_would(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Sigmoid())
    rule = {"match": {"type": "Sigmoid"}, "mode": "none", "offload": "disk"}
    ckconf.apply(model, {"rules": {"gate": rule}}, offload_dir=tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(model, model(torch.randn(64, 32)).add_(1).sum())


@pytest.mark.parametrize("match", [{"role": "block"}, {"type": "LlamaModel"}], ids=str)
def test_the_estimate_follows_offloading(match):
    workload = small_llama()
    policy = {"rules": {"main": {"match": match, "mode": "none", "offload": "disk"}}}
    estimate = ckconf.estimate(workload.model, ckconf.Step(workload.batch, workload.loss), policy)
    measuring.warm_up(recipes.policy(policy)(workload))
    with offloaded_bytes() as account:
        measured = measuring.step_memory(workload)
    assert estimate.peak_bytes - estimate.resident_bytes == pytest.approx(measured, rel=0.01)
    assert estimate.disk_bytes == account.peak["disk"]


@pytest.mark.slow
@pytest.mark.parametrize("match", [{"role": "block"}, {"type": "LlamaModel"}], ids=str)
def test_disk_alone_takes_sixty_percent_off_the_benchmark_s_llama_and_recomputes_nothing(match):
    plain = models.build("llama")
    rule = {"match": match, "mode": "none", "offload": "disk"}
    offloaded = recipes.policy({"rules": {"main": rule}})(recipes.twin(plain))
    assert measuring.step_work(offloaded) == measuring.step_work(plain)
    assert measuring.step_memory(offloaded) <= 0.4 * measuring.step_memory(plain)


class MaskedBlock(torch.nn.Linear):
    def forward(self, x, mask):
        return x + torch.tanh(super().forward(x[mask])).mean(0)


def test_the_estimate_knows_the_values_of_a_mask_that_comes_back_from_disk():
    def loss(blocks, batch):
        x, lengths = batch
        for depth, block in enumerate(blocks, 1):
            x = block(x, torch.arange(x.shape[1]) < lengths[:, None] // depth)
        return x.square().mean()

    torch.manual_seed(0)
    blocks = torch.nn.ModuleList(MaskedBlock(8, 8) for _ in range(4))
    step = ckconf.Step((torch.randn(16, 1024, 8), torch.randint(256, 1024, (16,))), loss)
    policy = {"rules": {"blocks": {"match": {"type": "MaskedBlock"}, "offload": "disk"}}}
    measured = ckconf.measure(blocks, step, policy).peak_bytes
    assert ckconf.estimate(blocks, step, policy).peak_bytes == pytest.approx(measured, rel=0.01)
