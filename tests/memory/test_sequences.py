"""Batches whose examples differ in size: packed and jagged sequences, and text with images."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import ckconf
from benchmarks import architectures
from tests.memory import cuda_truth
from tests.memory.truth import error

BLOCKS = {"rules": {"blocks": {"match": {"type": "Recurrent|Block"}}}}


class Recurrent(nn.Module):
    def __init__(self, kind, bidirectional):
        super().__init__()
        self.rnn = kind(32, 32 // (1 + bidirectional), batch_first=True, bidirectional=bidirectional)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x.tanh(), lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)


@settings(max_examples=4)
@given(
    kind=st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    bidirectional=st.booleans(),
    lengths=st.lists(st.integers(1, 8), min_size=16, max_size=24),
    policy=st.sampled_from([None, BLOCKS]),
)
def test_packing_and_padding_again(kind, bidirectional, lengths, policy):
    def loss(model, batch):
        return model[1](*model[0](*batch))[0].square().mean()

    model = nn.ModuleList(Recurrent(kind, bidirectional) for _ in range(2))
    step = ckconf.Step((torch.randn(len(lengths), 8, 32), torch.tensor(lengths)), loss)
    assert error(model, step, policy) < 0.02


def test_a_batch_that_is_packed_already():
    batch = rnn.pack_sequence([torch.randn(length, 64) for length in (9, 7, 7, 2)])
    assert error(nn.GRU(64, 64), ckconf.Step(batch, lambda model, x: model(x)[0].data.sum())) < 0.02


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.norm, self.parts, self.attend = nn.LayerNorm(256), nn.Linear(256, 768), attend

    def forward(self, x):
        parts = (
            each.unflatten(-1, (4, 64)).transpose(1, 2) for each in self.parts(self.norm(x)).chunk(3, -1)
        )
        return x + self.attend(*parts).transpose(1, 2).flatten(-2)


def jagged_case(attend, device, dtype=torch.float32, scale=1):
    lengths = torch.tensor([0, 50, 15, 38, 100]) * scale
    model = nn.Sequential(Block(attend), Block(attend)).to(device, dtype)
    batch = torch.ones(int(lengths.sum()), 256, dtype=dtype, device=device), lengths.cumsum(0).to(device)

    def loss(model, batch):
        x = torch.nested.nested_tensor_from_jagged(*batch, min_seqlen=15 * scale, max_seqlen=100 * scale)
        return model(x).values().square().mean()

    return model, ckconf.Step(batch, loss)


def gate(query, key, value):
    return query * key.sigmoid() + value


@pytest.mark.parametrize("policy", [None, BLOCKS])
def test_jagged_tensors_that_the_step_makes(policy):
    assert error(*jagged_case(gate, "cpu"), policy) < 0.02


def test_a_batch_that_is_jagged_already():
    model, step = jagged_case(gate, "cpu")
    jagged = ckconf.Step(
        torch.nested.nested_tensor_from_jagged(*step.batch),
        lambda model, x: model(x).values().square().mean(),
    )
    assert ckconf.estimate(model, jagged).peak_bytes == pytest.approx(
        ckconf.measure(model, step).peak_bytes, rel=0.02
    )


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_attention_on_jagged_tensors_for_a_card(dtype):
    def build(device):
        return jagged_case(F.scaled_dot_product_attention, device, dtype, scale=40)

    measured = cuda_truth.train(lambda: build("cuda"), BLOCKS).allocated
    assert ckconf.estimate(*build("cpu"), BLOCKS, target="cuda").peak_bytes == pytest.approx(
        measured, rel=0.02
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool], ids=str)
def test_a_tensor_made_from_a_list_of_tensors_has_their_values(dtype):
    def loss(model, sizes):
        sizes = sizes.to(dtype)
        assert torch.tensor([sizes.max(), sizes[0]]).tolist() == expected
        return model.weight.sum()

    expected = torch.tensor([5, 0]).to(dtype).tolist()
    ckconf.estimate(nn.Linear(2, 2), ckconf.Step(torch.tensor([0, 5, 3]), loss))


@pytest.mark.slow
def test_a_model_that_places_an_image_among_its_tokens():
    pytest.importorskip("transformers")
    model, batch, loss = architectures.build("Qwen2_5_VLForConditionalGeneration")
    assert "image_grid_thw" in batch
    assert error(model, ckconf.Step(batch, loss), "full") < 0.02
