import copy
import os
import subprocess
import sys
import types

import pytest
import torch

import ckconf
from benchmarks.harness import assert_same
from tests import zoo

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from ckconf.integrations.transformers import PolicyCallback  # noqa: E402
from tests.integrations.peaks import peak_of  # noqa: E402


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def rows(*lengths, vocabulary=zoo.VOCAB):
    generator = torch.Generator().manual_seed(0)
    tokens = [
        torch.randint(4, vocabulary, (length,), generator=generator) for length in lengths for _ in range(2)
    ]
    return [{"input_ids": row, "labels": row} for row in tokens]


def trainer_for(model, folder, callbacks=(), data=None, **settings):
    defaults = {"logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1, "learning_rate": 1e-3}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    return InOrder(model, arguments, train_dataset=data or rows(16, 16, 16, 16), callbacks=list(callbacks))


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def limited(**validate):
    return {"defaults": ["full"], "validate": validate}


def step_on(length):
    return ckconf.Step(zoo.text(length), zoo.own_loss, torch.optim.AdamW)


def budget_for(length, share=1.05):
    peak = ckconf.estimate(zoo.build("llama").model, step_on(length), "full").peak_bytes
    return limited(budget=f"{int(share * peak)} B")


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        pytest.param("lora", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", {"gradient_accumulation_steps": 2, "bf16": True}, marks=pytest.mark.slow),
    ],
)
def test_training_is_unchanged_by_a_policy_that_names_the_plain_models_layers(name, settings, tmp_path):
    policy = {"rules": {"blocks": {"match": {"name": r"(model\.layers|transformer\.h)\.\d+"}}}}
    callback = PolicyCallback(policy | {"validate": {"budget": "1GiB"}})
    plain, model = zoo.build(name).model, zoo.build(name).model
    data = rows(32, 64, 32, 64)
    expected = losses(trainer_for(plain, tmp_path, data=data, **settings))
    assert losses(trainer_for(model, tmp_path, [callback], data, **settings)) == expected
    assert_same(model.state_dict(), plain.state_dict())
    assert "4 regions" in str(callback.handle)
    assert "No region has run" not in str(callback.handle)
    assert not model._forward_pre_hooks


@pytest.mark.slow
def test_a_larger_batch_is_validated_before_it_runs(tmp_path):
    model = zoo.build("llama").model
    trainer = trainer_for(model, tmp_path, [PolicyCallback(budget_for(32))], rows(16, 32, 8, 128))
    with pytest.raises(ckconf.BudgetError, match="over the budget"):
        trainer.train()
    assert trainer.state.global_step == 3
    assert "forward" not in vars(model.model.layers[0])
    assert not model._forward_pre_hooks


@pytest.mark.slow
def test_a_worst_case_step_is_validated_before_training(tmp_path):
    trainer = trainer_for(
        zoo.build("llama").model, tmp_path, [PolicyCallback(budget_for(32), step=step_on(128))]
    )
    with pytest.raises(ckconf.BudgetError):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.slow
def test_the_trainers_own_optimizer_is_counted(tmp_path):
    def train_with(optimizer):
        callbacks = [PolicyCallback(budget_for(8, share=0.8))]
        trainer_for(zoo.build("llama").model, tmp_path, callbacks, rows(8), optim=optimizer).train()

    train_with("sgd")
    with pytest.raises(ckconf.BudgetError):
        train_with("adamw_torch")


