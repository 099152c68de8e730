"""The stacks that hold weights, gradients and optimizer state in ways that no estimate or trial follows."""

from collections.abc import Iterable

from torch import nn

from ckconf._torch.modules import forward_hook_tables
from ckconf.errors import CkconfError

# What each leaves on a model: its wrapper's class, and attributes of weights.
_MARKS = {
    "DeepSpeed": ("DeepSpeedEngine", {"ds_id", "_hp_mapping"}),
    "FSDP1": ("FullyShardedDataParallel", {"_is_flat_param", "_fsdp_flattened"}),
}


def unfollowed_stack(models: Iterable[nn.Module]) -> str | None:
    """The one that has any of the models, whether that is its wrapper or the module inside."""
    for module in (each for model in models for each in model.modules()):
        hooks = forward_hook_tables(module)[0].values() if "training" in vars(module) else ()
        if any(getattr(hook, "__module__", None) == "deepspeed.runtime.engine" for hook in hooks):
            return "DeepSpeed"
        classes = {kind.__name__ for kind in type(module).__mro__}
        attributes = {name for weight in module.parameters(recurse=False) for name in vars(weight)}
        for stack, (wrapper, marks) in _MARKS.items():
            if wrapper in classes or marks & attributes:
                return stack
    return None


def obstacle_in(models: Iterable[nn.Module]) -> str | None:
    """Why a step of these models has no estimate, if it has none."""
    if (stack := unfollowed_stack(models)) is None:
        return None
    return f"no estimate follows {stack}; it does follow DDP and FSDP2"


def check_restorable(models: Iterable[nn.Module]) -> None:
    """Before real steps that are to be undone."""
    if (stack := unfollowed_stack(models)) is not None:
        raise CkconfError(
            f"measure and verify do not follow {stack}, whose gradients and state they can neither see nor "
            f"put back. Call them before {stack} wraps the model, or under DDP or FSDP2."
        )
