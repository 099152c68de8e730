"""A sample of the sweep over architectures."""

import pytest

from benchmarks.estimate_coverage import POLICIES, examine, has_fault


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLM", "Qwen2VLForConditionalGeneration", "timm/gcvit"])
def test_a_tiny_architecture_is_estimated_within_two_percent(name):
    pytest.importorskip("timm" if name.startswith("timm/") else "transformers")
    row = examine(name)
    assert row.keys() >= set(POLICIES) and not has_fault(row), row
