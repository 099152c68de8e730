"""One call of a wrapped module while torch.compile traces it. The compiler does the recomputing."""

from typing import Any

from torch.utils.checkpoint import checkpoint

from ckconf.runtime.full import Forward
from ckconf.runtime.region import Region


def trace_region(region: Region, forward: Forward, args: Any, kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
