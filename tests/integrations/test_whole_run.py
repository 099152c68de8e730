"""The limits hold for all that a trainer does. Each budget lies between two peaks from torch's profiler."""

import subprocess
import sys

import pytest
import torch

import ckconf
from tests import zoo
from tests.cli.conftest import REPOSITORY
from tests.integrations.peaks import peak_of

transformers = pytest.importorskip("transformers")

from ckconf.integrations.evaluation import longest_evaluation  # noqa: E402
from ckconf.integrations.transformers import PolicyCallback  # noqa: E402
from tests.integrations.test_transformers import limited, rows, trainer_for  # noqa: E402


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1, "vocab_size": zoo.VOCAB}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes))


class AfterEachStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, model, **context):
        self.action(model)


def stopped_between(light, heavy):
    """Trains `heavy` within a budget that `light` is well within. Gives the error, and the steps taken."""
    low, high = (
        peak_of(lambda make=make: make([PolicyCallback("full")]).train())[1] for make in (light, heavy)
    )
    assert high > 1.5 * low
    limits = limited(budget=f"{(low + high) // 2}B")
    light([PolicyCallback(limits)]).train()
    trainer = heavy([PolicyCallback(limits)])
    with pytest.raises(ckconf.BudgetError) as caught:
        trainer.train()
    return str(caught.value), trainer.state.global_step


@pytest.mark.slow
@pytest.mark.parametrize("key", ["attention_mask", "position_ids"])
def test_a_batch_that_needs_a_mask_is_estimated_though_it_is_no_larger(tmp_path, key):
    places = torch.arange(1024)
    plain, masked = {"attention_mask": (places >= 0, places < 900), "position_ids": (places, places % 512)}[
        key
    ]

    def trainer(last):
        data = [
            row | {key: each.long()} for row, each in zip(rows(1024, 1024), [plain] * 3 + [last], strict=True)
        ]
        return lambda callbacks: trainer_for(llama(), tmp_path, callbacks, data)

    error, steps = stopped_between(trainer(plain), trainer(masked))
    assert "estimated peak" in error and steps == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "steps_taken"), [(list, 0), (torch.utils.data.StackDataset, 2)])
def test_evaluation_is_estimated_before_it_runs_and_before_training_if_it_can_be(tmp_path, kind, steps_taken):
    def trainer(length, callbacks):
        made, data = trainer_for(llama(), tmp_path, callbacks, rows(64, 64)), rows(*[16] * 4, *[length] * 4)
        columns = {key: [row[key] for row in data] for key in data[0]}
        made.eval_dataset, made.args.eval_strategy = data if kind is list else kind(**columns), "epoch"
        return made

    error, steps = stopped_between(lambda each: trainer(16, each), lambda each: trainer(256, each))
    assert "estimated peak" in error and "gradients off" in error and steps == steps_taken


@pytest.mark.slow
def test_generation_is_estimated_before_it_runs(tmp_path):
    def trainer(count, callbacks):
        prompts = torch.ones(count, 32, dtype=torch.long)
        sample = AfterEachStep(lambda model: model.generate(prompts, max_new_tokens=2, use_cache=True))
        return trainer_for(llama(), tmp_path, [*callbacks, sample], rows(64, 64))

    error, steps = stopped_between(lambda each: trainer(1, each), lambda each: trainer(128, each))
    assert "estimated peak" in error and steps == 1


@pytest.mark.slow
def test_a_late_peak_that_no_estimate_sees_is_measured(tmp_path):
    def trainer(size, callbacks):
        sizes = iter([1] * 10 + [size, 1])
        waste = AfterEachStep(lambda model: torch.ones(next(sizes)))
        return trainer_for(llama(), tmp_path, [*callbacks, waste], rows(*[16] * 12))

    error, steps = stopped_between(lambda each: trainer(1, each), lambda each: trainer(2**20, each))
    assert "measured peak" in error and steps == 11


@pytest.mark.slow
def test_what_the_script_keeps_from_step_to_step_adds_up(tmp_path):
    def trainer(size, callbacks):
        kept = []
        leak = AfterEachStep(lambda model: kept.append(torch.ones(size)))
        return trainer_for(llama(), tmp_path, [*callbacks, leak], rows(*[16] * 12))

    error, steps = stopped_between(lambda each: trainer(1, each), lambda each: trainer(2**18, each))
    assert "measured peak" in error and steps in (6, 7)


@pytest.mark.slow
def test_the_baseline_has_the_scripts_own_checkpointing(tmp_path):
    def train(*callbacks, own):
        trainer_for(llama(), tmp_path, callbacks, rows(256), activation_checkpointing=own).train()

    policy = {"defaults": ["selective"], "validate": {"min_saving": "10%"}}
    assert peak_of(lambda: train(own=True))[1] < peak_of(lambda: train(PolicyCallback(policy), own=False))[1]
    with pytest.raises(ckconf.BudgetError, match=r"min_saving.*without ckconf"):
        train(PolicyCallback(policy), own=True)