@pytest.mark.slow
@pytest.mark.parametrize("calls_the_inner_model", [False, True])
def test_the_trainers_own_loss_is_what_is_estimated(tmp_path, calls_the_inner_model):
    def compute_loss(model, inputs, **_):
        if calls_the_inner_model:
            hidden = model.model(input_ids=inputs["input_ids"]).last_hidden_state
            return model.lm_head(hidden).repeat(1, 1, 200).exp().mean()
        return sum(model(**inputs).loss for _ in range(12))

    trainer = trainer_for(zoo.build("llama").model, tmp_path, [PolicyCallback(budget_for(32))], rows(32))
    trainer.compute_loss = compute_loss
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        trainer.train()
    assert trainer.state.global_step == 0 and trainer.compute_loss is compute_loss


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
def test_a_policy_outlasts_the_kernels_that_transformers_sets_between_steps(tmp_path):
    model, calls = zoo.build("llama").model, []
    first, second = (layer.mlp for layer in model.model.layers[:2])

    def kernel(module, hidden):
        calls.append(1)
        return type(module).forward(module, hidden)

    class Kernelize(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            calls.clear()
            vars(first).pop("forward")
            vars(second).update(forward=types.MethodType(kernel, second), _kernel_repo="acme/mlp")

    callbacks = [PolicyCallback({"rules": {"mlp": {"match": {"role": "mlp"}}}}), Kernelize()]
    trainer_for(model, tmp_path, callbacks, rows(32, 32)).train()
    assert len(calls) == 2


@pytest.mark.slow
def test_the_measured_peak_catches_what_no_estimate_sees(tmp_path):
    class Wasteful(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            torch.ones(2**22)

    callbacks = [PolicyCallback(budget_for(32)), Wasteful()]
    trainer = trainer_for(zoo.build("llama").model, tmp_path, callbacks, rows(*[32] * 9))
    with pytest.raises(ckconf.BudgetError, match="measured peak"):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
def test_the_trainers_own_checkpointing_gives_way_with_one_line(tmp_path, capsys):
    model, calls = zoo.build("llama").model, []
    trainer = trainer_for(
        model, tmp_path, [PolicyCallback("full")], rows(32, 32), activation_checkpointing=True
    )

    def count_in_second_step(*_):
        calls.extend([1] * trainer.state.global_step)

    model.model.layers[0].input_layernorm.register_forward_pre_hook(count_in_second_step)
    trainer.train()
    assert len(calls) == 2
    assert capsys.readouterr().err.count("own checkpointing") == 1


@pytest.mark.slow
def test_saving_loading_and_resuming_are_unaffected(tmp_path):
    def run(folder, callbacks, **options):
        model = zoo.build("gpt2").model
        trainer_for(model, tmp_path / folder, callbacks, save_strategy="steps", save_steps=2).train(**options)
        return model

    plain = run("plain", [])
    run("first", [PolicyCallback(limited(budget="1GiB"))]).save_pretrained(tmp_path / "saved")
    resumed = run(
        "second", [PolicyCallback("selective")], resume_from_checkpoint=str(tmp_path / "first/checkpoint-2")
    )
    assert_same(resumed.state_dict(), plain.state_dict())
    assert_same(type(plain).from_pretrained(tmp_path / "saved").state_dict(), plain.state_dict())


@pytest.mark.slow
def test_a_copy_taken_during_training_is_measured_but_not_estimated(tmp_path):
    class Copier(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **context):
            self.loss = copy.deepcopy(model)(**zoo.text(128)).loss

    copier = Copier()
    trainer = trainer_for(
        zoo.build("llama").model, tmp_path, [PolicyCallback(budget_for(32)), copier], rows(32)
    )
    with pytest.raises(ckconf.BudgetError, match=r"measured peak.*between steps"):
        trainer.train()
    assert copier.loss.requires_grad


@pytest.mark.slow
def test_a_compiled_model_is_validated_too(tmp_path):
    callbacks = [PolicyCallback(budget_for(32))]
    data = rows(32, 32, 128)
    trainer = trainer_for(
        zoo.build("llama", layers=1).model, tmp_path, callbacks, data, torch_compile_backend="eager"
    )
    with pytest.raises(ckconf.BudgetError):
        trainer.train()
    assert trainer.state.global_step == 2


UNDER_DDP = """
import sys
from tests.integrations.test_transformers import *

callback = PolicyCallback(limited(budget="1GiB"))
data = rows(16, 16, 32, 32)
expected, found = (
    losses(trainer_for(zoo.build("llama").model, sys.argv[1], callbacks, data, ddp_backend="gloo"))
    for callbacks in ([], [callback])
)
assert torch.distributed.get_world_size() == 2
assert len(found) == 2 and found == expected
assert "No region has run" not in str(callback.handle)
"""


@pytest.mark.slow
def test_under_ddp(tmp_path, request):
    (tmp_path / "run.py").write_text(UNDER_DDP)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    subprocess.run(
        [*launch, "--nproc-per-node=2", tmp_path / "run.py", tmp_path],
        env=environment,
        check=True,
        timeout=300,
    )


@pytest.mark.slow
def test_distilgpt2_with_lora_gives_the_same_losses_at_a_lower_peak(tmp_path):
    peft = pytest.importorskip("peft")

    def run(callbacks):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True))
        trainer = trainer_for(model, tmp_path, callbacks, rows(48, 48, 48, vocabulary=5000))
        return peak_of(lambda: losses(trainer))

    (expected, plain_peak), (found, peak) = run([]), run([PolicyCallback("full")])
    print(f"peak above the weights: {plain_peak} bytes plain, {peak} with the policy")
    assert found == expected
    assert peak < 0.8 * plain_peak
