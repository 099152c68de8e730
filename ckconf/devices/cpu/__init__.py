"""What a CPU kernel holds inside itself, beyond its arguments and results. No dispatch mode can see that.

torch's own kernels allocate alike on every CPU, and have rules. oneDNN picks its kernels by instruction set,
cache size and thread count, so they are measured on the machine at hand.
"""

from typing import Any

from torch import Tensor

from ckconf._torch.ops import OpOverload, tree_leaves
from ckconf.devices.cpu import onednn, rules

__all__ = ["scratch_bytes"]


def scratch_bytes(op: OpOverload, args: Any, kwargs: dict[str, Any], results: Any) -> int:
    """The most that the call holds at once, less its results. The tensors need no data."""
    call = rules.KernelCall(args, kwargs, [each for each in tree_leaves(results) if isinstance(each, Tensor)])
    if not call.outputs:
        return 0
    problem = onednn.problem_of(op, call)
    return problem.scratch_bytes() if problem else rules.scratch_bytes(op, call)
