"""What running a module on tiles needs."""

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

without_dispatch_modes = _disable_current_modes  # unlike `hidden_from_modes`, it lets a new mode be entered
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

# An id for the backward that is running, or -1.
running_backward = torch._C._current_graph_task_id

DDP_OUTPUT_NODE = "_DDPSinkBackward"  # passes gradients on as they are, absent ones too


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether the module, or one around it, is sharded."""
    return vars(module).get("_is_fsdp_managed_module", False)
