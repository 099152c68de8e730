"""The stub itself: its controls, its cards, and that no test can pass on its made-up values."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import ckconf
from tests.runtime.support import Chain, policy, train

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("stub")]

MIB = 2**20


def test_copies_launches_and_waits_are_counted(stub):
    host = torch.ones(1000).pin_memory()
    with stub.counting() as counts:
        x = host.to("cuda", non_blocking=True)
        x.clone().sin_().cos_()
        torch.cuda.synchronize()
    assert counts == stub.Counts(syncs=1, launches=2, to_device=4000, to_host=0, on_device=4000)


@pytest.mark.cuda(devices=2)
def test_a_device_that_is_given_work_has_a_context(stub):
    torch.ones(1, device="cuda:1")
    assert 1 in stub.contexts()


def test_the_capacity_changes_within_a_process(stub):
    def allocate(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with stub.capacity(total - free + 1000 * MIB):
        allocate(600)
        held = allocate(1000)  # only once the allocator has given back the 600
        with pytest.raises(torch.OutOfMemoryError):
            allocate(600)
        with stub.capacity(MIB):
            assert torch.cuda.mem_get_info() == (0, MIB)
    assert torch.cuda.mem_get_info()[1] == total
    assert allocate(600).data_ptr() != held.data_ptr()


# cudaDeviceAttr numbers. Asking the stub directly spares each case an import of torch.
DESCRIBE = """
import ctypes
for attribute in (75, 76, 16, 39, 97):
    value = ctypes.c_int()
    ctypes.CDLL(None).cudaDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    print(value.value)
"""


def describe(**settings):
    env = ["env", "-u", "STUB_SMS", *(f"STUB_{name}={value}" for name, value in settings.items())]
    return subprocess.run([*env, sys.executable, "-c", DESCRIBE], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"SM": 75}, [7, 5, 40, 1024, 65536]),
        ({"SM": 89, "SMS": 58}, [8, 9, 58, 1536, 101376]),
        ({"SM": 100}, [10, 0, 148, 2048, 232448]),
    ],
)
def test_the_card_is_chosen_by_its_compute_capability(settings, expected):
    assert list(map(int, describe(**settings).stdout.split())) == expected


@pytest.mark.parametrize("setting", ["SM=70", "SM=8.0", "GIB=24GiB", "GIB=0", "GPUS=1.5", "SMS=-1"])
def test_a_wrong_setting_is_refused(setting):
    done = describe(**dict([setting.split("=")]))
    assert done.returncode == 2 and f"STUB_{setting} must be" in done.stderr


def verifies(x):
    return ckconf.verify(Chain(2).cuda(), ckconf.Step(x, lambda model, x: model(x)), policy()).ok


class Branches(nn.Module):
    def forward(self, x):
        return x if x.isfinite().all() else -x


READS = {
    "equal": lambda x: torch.equal(x, x + 1),
    "assert_close": lambda x: torch.testing.assert_close(x, x + 1),
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "branch": Branches(),
    "verify": verifies,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_test_that_reads_a_value_is_caught(read, stub_reads):
    read(torch.ones(4, 16, device="cuda"))
    assert stub_reads
    stub_reads.clear()


@pytest.mark.xfail(strict=True, raises=pytest.fail.Exception, reason="it holds only because the stub says so")
def test_a_caught_test_fails():
    assert torch.equal(torch.zeros(4, device="cuda"), torch.ones(4, device="cuda"))


def test_a_step_may_read(stub):
    model = Chain(2).cuda()
    ckconf.apply(model, policy())
    with stub.counting() as counts:
        train(model, torch.ones(4, 16, device="cuda"))
    assert counts.to_host > 0
