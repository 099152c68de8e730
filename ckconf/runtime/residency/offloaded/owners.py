"""Other owners of weights, each of which offloads by a setting of its own."""

from torch import nn

from ckconf._torch.tiling import is_managed_by_fsdp
from ckconf.errors import CkconfError


def refuse_other_owners(module: nn.Module, label: str) -> None:
    """`label` names the module and its rule."""
    for each in module.modules():
        if found := other_owner_of(each):
            owner, way_out = found
            raise CkconfError(
                f"{label} cannot have `offload_weights`, since {owner} moves its weights. Take the key "
                f"off the rule, and {way_out}."
            )


def other_owner_of(module: nn.Module) -> tuple[str, str] | None:
    attributes = vars(module)
    if is_managed_by_fsdp(module):
        return "FSDP", (
            "give `fully_shard` an `offload_policy=CPUOffloadPolicy()`, or FSDP 1 a "
            "`cpu_offload=CPUOffload(offload_params=True)` (accelerate's `fsdp_offload_params`)"
        )
    if any(hasattr(parameter, "ds_id") for parameter in module.parameters(recurse=False)):
        return "DeepSpeed's ZeRO-3", "set `zero_optimization.offload_param` in DeepSpeed's config"
    hook = attributes.get("_hf_hook")
    if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
        return (
            "accelerate",
            "leave it to the `device_map`; or keep the key, and put no module on the CPU or a disk",
        )
    if "group_offloading" in getattr(attributes.get("_diffusers_hook"), "hooks", ()):
        return "diffusers", "keep `enable_group_offload`; or keep the key, and drop that call"
    return None
