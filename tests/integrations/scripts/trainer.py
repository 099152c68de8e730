"""A script for transformers' Trainer, with the model's own checkpointing on. Its argument is a folder."""

import json
import os
import sys

import torch
import transformers

torch.manual_seed(0)
config = transformers.LlamaConfig(
    num_hidden_layers=2, hidden_size=32, intermediate_size=64, num_attention_heads=4, vocab_size=64
)
model, calls = transformers.LlamaForCausalLM(config), []
arguments = transformers.TrainingArguments(
    sys.argv[1],
    max_steps=5,
    logging_steps=1,
    use_cpu=True,
    save_strategy="no",
    disable_tqdm=True,
    activation_checkpointing=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (80, 64))]
trainer = transformers.Trainer(model, arguments, train_dataset=data)
model.model.layers[0].input_layernorm.register_forward_pre_hook(
    lambda *_: calls.append(trainer.state.global_step)
)
trainer.train()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(json.dumps({"losses": losses, "calls": calls.count(4)}))
