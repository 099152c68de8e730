"""What keeps a call from the compiler, as far as that is known before it is traced."""

from collections.abc import Iterable

from torch import Tensor, nn

from ckconf._torch.graphs import dispatch_modes_forbid_compiling
from ckconf._torch.modules import REPLICATE_METHOD, global_hooks, hooks_its_last_op
from ckconf._torch.ops import function_modes_may_change_ops
from ckconf.runtime.region import Region
from ckconf.runtime.replay.scope import is_harmless_hook
from ckconf.runtime.tensors import is_offloaded, is_shape_only, is_strided


def obstacle_in(region: Region, module: nn.Module, inputs: Iterable[Tensor]) -> str | None:
    """Completes "it runs uncompiled, as ...". An estimate finds the same as the real step."""
    tensors = [*inputs, *module.parameters(), *module.buffers()]
    if any(map(is_offloaded, tensors)):
        return "its weights are offloaded"
    if any(map(nn.parameter.is_lazy, tensors)):
        return "it has yet to make its weights"
    if not all(map(is_strided, tensors)):
        return "it has tensors that are not plain ones, such as quantized or sharded weights"
    if any(REPLICATE_METHOD in vars(each) for each in module.modules() if each is not module):
        return "it has regions inside it. Those are compiled in its place"
    if hooks_its_last_op(module):
        return "`register_backward_hook` has put a hook on its last op"
    if region.habits.calls_cached:
        return "it calls a function under `lru_cache`, whose cache the compiler would go round"
    if any(module.children()) and not all(map(is_harmless_hook, global_hooks())):
        return "a hook is registered for all modules, and a graph would miss it"
    return None if any(map(is_shape_only, tensors)) else obstacle_around()


def obstacle_around() -> str | None:
    if function_modes_may_change_ops() or dispatch_modes_forbid_compiling():
        return "something follows each of its ops, such as a region around it or a counter"
    return None
