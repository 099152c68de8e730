import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ckconf
from benchmarks.harness import assert_same
from tests import zoo
from tests.integrations.peaks import peak_of

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")

from ckconf.integrations.lightning import PolicyCallback  # noqa: E402


class Task(lightning.LightningModule):
    def __init__(self, name, **options):
        super().__init__()
        self.model, _, self.loss = zoo.build(name, **options)
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.model, batch)
        self.log("loss", loss, on_epoch=True, batch_size=2)
        self.losses.append(loss.item())
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class Classifier(Task):
    def __init__(self):
        super().__init__("gpt")
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=zoo.VOCAB)

    def training_step(self, batch):
        logits, labels = self.model(batch).flatten(0, 1), batch.flatten()
        self.accuracy(logits, labels)
        self.log_dict({"accuracy": self.accuracy})
        return F.cross_entropy(logits, labels)


class Manual(Task):
    def __init__(self):
        super().__init__("gpt")
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(self.model, batch))
        self.optimizers().step()


def tokens(*lengths):
    return [torch.randint(zoo.VOCAB, (2, n), generator=torch.Generator().manual_seed(n)) for n in lengths]


def fit(task, batches, *callbacks, **settings):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **quiet, **settings
    )
    torch.manual_seed(1)
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
    return trainer


def limited(**validate):
    return {"defaults": ["full"], "validate": validate}


def step_on(length):
    return ckconf.Step(tokens(length)[0], lambda task, batch: task.loss(task.model, batch), torch.optim.AdamW)


def budget_for(length):
    return limited(budget=f"{ckconf.estimate(Task('gpt'), step_on(length), 'full').peak_bytes} B")


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}])
def test_training_and_logging_are_unchanged(settings):
    plain, task, batches = Task("gpt"), Task("gpt"), tokens(32, 64, 32, 64)
    callback = PolicyCallback(limited(budget="1GiB", tolerance="10%"))
    expected = fit(plain, batches, **settings).callback_metrics
    assert fit(task, batches, callback, **settings).callback_metrics == expected
    assert task.losses == plain.losses
    assert_same(task.state_dict(), plain.state_dict())
    assert "model.layers.{0-3}" in str(callback.handle)


class Prepared(Task):
    def on_train_batch_start(self, batch, batch_idx):
        self.weight = 1 / (batch_idx + 1)

    def on_validation_batch_start(self, batch, batch_idx):
        self.length = batch.shape[1]

    def training_step(self, *args):
        return self.weight * super().training_step(*args)["loss"]

    def validation_step(self, batch, batch_idx, **options):
        self.model(batch[:, : self.length])


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
def test_a_step_is_estimated_after_the_modules_own_hook_and_with_lightnings_arguments():
    plain, task = Prepared("gpt"), Prepared("gpt")
    for each in plain, task:
        each.val_dataloader = lambda: torch.utils.data.DataLoader(tokens(16), batch_size=None)
    fit(plain, tokens(32, 32))
    trainer = fit(task, tokens(32, 32), PolicyCallback(limited(budget="1GiB")))
    assert_same(task.state_dict(), plain.state_dict())
    assert not {"on_train_batch_start", "validation_step"} & vars(trainer.strategy).keys()


@pytest.mark.slow
def test_a_metric_counts_only_real_batches():
    plain, task = Classifier(), Classifier()
    fit(plain, tokens(32, 64))
    fit(task, tokens(32, 64), PolicyCallback(limited(budget="1GiB")))
    assert_same(task.accuracy.metric_state, plain.accuracy.metric_state)


@pytest.mark.slow
def test_a_larger_batch_is_validated_before_it_runs():
    task = Task("gpt")
    with pytest.raises(ckconf.BudgetError, match="over the budget"):
        fit(task, tokens(16, 32, 8, 256), PolicyCallback(budget_for(32)))
    assert len(task.losses) == 3
    assert "forward" not in vars(task.model.layers[0])


@pytest.mark.slow
def test_validation_that_is_over_the_budget_stops_the_run_before_its_first_step():
    class Validated(Task):
        def validation_step(self, batch, batch_idx):
            self.log("error", self.loss(self.model, batch))

        def val_dataloader(self):
            return torch.utils.data.DataLoader([tokens(128)[0].repeat(16, 1)], batch_size=None)

    task = Validated("gpt")
    with pytest.raises(ckconf.BudgetError, match=r"estimated peak.*gradients off"):
        fit(task, tokens(16), PolicyCallback(budget_for(32)))
    assert task.losses == []


@pytest.mark.slow
def test_a_worst_case_step_is_validated_before_training():
    task = Task("gpt")
    with pytest.raises(ckconf.BudgetError):
        fit(task, tokens(16), PolicyCallback(budget_for(32), step=step_on(256)))
    assert task.losses == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_skipped_batch_and_a_missing_optimizer_are_no_obstacle():
    class Choosy(Task):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 0 else super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return None

    task = Choosy("gpt")
    with pytest.raises(ckconf.BudgetError):
        fit(task, tokens(256, 16, 256), PolicyCallback(budget_for(32)))
    assert len(task.losses) == 1


