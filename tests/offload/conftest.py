import gc

import pytest

from ckconf.runtime.offload import Offloader


@pytest.fixture
def disk(tmp_path):
    return Offloader("disk", tmp_path)


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()
