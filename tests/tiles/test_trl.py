"""TRL's trainers, which chunk their own losses, and its functions on logits."""

import copy

import pytest
import torch

from tests import zoo
from tests.tiles.support import VOCAB, Tiny, Watch, assert_same, chunked, outcome, tokens, with_policy
from tests.tiles.test_models import small_tiles

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TEXTS = [" ".join(f"w{(7 * row + 3 * place) % 90}" for place in range(9 + row)) for row in range(4)]
JOBS = {
    "SFT": ({"text": TEXTS}, {}, {}),
    "DPO": ({"prompt": TEXTS, "chosen": [" w1 w2 w3"] * 4, "rejected": [" w4 w5"] * 4}, {}, {}),
    "GRPO": (
        {"prompt": TEXTS},
        {"num_generations": 2, "max_completion_length": 6},
        {"reward_funcs": lambda completions, **_: [text.count("1") + len(text) / 10 for text in completions]},
    ),
}


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<unk>", "</s>", *(f"w{number}" for number in range(VOCAB - 3))]
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")


@pytest.mark.parametrize("kind", JOBS)
def test_a_trainer_learns_the_same_with_tiles(kind, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from ckconf.integrations.transformers import PolicyCallback

    columns, options, arguments = JOBS[kind]
    start = zoo.build("llama", layers=2, vocab_size=VOCAB).model
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}

    def change(*callbacks):
        trainer = getattr(trl, f"{kind}Trainer")(
            model=copy.deepcopy(start),
            args=getattr(trl, f"{kind}Config")(str(tmp_path), **settings, **options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=word_tokenizer(),
            callbacks=list(callbacks),
            **arguments,
            **({"ref_model": copy.deepcopy(start)} if kind == "DPO" else {}),
        )
        trainer.train()
        pairs = zip(trainer.model.parameters(), start.parameters(), strict=True)
        return torch.cat([(after - before).detach().flatten() for after, before in pairs])

    callback = PolicyCallback(small_tiles(4))
    expected = change()
    assert (change(callback) - expected).norm() < 1e-4 * expected.norm()
    assert not [note for note in callback.handle.notes if "untiled" in note or "whole" in note]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 2e-2)], ids=str)
def test_its_log_probabilities_and_entropy_go_by_rows(dtype, tolerance):
    utils = pytest.importorskip("trl.trainer.utils")

    def loss(model):
        logits = model(tokens())[:, :-1] / 0.9
        return (
            utils.selective_log_softmax(logits, tokens()[:, 1:]) + utils.entropy_from_logits(logits)
        ).mean()

    model, handle = with_policy(plain := Tiny().to(dtype), chunked())
    with Watch(weights=[model.head.weight]) as watch:
        found = outcome(model, loss)
    assert_same(found, outcome(plain, loss), tolerance)
    assert watch.most_rows == 5 and not handle.notes
