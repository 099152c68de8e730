"""Which calls torch hands to oneDNN, and what a kernel allocates."""

from collections.abc import Callable
from typing import Any

import torch

from ckconf._torch.missing import explained, needed_for

_CPU_ESTIMATES = "estimates and plans for a CPU"


@explained(_CPU_ESTIMATES)
def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether oneDNN is on, and has kernels for this dtype on this CPU."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def onednn_settings() -> tuple[Any, ...]:
    """All that a process can change about the kernels that oneDNN picks."""
    backend: Any = torch.backends.mkldnn
    precisions = (each.fp32_precision for each in (backend.matmul, backend.conv, backend.rnn))
    return torch.get_num_threads(), backend.enabled, backend.deterministic, *precisions


@needed_for(_CPU_ESTIMATES)
def allocations_of(run: Callable[[], object]) -> list[int]:
    """The bytes of each CPU allocation that `run` makes in this thread, and of each release, negated.

    The legacy profiler belongs to one thread, so it can run while another thread has `torch.profiler` on.
    """
    config = torch.autograd.ProfilerConfig(
        torch.autograd.ProfilerState.CPU,
        *(False, True, False, False, False),  # of shapes, memory, stacks, FLOPs and modules, only memory
        torch._C._profiler._ExperimentalConfig(),
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.cpu_memory_usage()]