@pytest.mark.slow
def test_far_from_the_limit_only_the_first_batch_is_traced_and_the_script_may_profile(tmp_path, monkeypatch):
    from ckconf.supervision import forecaster

    traces = []
    monkeypatch.setattr(forecaster, "estimate", lambda *a, **k: traces.append(1) or ckconf.estimate(*a, **k))
    profile = AfterEachStep(lambda model: peak_of(lambda: torch.ones(8)))
    trainer_for(
        llama(), tmp_path, [PolicyCallback(limited(budget="1GiB")), profile], rows(8, 16, 24, 32)
    ).train()
    assert len(traces) == 2  # with the policy, and without


def test_stretches_record_no_label_that_could_end_in_the_next():
    from ckconf._torch.profiler import cpu_allocator_events

    with cpu_allocator_events(labels=False) as events, torch.profiler.record_function("step"):
        torch.ones(8)
    assert [(event.label, event.nbytes) for event in events] == [(None, 32), (None, -32)]


def test_host_memory_is_held_to_its_limit():
    tokens = torch.ones(64, 128, dtype=torch.long)
    step = ckconf.Step({"input_ids": tokens, "labels": tokens, "use_cache": False}, zoo.own_loss)
    inputs = 3 * tokens.numel() * 16 * 4  # of the three blocks

    def validate(nbytes):
        policy = {"defaults": ["full", "offload"], "validate": {"host": f"{nbytes}B"}}
        return ckconf.memory.validate(llama(), step, policy, target="t4")

    validate(3 * inputs)
    with pytest.raises(ckconf.BudgetError, match=r"validate\.host"):
        validate(inputs // 4)


@pytest.mark.cuda
def test_a_gpus_peak_counter_is_read_and_left_alone(tmp_path):
    def train(*callbacks):
        torch.cuda.reset_peak_memory_stats()
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_strategy="no", disable_tqdm=True
        )
        arguments._n_gpu = 1
        sizes = iter([2**28, 1, 1, 1])
        waste = AfterEachStep(lambda model: torch.empty(next(sizes), device="cuda"))
        transformers.Trainer(
            llama(), arguments, train_dataset=rows(*[16] * 16), callbacks=[*callbacks, waste]
        ).train()
        return torch.cuda.max_memory_allocated()

    peak = train()
    assert train(PolicyCallback(limited(budget=f"{2 * peak}B"))) == pytest.approx(peak, rel=0.01)
    with pytest.raises(ckconf.BudgetError, match=r"measured peak.*between steps"):
        train(PolicyCallback(limited(budget=f"{peak - 2**29}B")))


@pytest.mark.cuda
@pytest.mark.slow
def test_near_the_edge_a_run_is_refused_or_completes(stub):
    pytest.importorskip("lightning")
    code = "from benchmarks.whole_run import *; import_once(['lightning']); "
    code += "print(*(each['outcome'] for each in sweep('lightning', 'full', 3)))"
    done = subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True)
    assert set(done.stdout.split()[-3:]) == {"completed", "refused"}, done.stdout + done.stderr


@pytest.mark.slow
def test_a_trainer_that_finds_its_batch_size_finds_one_within_the_budget(tmp_path):
    def trainer(size, *callbacks):
        made = trainer_for(llama(), tmp_path, callbacks, rows(*[128] * 4))
        made.args.per_device_train_batch_size = made._train_batch_size = size
        made.args.auto_find_batch_size = True
        return made

    model = llama()
    tokens = torch.ones(3, 128, dtype=torch.long)
    step = ckconf.Step({"input_ids": tokens, "labels": tokens}, zoo.own_loss, torch.optim.AdamW)
    budget = int(0.9 * ckconf.measure(model, step, "full").peak_bytes)
    (found := trainer(3, PolicyCallback(limited(budget=f"{budget}B")))).train()
    assert found._train_batch_size == 2
    with pytest.raises(ckconf.BudgetError, match="over the budget"):
        trainer(1, PolicyCallback(limited(budget="1KiB"))).train()


@pytest.mark.slow
@pytest.mark.parametrize("trains_first", [False, True])
def test_evaluation_outside_training_is_held_to_the_limits(tmp_path, trains_first):
    trainer = trainer_for(llama(), tmp_path, [PolicyCallback(limited(budget="2MiB"))], rows(16))
    if trains_first:
        trainer.train()
    trainer.evaluate(rows(16))
    assert ckconf.runtime.regions(trainer.model)
    with pytest.raises(ckconf.BudgetError, match=r"estimated peak.*gradients off"):
        trainer.predict(rows(*[1024] * 4))


