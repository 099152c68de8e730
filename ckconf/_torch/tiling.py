"""What running a module on tiles needs."""

from torch import nn

from ckconf._torch.missing import POLICIES, TILES, private

# Unlike `hidden_from_modes`, it lets a new mode be entered.
without_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes", TILES)
without_subclass_functions = private("torch._C.DisableTorchFunctionSubclass", TILES)

# An id for the backward that is running, or -1.
running_backward = private("torch._C._current_graph_task_id", POLICIES)

DDP_OUTPUT_NODE = "_DDPSinkBackward"  # passes gradients on as they are, absent ones too


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether the module, or one around it, is sharded."""
    return vars(module).get("_is_fsdp_managed_module", False)
