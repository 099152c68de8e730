"""A ControlNet on a frozen U-Net, with evaluation and sizes that vary: controlnet.py cpu|cuda"""

import json
import random
import sys

import diffusers
import torch

device, losses = sys.argv[1], []
width, sides = (128, [64, 80, 96]) if device == "cuda" else (8, [8, 12, 16])
random.seed(0)
torch.manual_seed(0)

with torch.device(device):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(width, 2 * width),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=width,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    control = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 16))
unet.requires_grad_(False)
optimizer = torch.optim.AdamW(control.parameters())


def error(rows):
    side = random.choice(sides)
    noise, text = torch.randn(rows, 4, side, side, device=device), torch.randn(rows, 7, width, device=device)
    hint, time = torch.rand(rows, 3, 2 * side, 2 * side, device=device), torch.full((rows,), 9, device=device)
    down, middle = control(noise, time, text, controlnet_cond=hint, return_dict=False)
    found = unet(
        noise, time, text, down_block_additional_residuals=down, mid_block_additional_residual=middle
    )
    return torch.nn.functional.mse_loss(found.sample, noise)


for step in range(1, 7):
    loss = error(rows=4)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    if step % 3 == 0:
        with torch.no_grad():
            losses.append(error(rows=12).item())
print(json.dumps(losses))
