"""Four real processes under FSDP2's options and tensor parallelism."""

import pytest
import torch

from tests.distributed.launching import on_ranks
from tests.distributed.meshes import EXACT, RANKS, SIZED

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("meshes")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(RANKS, "tests.distributed.meshes", tmp_path_factory.mktemp("meshes"))


@pytest.mark.parametrize("case", SIZED, ids="-".join)
def test_the_estimate_is_within_three_percent_of_each_rank(ranks, case):
    for estimate in (ranks[0][case]["beforehand"], ranks[1][case]["afterwards"]):
        assert [rank[case]["measured"] for rank in ranks] == [pytest.approx(estimate, rel=0.03)] * RANKS


@pytest.mark.parametrize("case", EXACT, ids="-".join)
def test_policies_train_exactly_under_tensor_parallelism(ranks, case):
    for rank in ranks:
        found, plain = rank[case], rank[case[0], "none"]
        assert found["losses"] == plain["losses"]
        torch.testing.assert_close(found["weights"], plain["weights"], rtol=0, atol=0)


def test_the_gradient_of_a_scalar_is_averaged_over_the_ranks(ranks):
    assert [rank["scalar"] for rank in ranks] == [2 * sum(range(RANKS)) / RANKS] * RANKS
