"""Offloaded weights may be the only copy, so no fault may cost one."""

import contextlib
import errno
import itertools
import shutil
import types

import pytest
import torch

import ckconf
from benchmarks.harness import assert_same
from ckconf.runtime import regions
from ckconf.runtime.offload.finalizer import raise_interrupt
from ckconf.runtime.residency.offloaded import homes, room
from tests.offload.test_interrupts import interrupt_at
from tests.weights.support import away, offloaded, pager_of, policy, stack, step, trained


def assert_untouched(model):
    assert not away(model) and not regions(model)
    assert_same(trained(model, 1), trained(stack(), 1))


def failing(function, error, *, after):
    calls = itertools.count()

    def call(*args):
        if next(calls) == after:
            raise error
        return function(*args)

    return call


def test_too_little_host_memory_is_refused_with_the_sizes(link, monkeypatch):
    monkeypatch.setenv("CKCONF_HOST_GIB", "0.0001")
    with pytest.raises(ckconf.CkconfError, match=r"needs 0\.14 MiB of host memory, and 0\.10 MiB.*disk"):
        ckconf.apply(model := stack(), policy("cpu"))
    assert link.pinned_bytes == 0
    assert_untouched(model)


def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch):
    files = {"meminfo": "MemAvailable: 900 kB", "memory.max": "5000", "memory.current": "4000"}
    for name, text in (files | {"memory.stat": "anon 1000\nfile 3000"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("CKCONF_HOST_GIB", raising=False)
    monkeypatch.setattr(room, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    assert room.available_host_bytes() == 4000
    (tmp_path / "memory.max").write_text("max")
    assert room.available_host_bytes() == 900 * 1024


def test_too_little_disk_is_refused_with_the_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=2**16))
    with pytest.raises(ckconf.CkconfError, match=rf"needs 0\.14 MiB in {tmp_path}, and 0\.06 MiB is free"):
        ckconf.apply(model := stack(), policy("disk"), offload_dir=tmp_path)
    assert_untouched(model)


def test_a_disk_that_fills_up_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(homes, "write_bytes", failing(homes.write_bytes, full, after=5))
    with pytest.raises(ckconf.CkconfError, match=f"{tmp_path}: No space left"):
        ckconf.apply(model := stack(), policy("disk"), offload_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert_untouched(model)


def test_a_full_disk_refuses_an_assignment_and_keeps_the_old_values(monkeypatch):
    model = offloaded("disk")
    monkeypatch.setattr(
        homes, "write_bytes", failing(homes.write_bytes, OSError(errno.ENOSPC, "full"), after=0)
    )
    with pytest.raises(ckconf.CkconfError, match="full"):
        model.head.weight.data = torch.zeros(model.head.weight.shape)
    assert_same(trained(model, 1), trained(stack(), 1))


def test_a_cleaner_that_removes_the_folder_costs_nothing(tmp_path):
    ckconf.apply(model := stack(), policy("disk"), offload_dir=tmp_path / "scratch")
    step(model)
    shutil.rmtree(tmp_path / "scratch")
    assert_same(trained(model.double(), 1), trained(stack().double(), 1))


def test_weights_that_do_not_fit_stay_offloaded_under_their_policy(link, monkeypatch):
    handle = ckconf.apply(model := stack(), policy("cpu"))
    before = away(model)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(homes.Pinned, "bytes", failing(homes.Pinned.bytes, torch.OutOfMemoryError(), after=5))
        handle.remove()
    assert away(model) == before and model.head.weight.part.pager is pager_of(model)
    assert_same(trained(model, 1), trained(stack(), 1))


@pytest.mark.parametrize("after", [0, 7, 20])
def test_the_step_after_running_out_of_memory_is_right(link, monkeypatch, after):
    model = offloaded("cpu")
    step(model)
    monkeypatch.setattr(
        homes.Pinned, "fetch", failing(homes.Pinned.fetch, torch.OutOfMemoryError(), after=after)
    )
    with pytest.raises(torch.OutOfMemoryError):
        step(model)
    assert_same(trained(model, 1), trained(stack(), 1))


def test_a_read_that_fails_is_an_error_and_is_tried_again(link, monkeypatch):
    model = offloaded("disk")
    monkeypatch.setattr(homes, "_stage_in", failing(homes._stage_in, RuntimeError("no luck"), after=3))
    with pytest.raises(ckconf.CkconfError, match="no luck"):
        step(model)
    assert_same(trained(model, 1), trained(stack(), 1))


@pytest.mark.parametrize("stride", [1597, pytest.param(211, marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_ctrl_c_anywhere_leaves_the_model_whole(link, store, stride):
    """In `apply`, in a step, in a write to a weight, and in `remove`."""
    expected = trained(stack(depth=2), 1)
    for point in itertools.count(0, stride):
        model = stack(depth=2)
        with (
            contextlib.suppress(KeyboardInterrupt),
            interrupt_at(point, ("runtime/offload", "offloaded/")) as raised,
        ):
            handle = ckconf.apply(model, policy(store, mode="none"))
            step(model)
            model.head.weight.data.mul_(1)
            handle.remove()
            raise_interrupt()  # one that came in a finalizer
        assert_same(trained(model, 1), expected)
        if not raised:
            break
    assert point > 2000


@pytest.mark.parametrize(
    ("mark", "setting"),
    [
        (lambda layer: setattr(layer.weight, "ds_id", 0), "zero_optimization.offload_param"),
        (lambda layer: setattr(layer, "_hf_hook", types.SimpleNamespace(offload=True)), "device_map"),
    ],
)
def test_another_owner_is_refused_with_its_own_setting_before_or_after_apply(mark, setting):
    mark((model := stack()).blocks[3].mlp[0])
    with pytest.raises(ckconf.CkconfError, match=rf"blocks\.3 \(rule 'blocks'\).*{setting}"):
        ckconf.apply(model, policy("disk"))
    assert not away(model)
    mark((model := offloaded()).blocks[3].mlp[0])
    with pytest.raises(ckconf.CkconfError, match=setting):
        step(model)
