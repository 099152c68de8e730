"""Other owners of weights, each of which offloads by a setting of its own."""

from torch import Tensor, nn

from ckconf._torch.tiling import is_managed_by_fsdp
from ckconf.errors import CkconfError

_FSDP_SETTING = (
    "give `fully_shard` an `offload_policy=CPUOffloadPolicy()`, or FSDP 1 a "
    "`cpu_offload=CPUOffload(offload_params=True)` (accelerate's `fsdp_offload_params`)"
)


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
        return "FSDP", _FSDP_SETTING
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


def refuse_other_optimizers(module: nn.Module, label: str) -> None:
    """Likewise for `offload_optimizer`. What accelerate and diffusers move cannot be trained."""
    if any(map(is_managed_by_fsdp, module.modules())):
        _refuse_gradients(label, "FSDP", _FSDP_SETTING)
    for parameter in module.parameters():
        refuse_deepspeed(parameter, label)


def refuse_deepspeed(parameter: Tensor, label: str = "A module") -> None:
    """In each of ZeRO's stages, it reduces gradients in buffers of its own and updates flat copies."""
    if "ds_id" in vars(parameter) or "_hp_mapping" in vars(parameter):
        _refuse_gradients(
            label, "DeepSpeed", "set `zero_optimization.offload_optimizer` in DeepSpeed's config"
        )


def _refuse_gradients(label: str, owner: str, way_out: str) -> None:
    raise CkconfError(
        f"{label} cannot have `offload_optimizer`, since {owner} owns its gradients. Take the key off the "
        f"rule, and {way_out}."
    )
