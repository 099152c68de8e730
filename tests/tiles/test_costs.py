"""Uses of a chunked head's output that must not grow without bound."""

import gc
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from benchmarks.harness import assert_same
from tests.runtime.support import allocations, collector_off
from tests.tiles.support import VOCAB, chunked, tokens

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")

WIDTH = 256


def language_model():
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Tanh(), nn.Linear(WIDTH, VOCAB))
    ckconf.apply(model, chunked(20, name="2"))
    return model


def test_refining_the_logits_again_and_again_takes_linear_time():
    def seconds(rounds):
        model, words, start = language_model(), tokens().flatten(), time.process_time()
        logits = model(words)
        for _ in range(rounds):
            logits = logits + 0.1 * logits.softmax(-1)
        F.cross_entropy(logits, words).backward()
        return time.process_time() - start

    seconds(1)
    gc.collect()
    with collector_off():
        assert seconds(20) < 10 * seconds(10) + 0.1  # if each round doubled it, it would be 1,024 times


def test_a_copy_of_a_few_logits_does_not_hold_the_heads_weight():
    model, words, kept = language_model(), tokens().flatten(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(steps):
        for _ in range(steps):
            logits = model(words)
            F.cross_entropy(logits, words).backward()
            expected = F.linear(model[:2](words), model[2].weight, model[2].bias)[-1:, :10].detach().clone()
            optimizer.step()
            optimizer.zero_grad()
            kept.append((logits.detach()[-1:, :10].clone(), expected))
            del logits
        gc.collect()

    train(3)
    totals, _ = allocations(lambda: train(5))
    assert totals[-1] < model[2].weight.nbytes
    for found, expected in kept:
        assert_same(found, expected, 1e-5)