def assert_estimated_within_a_tenth(model, evaluate):
    truth = sum(each.nbytes for each in model.parameters()) + peak_of(evaluate)[1]
    evaluate(PolicyCallback(limited(budget=f"{int(1.1 * truth)}B")))
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        evaluate(PolicyCallback(limited(budget=f"{int(0.9 * truth)}B")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reduces"),
    [
        ({}, False),
        ({}, True),
        ({"eval_do_concat_batches": False}, False),
        ({"batch_eval_metrics": True}, False),
        ({"include_for_metrics": ["inputs"]}, True),
    ],
)
def test_the_predictions_that_a_trainer_keeps_are_estimated(tmp_path, settings, reduces):
    model, data = llama(), rows(*[64] * 48)

    def evaluate(*callbacks):
        trainer = trainer_for(model, tmp_path, callbacks)
        vars(trainer.args).update(settings)
        trainer.compute_metrics = lambda *args, **kwargs: {}
        trainer.preprocess_logits_for_metrics = (lambda logits, _: logits.argmax(-1)) if reduces else None
        trainer.evaluate(data)

    assert_estimated_within_a_tenth(model, evaluate)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "has_metrics"), [(2, True), (2, False), (3 * 32 * 32, True)])
def test_the_inputs_that_a_trainer_keeps_are_estimated(tmp_path, classes, has_metrics):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=16, num_labels=classes, **sizes)
    )
    data = [{"pixel_values": torch.zeros(3, 32, 32), "labels": 0}] * 256

    def evaluate(*callbacks):
        trainer = trainer_for(model, tmp_path, callbacks, include_for_metrics=["inputs"])
        trainer.compute_metrics = (lambda _: {}) if has_metrics else None
        trainer.evaluate(data)

    assert_estimated_within_a_tenth(model, evaluate)


@pytest.mark.slow
def test_outputs_that_a_trainer_holds_through_backward_are_estimated(tmp_path):
    def train(*callbacks):
        def training_step(model, inputs, *args):
            loss, _outputs = trainer.compute_loss(model, inputs, return_outputs=True)
            loss.backward()
            return loss.detach()

        trainer = trainer_for(model, tmp_path, callbacks, rows(128, 128))
        trainer.training_step = training_step
        trainer.train()

    model = llama()
    model.resize_token_embeddings(4096, mean_resizing=False)
    truth = peak_of(lambda: train(PolicyCallback("full")))[1]
    train(PolicyCallback(limited(budget=f"{int(1.1 * truth)}B")))
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        train(PolicyCallback(limited(budget=f"{int(0.9 * truth)}B")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        ([128] * 9, {"per_device_eval_batch_size": 8}),
        ([256] * 4 + [32] * 28, {"eval_do_concat_batches": False}),
        ([32] * 16 + [256] * 4, {"eval_accumulation_steps": 4}),
        ([32] * 16 + [128] * 4, {}),
        ([128] * 4 + [32] * 16, {}),
    ],
)
def test_predictions_of_unequal_batches_are_estimated_as_they_are(tmp_path, lengths, settings):
    def train(*callbacks):
        trainer = trainer_for(llama(), tmp_path, callbacks, rows(16, 16))
        vars(trainer.args).update({"per_device_eval_batch_size": 4, "eval_strategy": "epoch"} | settings)
        trainer.eval_dataset, trainer.compute_metrics = rows(*lengths), lambda _: {}
        trainer.train()

    truth = peak_of(train)[1]
    train(PolicyCallback(limited(budget=f"{int(1.1 * truth)}B")))
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        train(PolicyCallback(limited(budget=f"{int(0.85 * truth)}B")))


def test_a_trainer_with_its_own_evaluation_loader_is_not_held_to_the_whole_data_set(tmp_path):
    trainer = trainer_for(llama(), tmp_path, [], rows(16, 16))
    trainer.eval_dataset, trainer.args.eval_strategy = rows(*[16] * 8), "epoch"
    trainer._set_signature_columns_if_needed()
    assert longest_evaluation(trainer)
    trainer.get_eval_dataloader = lambda data=None: []
    assert longest_evaluation(trainer) is None


def test_the_foreseen_evaluation_is_no_larger_than_the_real_one(tmp_path):
    trainer = trainer_for(llama(), tmp_path, [], rows(16, 16), dataloader_drop_last=True)
    trainer.eval_dataset, trainer.args.eval_strategy = rows(*[16] * 4, 64), "epoch"
    trainer._set_signature_columns_if_needed()
    trainer.compute_metrics = lambda predictions: {}
    step = longest_evaluation(trainer)
    assert step.batch[0]["input_ids"].shape == next(iter(trainer.get_eval_dataloader()))["input_ids"].shape
    trainer.model.config.output_hidden_states = True  # which `train` may have been told to ignore
    assert len(step.loss(trainer.model, step.batch)[0]) == 1
    trainer.evaluate = lambda: {}
    assert longest_evaluation(trainer) is None
