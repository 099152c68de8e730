"""Forwards that take another path by their data, their length or their history."""

import enum
import math
import threading

import torch
from torch import nn

from tests.hazards.case import (
    ROWS,
    Case,
    D,
    Does,
    Net,
    around,
    case,
    data,
    large_step,
    mlp,
    numbered,
    plain_step,
)


class TopOneExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(D, 5)
        self.experts = nn.ModuleList(mlp() for _ in range(5))

    def forward(self, x):
        with torch.no_grad():
            choice = self.router(x).argmax(1)
        weights = self.router(x).softmax(1)
        out = torch.zeros_like(x)
        for index in choice.unique().tolist():
            rows = (choice == index).nonzero()[:, 0]
            out.index_add_(0, rows, self.experts[index](x[rows]) * weights[rows, index, None])
        return out


@case
def routing_under_no_grad():
    note = "a no_grad part picks the experts, so shapes depend on data and some experts stay idle"
    return Case(Net(TopOneExperts()), "block", lambda model: plain_step(model, 4, D), note)


@case
def made_on_another_thread():
    def threaded(self, x):
        made = []
        thread = threading.Thread(target=lambda: made.append((x * 2).sin()))
        thread.start()
        thread.join()
        return made[0].exp() + x

    return around(threaded, "hooks and modes do not follow a thread")


@case
def failure_caught_inside():
    def careful(self, x):
        hidden = x.sin()
        try:
            return self.body(hidden)
        except Exception:
            return hidden.zero_()

    return Case(Net(Does(careful, body=mlp())), "block", plain_step, "it swallows what ends a replay early")


@case
def calls_itself():
    def recurse(self, x, depth=2):
        x = self.body(x)
        return self(x, depth - 1) * x if depth else x

    return Case(
        Net(Does(recurse, body=mlp(nn.BatchNorm1d(D)))), "block", large_step, "a region inside itself"
    )


@case
def branch_on_the_length_with_as_many_rows():
    def scale(self, x):
        return x * math.log(x.shape[1], 16) if x.shape[1] > 16 else x

    def step(model, number):
        return plain_step(model, *((8, 8) if number <= 3 else (2, 32)), D)

    note = "log-n scaling starts above 16 tokens, and every batch has 64 in all"
    return Case(Net(mlp(Does(scale))), "block", numbered(step), note, steps=6)


class Task(enum.Enum):
    FIRST = 0
    SECOND = 1


@case
def adapter_chosen_by_an_enum():
    def step(model, number):
        loss = model(data(2, 9, D), Task.FIRST if number <= 3 else Task.SECOND)
        loss.backward()
        return loss

    block = Does(
        lambda self, x, task: x + self.adapters[task.value](x), adapters=nn.ModuleList([mlp(), mlp()])
    )
    return Case(Net(block), "block", numbered(step), "the second adapter is first trained late", steps=6)


@case
def table_indexed_by_the_length():
    table = torch.linspace(1, 2, 2 * ROWS)[None]
    return around(lambda self, x: x * self.table[:, len(x)], "a tile has another length", table=table)


@case
def dropout_inside_torchs_checkpoint():
    def run(self, x):
        return torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=False)

    return around(run, "it draws the mask again in backward", body=mlp(nn.Dropout(0.3)))


def chosen_by_length(choose):
    return around(lambda self, x: choose(x, len(x) > 300), "the same ops run at every length")


@case
def result_chosen_by_length():
    return chosen_by_length(lambda x, is_long: (x.tanh(), x.sin())[is_long])


@case
def half_chosen_by_length():
    return chosen_by_length(lambda x, is_long: x * x.chunk(2, -1)[is_long].sum(-1, keepdim=True))


@case
def groups_chosen_by_length():
    return chosen_by_length(lambda x, is_long: x.unflatten(-1, (4 - 2 * is_long, -1)).softmax(-1).flatten(-2))


@case
def count_chosen_by_length():
    return chosen_by_length(lambda x, is_long: x * x.topk(2 + is_long).values.sum(-1, keepdim=True))
