"""A plain loop with a teacher and an average of the weights. Prints its losses and how often a layer ran."""

import copy
import json
import os

import torch
from torch import nn


def network(depth):
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


torch.manual_seed(0)
teacher, student, projection = network(1), network(4), nn.Linear(32, 32)
average = copy.deepcopy(student)
model, rank = student, int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(student)
optimizer = torch.optim.AdamW([*student.parameters(), *projection.parameters()])
calls, losses = [], []
student.layers[0].linear1.register_forward_pre_hook(lambda *_: calls.append(1))

torch.manual_seed(rank)
for _ in range(5):
    calls.clear()
    batch = torch.randn(8, 64, 32)
    target = teacher(batch).detach()
    loss = (projection(model(src=batch)) - target).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), student.parameters(), strict=True):
            mean.lerp_(weight, 0.1)

wrapped = [name for name in ("teacher", "student", "average") if "forward" in vars(globals()[name].layers[0])]
if rank == 0:
    print(json.dumps({"losses": losses, "calls": len(calls), "wrapped": wrapped}))
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
