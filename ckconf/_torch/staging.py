"""The copy on the host that `torch.distributed.checkpoint.async_save` makes before it writes."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from torch import Tensor

from ckconf._torch.missing import WEIGHTS, needed_for

STAGER_MODULE = "torch.distributed.checkpoint._state_dict_stager"


@needed_for(WEIGHTS)
def stage_as(special: type, plain: Callable[[Any], Tensor], module: ModuleType) -> None:
    """Have the stager in `module` copy `plain(tensor)` for each `special` tensor.

    It leaves the copy of a tensor without storage data uninitialised, and tells storages apart by `id`.
    """
    original = module.StateDictStager._offload_tensor

    @wraps(original)
    def offload_tensor(stager: Any, x: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, special):
            stager._keep_alive(x := plain(x), memo)
        return original(stager, x, memo, *args, **kwargs)

    module.StateDictStager._offload_tensor = offload_tensor
