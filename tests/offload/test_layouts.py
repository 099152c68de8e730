"""What comes back equals what was put, and no more bytes move than need to."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ckconf.runtime.offload import Offloader, offloaded_bytes
from tests.offload.harness import all_equal, gradients, region, ship, watch

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.complex64, torch.float8_e4m3fn]


def raw(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


@st.composite
def views(draw):
    """A function from 8,192 bytes to any view of them: gaps, overlaps and zero strides included."""
    dtype = draw(st.sampled_from(DTYPES))
    dims = draw(st.lists(st.tuples(st.integers(1, 5), st.sampled_from([0, 1, 2, 5, 25, 60])), max_size=3))
    shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
    offset = draw(st.integers(0, 8192 // dtype.itemsize - 1 - sum((n - 1) * s for n, s in dims)))
    return lambda base: base.view(dtype).as_strided(shape, strides, offset)


@pytest.fixture(scope="module")
def shared_disk(tmp_path_factory):
    return Offloader("disk", tmp_path_factory.mktemp("offload"))


@settings(max_examples=150)
@given(st.lists(views(), min_size=1, max_size=4))
def test_any_views_of_a_storage_come_back_as_they_were(shared_disk, makers):
    base = torch.randint(256, (8192,), dtype=torch.uint8)
    reference, memory = base.clone(), watch(base)
    parked = ship(shared_disk, *(make(base) for make in makers))
    del base
    assert memory() is None
    for make, item in zip(makers, parked, strict=True):
        expected, got = make(reference), item.get()
        assert (got.dtype, got.shape, got.stride()) == (expected.dtype, expected.shape, expected.stride())
        assert got.data_ptr() % 64 == expected.data_ptr() % 64
        assert torch.equal(raw(got), raw(expected))


def test_a_storage_moves_once_however_many_regions_put_it(disk):
    x = torch.randn(64, 64)
    with offloaded_bytes() as account:
        parked = ship(disk, x, x.t()) + ship(disk, x[3], x[:, 5], x.flatten())
    assert account.sent["disk"] == x.nbytes
    assert len(parked) == 5


def test_the_parts_of_a_fused_projection_share_one_copy(disk):
    qkv = torch.randn(16, 96)
    expected, nbytes = qkv.clone().split(32, dim=1), qkv.nbytes
    with offloaded_bytes() as account:
        parked = ship(disk, *qkv.split(32, dim=1))
    del qkv
    got = [item.get() for item in parked]
    assert account.sent["disk"] == nbytes
    assert len({part.untyped_storage() for part in got}) == 1
    assert all_equal(got, expected)


@pytest.mark.parametrize("cut", [lambda x: x[7], lambda x: x[:, 7]], ids=["row", "column"])
def test_a_small_slice_moves_alone_and_lets_the_rest_go(disk, cut):
    x = torch.randn(256, 256)
    expected, memory = cut(x).clone(), watch(x)
    with offloaded_bytes() as account:
        (parked,) = ship(disk, cut(x))
    del x
    assert account.sent["disk"] == expected.nbytes
    assert memory() is None
    assert torch.equal(parked.get(), expected)


def test_an_expanded_tensor_moves_at_its_stored_size(disk):
    with offloaded_bytes() as account:
        (parked,) = ship(disk, torch.arange(512.0).expand(100, 512))
    assert account.sent["disk"] == 512 * 4
    assert torch.equal(parked.get(), torch.arange(512.0).expand(100, 512))


def test_a_tensor_written_between_two_puts_moves_twice(disk):
    x = torch.zeros(1024)
    (before,) = ship(disk, x)
    (after,) = ship(disk, x.add_(1))
    assert torch.equal(before.get(), torch.zeros(1024))
    del x
    assert torch.equal(after.get(), torch.ones(1024))


def test_a_gap_filled_after_the_write_is_sent_again(disk):
    left, right = torch.zeros(32, 32).unsafe_chunk(2, dim=1)  # each counts its own versions
    (first,) = ship(disk, left.add_(1))
    (second,) = ship(disk, right.add_(2))
    del left, right
    assert torch.equal(first.get(), torch.full((32, 16), 1.0))
    assert torch.equal(second.get(), torch.full((32, 16), 2.0))


def test_a_tensor_that_is_alive_anyway_is_not_read_into_a_second_copy(disk):
    x = torch.randn(1024)
    (parked,) = ship(disk, x)
    assert parked.get().data_ptr() == x.data_ptr()


def test_a_storage_may_be_emptied_once_it_has_left(disk):
    x = torch.arange(1024.0)
    (parked,) = ship(disk, x)
    x.untyped_storage().resize_(0)
    assert torch.equal(parked.get(), torch.arange(1024.0))


class Tagged(torch.Tensor):
    pass


def in_inference_mode():
    with torch.inference_mode():
        return torch.ones(1024)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(255),
        lambda: torch.ones(1024)[:0],
        lambda: torch.ones(1024).as_subclass(Tagged),
        lambda: torch.ones(64, 64).to_sparse(),
        lambda: torch.ones(1024, dtype=torch.complex64).conj(),
        lambda: torch.ones(1024, dtype=torch.complex64).conj().imag,
        lambda: torch.nested.nested_tensor([torch.ones(512), torch.ones(600)]),
        lambda: torch.ones(1024, device="meta"),
        in_inference_mode,
    ],
    ids=["small", "empty", "subclass", "sparse", "conj", "neg", "nested", "meta", "inference"],
)
def test_what_is_more_than_bytes_or_too_small_is_left_alone(disk, make):
    with warnings.catch_warnings(action="ignore"):
        tensor = make()
    assert ship(disk, tensor)[0].get() is tensor


def test_cpu_offload_leaves_a_cpu_tensor_alone():
    x = torch.ones(1024)
    with offloaded_bytes() as account:
        assert ship(Offloader("cpu"), x)[0].get() is x
    assert account.sent == {"cpu": 0, "disk": 0}


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(16, 16)

    def forward(self, x):
        state = None
        for frame in x.unbind(1):
            state = self.cell(frame, state)
        return state[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(nn.LSTMCell),
        lambda: Recurrent(nn.GRUCell),
        lambda: nn.Sequential(nn.Linear(16, 16), nn.RReLU(), nn.Linear(16, 16), nn.Tanh()),
        lambda: nn.Sequential(nn.Conv1d(12, 12, 3), nn.BatchNorm1d(12), nn.ReLU(inplace=True), nn.Dropout()),
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    ],
    ids=["lstm", "gru", "rrelu", "conv", "transformer"],
)
def test_ops_that_write_to_what_they_save_get_exact_gradients(disk, make):
    def run(context):
        torch.manual_seed(0)
        model = make()
        with context(model):
            loss = model(torch.randn(32, 12, 16)).square().sum()
        disk.open().close()
        return gradients(model, loss)

    assert all_equal(run(lambda model: region(disk, model)), run(lambda model: torch.enable_grad()))


def test_a_dispatch_mode_sees_none_of_the_offloader_s_ops(disk):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    tensors = [torch.ones(64, 64), torch.ones(64, 64)[:, 0]]
    with Recorder(), torch.device("meta"):
        parked = ship(disk, *tensors)
        tensors.clear()
        got = [item.get() for item in parked]
    assert seen == []
    assert all_equal(got, [torch.ones(64, 64), torch.ones(64)])
