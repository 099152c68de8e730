"""A script for Lightning. Its arguments are settings of the trainer, as KEY=JSON."""

import json
import sys

import lightning
import torch
from torch import nn

calls, losses = [], []


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def on_train_batch_start(self, batch, batch_idx):
        calls.clear()

    def training_step(self, batch):
        return (self.encoder(batch) - batch).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        losses.append(outputs["loss"].item())

    def on_train_end(self):
        if self.global_rank == 0:
            print(json.dumps({"losses": losses, "calls": len(calls)}))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def count(*_):
    calls.append(1)


if __name__ == "__main__":
    torch.manual_seed(0)
    task = Task()
    task.encoder.layers[0].linear1.register_forward_pre_hook(count)
    settings = {key: json.loads(value) for key, value in (each.split("=") for each in sys.argv[1:])}
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_steps=5, **quiet, **settings)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(80, 64, 32), batch_size=8))
