"""Models whose path or sizes depend on values."""

import ctypes
from dataclasses import replace

import pytest
import torch
from torch import nn

import ckconf
from tests.memory.truth import case, error, mean_square


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.second, self.read = nn.Linear(32, 32), nn.Linear(32, 256), read

    def forward(self, x, *rest):
        return self.second(self.read(self.first(x), *rest)).tanh()


def reading(read, *rest):
    torch.manual_seed(0)
    inputs = (torch.randn(256, 32), *rest)
    return nn.ModuleDict({"reader": Reader(read)}), ckconf.Step(inputs, lambda m, b: mean_square(m.reader, b))


LENGTHS = torch.tensor([3, 90, 17])


@pytest.mark.parametrize(
    "read",
    [
        lambda x, lengths: x[: lengths.max().item()],
        lambda x, lengths: x[: sum(lengths.tolist())],
        lambda x, lengths: x[: int(lengths.numpy().sum())],
        lambda x, lengths: x[torch.arange(256) < lengths[1]],
        lambda x, lengths: x[: {"is 90": 64}[f"is {lengths[1]}"]],
        lambda x, lengths: x[:3].repeat_interleave(lengths, 0),
        lambda x, lengths: x[(torch.arange(256) % lengths[1]).unique()],
        lambda x, lengths: x if (lengths.clone().sub_(3) > 0).all() else x[:64],
    ],
    ids=["item", "tolist", "numpy", "mask", "key", "repeat", "unique", "branch"],
)
def test_what_follows_from_the_batch_is_exact_and_needs_no_assumption(read):
    model, step = reading(read, LENGTHS)
    assert error(model, step) < 0.005
    assert ckconf.estimate(model, step).assumptions == ()


def test_a_mask_from_the_weights_is_taken_at_its_worst_and_that_is_said():
    estimate = ckconf.estimate(*reading(lambda x: x[x[:, 0] > 0]))
    assert estimate.peak_bytes == pytest.approx(
        ckconf.measure(*reading(lambda x: x[x[:, 0] > -1e9])).peak_bytes, rel=0.005
    )
    (assumption,) = estimate.assumptions
    assert "selects every element" in assumption and "reader" in assumption


def test_a_check_for_nan_passes():
    def checked(x):
        assert not x.isnan().any() and torch.isfinite(x).all()
        return x

    assert error(*reading(checked)) < 0.005


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(4)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == index)
            output.index_add_(0, rows, expert(x[rows]) * weights[rows, places, None])
        return output


def test_routing_is_taken_as_balanced_and_that_is_said():
    model, step = reading(Experts())
    assert error(model, step) < 0.02
    (assumption,) = ckconf.estimate(model, step).assumptions
    assert "balanced routing" in assumption and "reader.read" in assumption


def until_small(x):
    while x.abs().max() > 1e-3:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "read", [lambda x: x[: x.long().abs().sum().item()], until_small], ids=["size", "loop"]
)
def test_where_no_assumption_can_stand_the_error_names_the_module_and_measure(read):
    model, step = reading(read)
    with pytest.raises(ckconf.CkconfError, match=r"module 'reader'.*depend on the weights.*ckconf\.measure"):
        ckconf.estimate(model, step)
    assert ckconf.measure(model, step).peak_bytes > 0


def test_a_kernel_that_takes_raw_memory_gets_an_error_and_no_null_pointer():
    model, step = reading(
        lambda x: x + torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())).numpy().sum()
    )
    with pytest.raises(ckconf.CkconfError, match=r"module 'reader'.*ckconf\.measure"):
        ckconf.estimate(model, step)


def test_a_failure_is_not_blamed_on_a_module_whose_recomputation_stopped_early():
    with pytest.raises(ckconf.CkconfError, match="the step's optimizer failed"):
        ckconf.estimate(*case(layers=2, dropout=0, optimizer=torch.optim.LBFGS), "full")


def test_addresses_tell_storages_apart():
    def compared(x):
        assert x.data_ptr() == x.T.data_ptr() == x[1].data_ptr() - 32 * 4 != x.clone().data_ptr()
        start, other = x.data_ptr(), x.clone()
        assert start and start % 16 == start & 15 == 0 and (start + 3) // 4 * 4 == (start + 3) & ~3 == start
        assert x[1].data_ptr() - start == 32 * 4 and {start: True}[x.T.data_ptr()] and f"{start:#x}"
        assert abs(other.data_ptr() - start) >= x.nbytes and start < x[1].data_ptr()
        return x

    assert error(*reading(compared)) < 0.005


@pytest.mark.parametrize(
    "pointer",
    [
        lambda x: x.data_ptr(),
        lambda x: ctypes.c_void_p(x.data_ptr()),
        lambda x: ctypes.cast(x.data_ptr(), ctypes.POINTER(ctypes.c_float)),
        lambda x: int(x.data_ptr()),
        lambda x: (x.data_ptr() + 15) & ~15,
        lambda x: getattr(x, "const_data_ptr", x.data_ptr)(),
        lambda x: x.untyped_storage().data_ptr(),
    ],
    ids=["bare", "void", "cast", "int", "aligned", "const", "storage"],
)
def test_no_kernel_is_given_the_address_of_a_tensor_without_data(pointer):
    seen = []
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
    model, step = reading(lambda x: kernel(pointer(x)) or x)
    with pytest.raises(ckconf.CkconfError, match=r"module 'reader'.*ckconf\.measure"):
        ckconf.estimate(model, step)
    assert not seen
    assert ckconf.measure(model, step).peak_bytes and seen


@pytest.mark.slow
def test_transformers_builds_a_dense_mask_only_for_a_padded_batch():
    model, step = case("llama", layers=2, seq_len=256)
    mask = torch.ones(2, 256, dtype=torch.long)
    whole = replace(step, batch=step.batch | {"attention_mask": mask})
    padded = replace(step, batch=step.batch | {"attention_mask": mask.tril(200)})
    assert error(model, whole) < 0.005
    assert error(model, padded) < 0.005
    assert ckconf.estimate(model, padded).peak_bytes > 1.1 * ckconf.estimate(model, whole).peak_bytes
