"""What estimates, limits and advice make of offloaded weights."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import ckconf
from ckconf.memory import advise
from tests.weights.support import BLOCK_BYTES, DEPTH, VOCABULARY, WIDTH, batch, offloaded, policy, stack

pytestmark = pytest.mark.usefixtures("no_blas_workspace")

FROZEN_BYTES = DEPTH * BLOCK_BYTES + VOCABULARY * WIDTH * 4


def loss(model, ids):
    return model(ids)


FUSED = partial(torch.optim.AdamW, fused=True)
STEP = ckconf.Step(batch(), loss)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_host_and_the_disk_count_offloaded_weights(device):
    model = stack().to(device)
    model.head.weight = model.embedding.weight
    kept, on_host, on_disk = (
        ckconf.estimate(model, STEP, policy(store, mode="none"), target="h100")
        for store in ("none", "cpu", "disk")
    )
    assert (kept.host_bytes, kept.disk_bytes) == (0, 0)
    assert (on_host.host_bytes, on_host.disk_bytes) == (FROZEN_BYTES, 0)
    assert (on_disk.host_bytes, on_disk.disk_bytes) == (0, FROZEN_BYTES)
    assert BLOCK_BYTES < on_host.by_kind["parameters"] < FROZEN_BYTES / 2  # those in use and on their way
    assert ckconf.estimate(model, STEP, policy("cpu", mode="none"), target="cpu").host_bytes == 0


def test_a_measurement_counts_them_and_a_limit_on_the_host_holds():
    assert ckconf.measure(offloaded("disk"), STEP).disk_bytes == FROZEN_BYTES
    limited = policy("cpu") | {"validate": {"fits": "h100", "host": f"{FROZEN_BYTES - 1}B"}}
    with pytest.raises(ckconf.BudgetError, match=r"validate\.host"):
        ckconf.apply(stack(), limited, step=STEP)


def test_another_models_offloaded_weights_are_not_counted_on_the_device():
    def with_teacher(teacher):
        def distil(model, ids):
            with torch.no_grad():
                target = teacher(ids)
            return model(ids) - target

        return ckconf.estimate(stack(), ckconf.Step(batch(), distil, others=[teacher]), target="h100")

    whole, away = with_teacher(stack()), with_teacher(offloaded("cpu"))
    assert away.host_bytes == FROZEN_BYTES and away.peak_bytes < whole.peak_bytes - FROZEN_BYTES / 2


def test_the_host_counts_the_gradients_and_state_of_a_steps_other_models(link):
    critic = stack().requires_grad_()
    ckconf.apply(critic, {"defaults": ["offload_weights", "offload_optimizer"]})
    step = ckconf.Step(batch(), lambda model, ids: model(ids) + critic(ids), others=[critic], optimizer=FUSED)
    assert 4 * FROZEN_BYTES <= ckconf.estimate(stack(), step, target="h100").host_bytes < 4.5 * FROZEN_BYTES


def test_gradients_that_leave_for_ddps_buckets_are_not_counted_twice():
    def peak(**options):
        model = torch.nn.parallel.DistributedDataParallel(stack(depth=2).requires_grad_(), **options)
        return ckconf.estimate(model, STEP, "offload_optimizer", target="h100").peak_bytes

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert peak(gradient_as_bucket_view=True) < peak()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("trains", "target", "share", "added"),
    [
        (False, "h100", 0.8, "[offload_weights]"),
        (False, "cpu", 0.8, "[offload_weights]"),
        (True, "h100", 2.0, "[offload_optimizer]"),
        (True, "h100", 0.9, "[offload_weights,offload_optimizer]"),
    ],
)
def test_advice_for_weights_that_are_too_large_fits_when_it_is_followed(trains, target, share, added):
    model = stack(depth=16).requires_grad_() if trains else stack(depth=16)
    step = ckconf.Step(batch()[:1, :4], loss, optimizer=torch.optim.AdamW)
    budget = int(share * sum(each.nbytes for each in model.parameters()))
    advice = advise(model, step, "selective", budget=budget, target=target)
    assert advice.fits and f"ckpt.defaults={added}" in advice.overrides
    assert ckconf.estimate(model, step, advice.policy, target=target).peak_bytes <= budget
