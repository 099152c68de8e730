import gc
from itertools import accumulate

import torch


def peak_of(run):
    """What `run()` returns, and the most that the allocator held meanwhile beyond what it held before."""
    gc.collect()  # or the freeing of earlier tests' tensors would count against the peak
    with torch.profiler.profile(
        profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        result = run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )
