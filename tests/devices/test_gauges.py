"""The CPU's gauge, in a program that has labels of its own."""

import torch

from ckconf._torch.profiler import OWN_LABEL, cpu_allocator_events


def test_a_label_that_outlives_a_profile_is_not_part_of_it():
    """Else its end would be written into that profile's freed memory."""
    label = torch.profiler.record_function("epoch")
    with cpu_allocator_events() as events:
        label.__enter__()
        with torch.profiler.record_function(f"{OWN_LABEL}forward"):
            pass
    assert [event.label for event in events if event.label] == [f"{OWN_LABEL}forward"]
    with cpu_allocator_events():
        label.__exit__(None, None, None)
    with torch.profiler.profile() as profile, torch.profiler.record_function("later"):
        pass
    assert "later" in [event.name for event in profile.events()]
