"""A model far too large to build."""

import pytest

from benchmarks.estimate_scale import run_command

pytestmark = pytest.mark.slow


def test_a_70b_llama_needs_only_its_config():
    pytest.importorskip("transformers")
    printed, _, _ = run_command(80, "parallel=fsdp", "world_size=64")
    weights = 70_553_706_496  # as published for Llama 3 70B
    assert printed["estimate"]["resident_bytes"] == pytest.approx(3 * 2 * weights / 64, rel=0.001)
