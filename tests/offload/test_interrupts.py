"""Ctrl-C at any point of an offloaded step stops training, and harms no later step."""

import contextlib
import gc
import inspect
import itertools
import sys

import pytest
import torch

from ckconf.runtime.offload import Offloader, offloaded_bytes
from tests.offload.harness import all_equal, chain, files, forward, gradients


@contextlib.contextmanager
def interrupt_at(point, folders=("runtime/offload",)):
    """Raise where Python would run a signal's handler: as a function begins, or after a built-in one."""
    points, raised = itertools.count(), []

    def profile(frame, event, _):
        code = frame.f_code
        # Closing a generator counts as a call, but no handler runs there.
        may_signal = event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR)
        if may_signal and any(each in code.co_filename for each in folders) and next(points) == point:
            raised.append(f"{event} in {code.co_name}, line {frame.f_lineno}")
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield raised
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backward", [True, False], ids=["backward", "dropped"])
def test_no_interrupt_is_lost_or_leaves_a_trace(tmp_path, stride, backward, no_cycle_collector):
    model, x, offloader = chain(depth=2), torch.randn(64, 32), Offloader("disk", tmp_path)
    expected = gradients(model, forward(model, x, offloader))

    def step():
        loss = forward(model, x, offloader)
        if backward:
            gradients(model, loss)

    for point in itertools.count(0, stride):
        with offloaded_bytes() as account:
            with contextlib.suppress(KeyboardInterrupt):
                with interrupt_at(point) as raised:
                    step()
                    offloader.open()
                assert not raised
                break
            gc.collect(0)
            assert all_equal(gradients(model, forward(model, x, offloader)), expected), raised
        assert (account.held["disk"], files(tmp_path)) == (0, []), raised
    assert point > 200
