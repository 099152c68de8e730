"""A Lightning script with validation and lengths that vary: encoder.py cpu|cuda"""

import json
import random
import sys

import lightning
import torch
from torch import nn

device, losses = sys.argv[1], []
width, vocabulary, longest = (512, 16000, 1024) if device == "cuda" else (32, 300, 64)
lightning.seed_everything(0, verbose=False)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def training_step(self, batch, batch_idx):
        logits = self.head(self.encoder(self.embedding(batch)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(count, rows):
    batches = [torch.randint(vocabulary, (rows, random.randint(longest // 4, longest))) for _ in range(count)]
    return torch.utils.data.DataLoader(batches, batch_size=None)


quiet = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=2, **quiet)
with torch.device(device):
    task = Task()
trainer.fit(task, loader(4, rows=8), loader(3, rows=12))
print(json.dumps(losses))
