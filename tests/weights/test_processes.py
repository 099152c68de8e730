"""Another process shares an offloaded weight when it would share a plain one, and only then."""

import errno
import os
import pickle
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckconf
from benchmarks.harness import assert_same
from ckconf.runtime.residency.offloaded import homes
from tests.weights.support import Stack, away, offloaded, pager_of, policy, stack, step

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@contextmanager
def forked(job):
    """A child that runs `job` once the block is over, and must find it true."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            os.read(reader, 1)
            os._exit(not job())
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.write(writer, b"!")
        status = os.waitpid(child, 0)[1]
        os.close(reader), os.close(writer)
    assert status == 0


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda weight: weight.numpy().fill(0)])
def test_a_child_changes_only_its_own_weights(write):
    model = offloaded("disk")
    view = model.head.weight[1:]
    with forked(lambda: (write(model.head.weight), not view.any())[1]):
        pass
    assert_same(model.state_dict(), stack().state_dict())


def test_a_child_keeps_the_weights_that_it_was_forked_with(store):
    model, other, expected = offloaded(store), Stack(), stack().head.weight.tolist()
    pager_of(model).release_all()
    model.head.weight.tolist()  # no copy is under way
    with forked(lambda: model.head.weight.tolist() == expected):
        model.load_state_dict(other.state_dict())
        pager_of(model).release_all()
    assert_same(model.state_dict(), other.state_dict())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_fork_costs_one_copy_of_what_is_written_and_leaves_no_file(tmp_path):
    def files():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line}

    ckconf.apply(model := stack(), policy("disk"), offload_dir=tmp_path)
    for _ in range(2):
        before = files()
        with forked(lambda: True):
            step(model)
            assert files() == before
            model.head.weight.add_(1)
            after = files()
            model.head.weight.add_(1)
        assert files() == after and len(after - before) == len(before - after) == 1
    assert not list(tmp_path.iterdir())


def test_a_full_disk_refuses_a_write_after_a_fork(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = offloaded("disk")
    monkeypatch.setattr(homes, "write_bytes", full)
    with forked(lambda: True), pytest.raises(ckconf.CkconfError, match="No space left"):
        model.head.weight.zero_()
    assert_same(model.state_dict(), stack().state_dict())


@pytest.mark.filterwarnings("ignore:.*moves nothing")
@pytest.mark.parametrize("kind", ["cpu", "disk"])
@pytest.mark.parametrize("is_first", [False, True], ids=["after apply", "before apply"])
def test_shared_memory_is_shared(kind, is_first):
    if is_first:
        with pytest.warns(ckconf.CkconfWarning, match="another process"):
            ckconf.apply(model := stack().share_memory(), policy(kind))
    else:
        model = offloaded(kind).share_memory()
    sent = pickle.loads(ForkingPickler.dumps(model.head.state_dict()))
    step(model)
    with forked(lambda: not model.head.weight.zero_().any()):
        pass
    assert not (away(model) or model.head.weight.any() or sent["weight"].any())


def exchange(rank, file):
    dist.init_process_group("gloo", f"file://{file}", timedelta(seconds=20), 2, rank)
    weight = offloaded().head.weight
    if rank == 0:
        dist.send(weight.mul_(2), 1)
    else:
        dist.recv(weight, 0)
    assert torch.equal(weight, 2 * stack().head.weight)
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_weight_can_be_sent_and_received(tmp_path):
    torch.multiprocessing.spawn(exchange, (tmp_path / "store",), nprocs=2)
