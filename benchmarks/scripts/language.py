"""TRL's SFT, DPO or GRPO, with evaluation and lengths that vary: language.py sft|dpo|grpo cpu|cuda"""

import json
import random
import sys
import tempfile

import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

kind, device = sys.argv[1].upper(), sys.argv[2]
width, vocabulary, longest = (512, 32000, 1500) if device == "cuda" else (32, 500, 60)
transformers.set_seed(0)

words = ["pad", "end", *(f"w{number}" for number in range(vocabulary - 2))]
splitter = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}, "pad"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="pad", eos_token="end")


def network():
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, pad_token_id=0, eos_token_id=1, **sizes
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def rows(count):
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]

    def text():
        return "".join(
            f" {word}" for word in random.choices(words[2:], k=random.randint(longest // 4, longest))
        )

    return Dataset.from_dict({column: [text() for _ in range(count)] for column in columns})


def reward(completions, **_):
    return [float(text.count("1")) for text in completions]


options = {"num_generations": 2, "max_completion_length": 3} if kind == "GRPO" else {"max_length": None}
more = {"DPO": {"ref_model": network()}, "GRPO": {"reward_funcs": reward}}.get(kind, {})
with tempfile.TemporaryDirectory() as folder:
    arguments = getattr(trl, f"{kind}Config")(
        folder,
        max_steps=5,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=8,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        logging_steps=1,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=network(),
        args=arguments,
        train_dataset=rows(20),
        eval_dataset=rows(12),
        processing_class=tokenizer,
        **more,
    )
    trainer.train()
print(
    json.dumps(
        [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    )
)
