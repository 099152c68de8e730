"""Two real processes under torchrun, with and without a policy."""

from dataclasses import replace

import pytest
import torch

from tests.distributed.cases import (
    ON_CPU,
    ON_GPUS,
    READING_A_WEIGHT,
    REFUSED,
    SIZED,
    WITH_COLLECTIVES,
    WITH_UNEQUAL_CHECKS,
    Case,
)
from tests.distributed.launching import on_ranks
from tests.distributed.trials import CHECKS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]

BLOCKS = 4


def launch(device, directory):
    """Run every case, and return a function from a case to each rank's result."""
    ranks = on_ranks(2, "tests.distributed.rank", directory, device)

    def results(case, is_refused=False):
        found = [rank[str(case)] for rank in ranks]
        for result in found:
            assert ("error" in result) == is_refused, result.get("error")
        return found

    return results


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(directory):
    return launch("cpu", directory)


@pytest.fixture(scope="module")
def gpu_results(tmp_path_factory):
    return launch("cuda", tmp_path_factory.mktemp("gpu_ranks"))


@pytest.mark.parametrize("case", ON_CPU, ids=str)
def test_weights_and_buffers_after_five_steps_equal_those_without_a_policy(results, case):
    for result, plain in zip(results(case), results(case.baseline), strict=True):
        torch.testing.assert_close(result["state"], plain["state"], rtol=0, atol=0)


@pytest.mark.parametrize("case", SIZED, ids=str)
def test_the_peak_is_lower(results, case):
    for result, plain in zip(results(case), results(case.baseline), strict=True):
        assert result["measured"] < 0.8 * plain["measured"]


@pytest.mark.parametrize("case", dict.fromkeys([*SIZED, *(case.baseline for case in SIZED)]), ids=str)
def test_the_estimate_per_rank_is_within_five_percent(results, case):
    for result in results(case):
        assert result["estimated_beforehand"] == pytest.approx(result["measured"], rel=0.05)
        assert result["estimated"] == pytest.approx(result["measured"], rel=0.05)


@pytest.mark.parametrize("case", WITH_COLLECTIVES, ids=str)
def test_a_collective_is_repeated_once_unless_it_is_kept(results, case):
    repeated = 0 if case.policy == "selective" else BLOCKS
    for result, plain in zip(results(case), results(case.baseline), strict=True):
        assert result["collectives"] == plain["collectives"] + repeated


@pytest.mark.parametrize("case", WITH_UNEQUAL_CHECKS, ids=str)
def test_a_check_that_finds_a_difference_on_one_rank_repeats_no_more_collectives_there(results, case):
    for result, plain in zip(results(case), results(case.baseline), strict=True):
        assert result["collectives_by_step"] == [count + BLOCKS for count in plain["collectives_by_step"]]


def test_a_selective_group_gathers_no_block_again_for_a_norm(results):
    for result, plain in zip(results(READING_A_WEIGHT), results(READING_A_WEIGHT.baseline), strict=True):
        assert result["collectives_by_step"] == plain["collectives_by_step"]


@pytest.mark.parametrize("policy", ["full", "selective", "disk"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_policy_adds_no_traffic(results, parallel, policy):
    case = Case(parallel, policy=policy, sized=True)
    assert results(case)[0]["collectives"] == results(replace(case, policy=None))[0]["collectives"] > 0


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_offloading_the_weights_that_fsdp_shards_names_its_own_setting(results, case):
    for result in results(case, is_refused=True):
        assert "CkconfError" in result["error"] and "CPUOffloadPolicy" in result["error"]


@pytest.mark.parametrize("check", CHECKS)
def test_on_each_rank(results, check):
    assert results(check) == [{}, {}]


def test_reentrant_says_why_it_gives_way_under_ddp(results):
    for result in results(Case("ddp", "perceiver", "reentrant", apply_first=False)):
        assert any("static_graph" in warning for warning in result["warnings"])


def test_each_rank_has_a_directory_of_its_own_and_removes_it(results, directory):
    first, second = (result["directories"] for result in results(Case("fsdp", policy="disk", sized=True)))
    assert len(first) == len(second) == 1
    assert first != second
    assert list((directory / "scratch").iterdir()) == []


@pytest.mark.gpu(devices=2)
@pytest.mark.parametrize("case", ON_GPUS, ids=str)
def test_sync_batch_norm_neither_hangs_nor_counts_a_batch_twice(gpu_results, case):
    for result, plain in zip(gpu_results(case), gpu_results(case.baseline), strict=True):
        torch.testing.assert_close(result["state"], plain["state"], rtol=1e-3, atol=1e-3)
