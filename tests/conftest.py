import os
import threading

import pytest
from hypothesis import HealthCheck, settings

from tests import cuda_stub
from tests.cuda_stub.reads import forbidden_reads

os.environ.setdefault("OMP_NUM_THREADS", "1")
# Messages wrap at COLUMNS, which readline exports behind the back of `os.environ`.
os.environ.pop("COLUMNS", None)
os.unsetenv("COLUMNS")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    markers = [*item.iter_markers("gpu"), *item.iter_markers("cuda")]
    if not markers:
        return
    import torch

    if markers[0].name == "gpu" and (cuda_stub.is_active() or not torch.cuda.is_available()):
        pytest.skip("needs a real GPU")
    devices = max(marker.kwargs.get("devices", 1) for marker in markers)
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} CUDA device{'s' * (devices > 1)}, real or from tests/cuda_stub/run")


@pytest.fixture(autouse=True)
def only_this_tests_threads(monkeypatch):
    """A replay is more careful while another thread lives, and earlier tests leave idle ones behind."""
    earlier = set(threading.enumerate())
    monkeypatch.setattr(threading, "active_count", lambda: 1 + len(set(threading.enumerate()) - earlier))


@pytest.fixture
def stub():
    """The stub's counters and controls. A `cuda` test that takes them is skipped on a real GPU."""
    if not cuda_stub.is_active():
        pytest.skip("needs tests/cuda_stub/run")
    return cuda_stub


@pytest.fixture
def timeline(stub):
    """Makes a `Timeline`, the stub's virtual clock and race check."""
    from tests.cuda_stub.timeline import Timeline

    return lambda card="h100": Timeline(card)


@pytest.fixture
def no_blas_workspace(monkeypatch):
    """For estimates of a model so small that cuBLAS's workspace would be most of its peak on a GPU."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")
    monkeypatch.setenv("CUBLASLT_WORKSPACE_SIZE", "0")


@pytest.fixture
def with_allocator():
    """Sets torch's CUDA allocator from a `PYTORCH_CUDA_ALLOC_CONF` string, until the test ends."""
    from tests.memory.cuda_truth import set_allocator

    yield set_allocator
    set_allocator("expandable_segments:False,max_non_split_rounding_mb:20")


@pytest.fixture(scope="session", autouse=True)
def stub_reads():
    """The forbidden reads that no test has answered for. It spans the session, so as to see every fixture."""
    if not cuda_stub.is_active():
        yield []
        return
    with forbidden_reads() as stacks:
        yield stacks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    stacks = item.funcargs["stub_reads"]
    try:
        return (yield)
    finally:
        if stacks:
            first, stacks[:] = stacks[0], []
            pytest.fail(f"The stub has no values to read. Mark this test `gpu`.\n{first}", pytrace=False)