def test_no_policy_leaves_the_one_on_the_model():
    task = Task("gpt")
    handle = ckconf.apply(task, "full")
    ckconf.apply(task, None).remove()
    fit(task, tokens(16), PolicyCallback(None))
    assert "no longer" not in str(handle) and "No region has run" not in str(handle)


def test_manual_optimization_says_that_limits_need_a_step():
    with (
        pytest.warns(ckconf.CkconfWarning, match=r"unchecked: validate\.budget.*step="),
        pytest.raises(ckconf.BudgetError, match="measured peak"),
    ):
        fit(Manual(), tokens(16), PolicyCallback(limited(budget="1KiB")))


@pytest.mark.slow
def test_a_region_that_never_ran_is_reported_at_the_end():
    task = Task("gpt")
    task.spare = zoo.Block(32, 0.0)
    with pytest.warns(ckconf.CkconfWarning, match="spare never ran"):
        fit(task, tokens(32), PolicyCallback("full"))


def test_a_faulty_policy_is_refused_before_there_is_a_trainer():
    with pytest.raises(ckconf.PolicyError):
        PolicyCallback("ful")


@pytest.mark.slow
def test_a_resnet_gives_the_same_losses_at_a_lower_peak():
    batches = [(torch.randn(4, 3, 96, 96), torch.randint(10, (4,))) for _ in range(3)]
    plain, task = Task("resnet50"), Task("resnet50")
    _, plain_peak = peak_of(lambda: fit(plain, batches))
    _, peak = peak_of(lambda: fit(task, batches, PolicyCallback("full")))
    print(f"peak above the weights: {plain_peak} bytes plain, {peak} with the policy")
    assert task.losses == plain.losses
    assert_same(task.state_dict(), plain.state_dict())
    assert peak < 0.9 * plain_peak


class WithOutputs(lightning.LightningModule):
    def __init__(self, copies):
        super().__init__()
        self.layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 1, 8, 0.0), 2)
        self.head, self.copies = torch.nn.Linear(8, 2048), copies

    def training_step(self, batch):
        logits = self.head(self.layers(batch)).flatten(0, 1)
        loss = F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
        return {"loss": loss, "logits": logits.detach(), "more": logits.detach().repeat(self.copies, 1)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("copies", "accumulate"), [(0, 1), (4, 1), (4, 2)])
def test_what_training_step_returns_is_held_as_lightning_holds_it(copies, accumulate):
    def train(*callbacks):
        fit(WithOutputs(copies), [torch.ones(16, 16, 8)] * 4, *callbacks, accumulate_grad_batches=accumulate)

    truth = peak_of(train)[1]
    train(PolicyCallback(limited(budget=f"{int(1.05 * truth)}B")))
    with pytest.raises(ckconf.BudgetError, match="estimated peak"):
        train(PolicyCallback(limited(budget=f"{int(0.95 * truth)}B")))


class Sampling(Task):
    """Takes many samples of each example, except from the first validation loader."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.model(batch.repeat(1 + 500 * dataloader_idx, 1))

    def test_step(self, batch, batch_idx):
        self.model(batch.repeat(500, 1))

    predict_step = test_step


@pytest.mark.parametrize("then", ["test", "predict", "validate"])
def test_an_estimate_of_validation_covers_no_other_method_or_loader(then):
    task, loader = Sampling("gpt"), torch.utils.data.DataLoader(tokens(32), batch_size=None)
    task.val_dataloader = lambda: loader
    trainer = fit(task, tokens(32), PolicyCallback(budget_for(128)))
    with pytest.raises(ckconf.BudgetError, match="estimated"):
        getattr(trainer, then)(task, [loader, loader] if then == "validate" else loader)


class Tokenizing(Task):
    def training_step(self, batch, batch_idx):
        rows = [[*row.encode()] if isinstance(row, str) else [*map(int, row)] for row in batch]
        return super().training_step(torch.tensor(rows) % zoo.VOCAB, batch_idx)


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch_of",
    [lambda n: np.ones((2, n), int), lambda n: ["a" * n] * 2, lambda n: [[1] * n] * 2],
    ids=["array", "texts", "lists"],
)
def test_a_larger_batch_without_tensors_is_validated_before_it_runs(batch_of):
    task = Tokenizing("gpt")
    task.on_before_batch_transfer = lambda length, _: batch_of(length)
    with pytest.raises(ckconf.BudgetError, match="over the budget"):
        fit(task, [32, 16, 256], PolicyCallback(budget_for(32)))
    assert len(task.losses) == 2


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_tokens_may_be_unsigned(dtype):
    class Widening(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.long(), batch_idx)

    plain, task, batches = Widening("gpt"), Widening("gpt"), [each.to(dtype) for each in tokens(16, 16)]
    fit(plain, batches)
    fit(task, batches, PolicyCallback(limited(budget="1GiB")))
    assert task.losses == plain.losses
