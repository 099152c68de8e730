"""torch's own layers that have odd insides."""

import warnings
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from tests import torchscript
from tests.hazards.case import BF16_ROUNDING, ROWS, Case, D, Net, around, case, data, mlp, plain_step


@case
def transformer_encoder():
    def call(block, h):
        padding = torch.tensor([[False] * 4, [False, False, True, True]])
        return block(h, src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(D, 2, 16, dropout=0.25, batch_first=True)
    model = Net(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), call)
    note = "nested regions; attention gets one tensor three times and branches on that identity"
    target = r"block\.layers\.\d+|block\.layers\.0\.self_attn"
    return Case(model, target, lambda model: plain_step(model, 2, 4, D), note)


@case
def frozen_encoder_on_its_fast_path():
    def call(block, h):
        padding = torch.tensor([[False] * 4, [False, False, True, True]])
        return h * block.eval()(h.detach(), src_key_padding_mask=padding)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, batch_first=True), 2)
    note = "torch leaves that path under a function mode, and then padded positions are not zeros"
    model = Net(encoder.requires_grad_(False), call)
    return Case(model, r"block|block\.layers\.0", lambda model: plain_step(model, 2, 4, D), note)


@case
def teacher_on_its_fast_path():
    def apply(self, x):
        padding = torch.arange(4) >= torch.arange(ROWS // 4)[:, None] % 4 + 1
        with torch.no_grad():
            target = self.teacher.eval()(x.data.view(-1, 4, D), src_key_padding_mask=padding)
        return x * target.view_as(x)

    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, batch_first=True), 1)
    return around(apply, "the same inside a region that trains, and whose code has `.data`", teacher=teacher)


@case
def weighted_l1_loss():
    def apply(self, x):
        return F.l1_loss(x, x.data * 0.5, reduction="none", weight=x.detach().sigmoid())

    return around(apply, "torch hands the call to a function mode without `weight`")


@case
def vmap_inside_forward():
    return around(
        lambda self, x: torch.vmap(lambda row: row.softmax(-1) * row)(x), "its tensors have no storage"
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(D, D, num_layers=2, dropout=0.3)

    def forward(self, x):
        return self.lstm(x[:, None])[0][:, 0]


@case
def recurrent_kernel():
    return Case(Net(mlp(Recurrent())), "block", plain_step, "the kernel saves uninitialised workspace")


def batch_norm_case(norm, arrange, autocast=False):
    def apply(self, x):
        with torch.autocast("cpu", enabled=autocast):
            images = arrange(self.widen(x).view(4, -1, 8, 16))
            return self.norm(images).relu_().flatten(1).view(ROWS, -1, D).mean(1).float()

    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    made = around(apply, "its replay takes a shortcut", norm=norm, widen=nn.Linear(D, norm.num_features))
    return replace(made, compiled_rounding=BF16_ROUNDING) if autocast else made


@case
def batch_norm_dense():
    return batch_norm_case(nn.BatchNorm2d(24, momentum=None), lambda x: x)


@case
def batch_norm_channels_last_in_bfloat16():
    return batch_norm_case(
        nn.BatchNorm2d(24), lambda x: x.contiguous(memory_format=torch.channels_last), True
    )


@case
def batch_norm_strided():
    return batch_norm_case(nn.BatchNorm2d(24, track_running_stats=False), lambda x: x.mT)


@case
def instance_norm():
    return batch_norm_case(nn.InstanceNorm2d(24, affine=True, track_running_stats=True), lambda x: x)


@case
def recurrent_cells():
    def unroll(self, x):
        hidden, memory = self.lstm(x, self.lstm(x))
        return self.gru(memory, self.gru(hidden))

    return around(
        unroll, "gates are written in place, piece by piece", lstm=nn.LSTMCell(D, D), gru=nn.GRUCell(D, D)
    )


@case
def scripted_batch_norm():
    def step(model):
        loss = model.train()(data())
        model.eval()
        loss.backward()
        return {"loss": loss}

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        scripted = torchscript.script(nn.BatchNorm1d(D))
    return Case(Net(mlp(scripted)), "block", step, "its buffers and its mode are kept in C++")
