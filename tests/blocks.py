"""The block that tests use where any residual MLP will do."""

from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width=16, *, hidden=None, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden or 4 * width)
        self.down = nn.Linear(hidden or 4 * width, width)
        self.rate = dropout

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        return x + self.down(F.dropout(hidden, self.rate, self.training) if self.rate else hidden)
