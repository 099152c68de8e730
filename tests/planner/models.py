"""Small models whose data flow is not a plain stack of like blocks."""

import torch
from torch import nn

from tests import zoo
from tests.blocks import Block

ROWS, WIDTH = 256, 16


def stack(hiddens, dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(hidden=hidden, dropout=dropout) for hidden in hiddens))
    return zoo.Case(model, tuple(torch.randn(2, ROWS, WIDTH)), zoo.regression_loss)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for block in [*self.blocks] * 3:
            x = block(x)
        return x


class Reversed(Looped):
    def __init__(self):
        super().__init__()
        self.blocks.extend(Block() for _ in range(4))

    def forward(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x


class Branches(Reversed):
    def forward(self, x):
        self.blocks[0](x)  # and its result is thrown away
        return sum(block(x) for block in self.blocks[1:])


class EveryOutput(Reversed):
    def forward(self, x):
        return torch.stack([x := block(x) for block in self.blocks]).square().mean(0)


def siamese_loss(model, batch):
    return (model(batch[0]) - model(batch[1])).square().mean()


def penalised_loss(model, batch):
    inputs = batch[0].clone().requires_grad_()
    output = model(inputs).sum()
    return output + torch.autograd.grad(output, inputs, create_graph=True)[0].square().mean()


def frozen_prefix():
    case = stack([64] * 6)
    case.model[:2].requires_grad_(False)
    return case


def bare_layers(*kinds):
    layers = (layer for _ in range(16) for layer in (nn.Linear(WIDTH, WIDTH), *(kind() for kind in kinds)))
    return stack([])._replace(model=nn.Sequential(*layers))


def torch_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return zoo.Case(model, tuple(torch.randn(2, 4, 32, WIDTH)), zoo.regression_loss)


AWKWARD = {
    "unequal": lambda: stack([16, 128, 32, 64, 16, 96], dropout=0.1),
    "shared blocks": lambda: stack([])._replace(model=Looped()),
    "reversed": lambda: stack([])._replace(model=Reversed()),
    "branches": lambda: stack([])._replace(model=Branches()),
    "every output": lambda: stack([])._replace(model=EveryOutput()),
    "siamese": lambda: stack([64] * 4)._replace(loss=siamese_loss),
    "frozen prefix": frozen_prefix,
    "bare layers": lambda: bare_layers(nn.GELU),
    "bare relus": lambda: bare_layers(nn.ReLU),
    "bare views": lambda: bare_layers(nn.GELU, lambda: nn.Unflatten(1, (2, -1)), nn.Flatten),
    "torch encoder": torch_encoder,
}
