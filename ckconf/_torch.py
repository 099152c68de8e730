"""Every private torch API and version shim that ckconf uses, each with its reason."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload  # the type of what a dispatch mode is handed
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor  # tensors with no memory, for estimates
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # the way to see every op
from torch.utils._pytree import tree_flatten as tree_flatten  # knows ModelOutput and other registered types
from torch.utils._pytree import tree_unflatten as tree_unflatten

# ------------------------------------------------------------------------------------------------ Tensors


def is_fake(tensor: Tensor | type) -> bool:
    """Whether a tensor, or a tensor class, stands in for a real one: torch's kind, or the estimator's."""
    kind = tensor if isinstance(tensor, type) else type(tensor)
    return issubclass(kind, FakeTensor) or getattr(kind, "is_phantom", False)


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, else itself."""
    return tensor if tensor._base is None else tensor._base


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written to."""
    return torch._lazy_clone(tensor)


def share_memory_still(tensor: Tensor, lazy_copy: Tensor) -> bool:
    """Whether nothing has asked to write to `tensor` since `copy_on_write`; `data_ptr` would ask."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(lazy_copy))


class hidden_from_modes:
    """Keeps ckconf's own bookkeeping on real tensors out of op counters and tapes."""

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._dispatch, self._function = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._function.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._function.__exit__(*exception)
        self._dispatch.__exit__(*exception)


# ----------------------------------------------------------------------------------------------- Autograd


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pack and unpack hooks, so that a region's inputs can be handed to them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def inside_function_transform() -> bool:
    """Whether torch.func is tracing, which rules out saved-tensor hooks."""
    return torch._C._are_functorch_transforms_active()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def graph_is_retained() -> bool:
    """Whether what this backward unpacks may be asked for again. True outside backward."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches_all_leaves() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which tells one op from the next."""
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


# ---------------------------------------------------------------------------------------------------- Ops


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """An op's name, and which arguments it writes to."""
    return op._schema


def without_autocast() -> AbstractContextManager[Any]:
    """Autocast off for every device at once."""
    return torch._C._DisableAutocast()


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


# ------------------------------------------------------------------------------------------- Global state


def _set_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


# Getter and setter of each setting that a `with` block around forward can change, and ops then obey.
# The public forms are context managers that cost a hundred times as much, or have no getter.
OP_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.overrides._get_current_function_mode_stack, _set_function_modes),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch._C._get_flash_sdp_enabled, torch._C._set_sdp_use_flash),
    (torch._C._get_mem_efficient_sdp_enabled, torch._C._set_sdp_use_mem_efficient),
    (torch._C._get_math_sdp_enabled, torch._C._set_sdp_use_math),
    (torch._C._get_cudnn_sdp_enabled, torch._C._set_sdp_use_cudnn),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
)


def parametrization_cache() -> tuple[int, dict[Any, Any]]:
    """The state of `parametrize.cached()`, which lives in two globals."""
    return parametrize._cache_enabled, parametrize._cache


def set_parametrization_cache(state: tuple[int, dict[Any, Any]]) -> None:
    parametrize._cache_enabled, parametrize._cache = state


# ------------------------------------------------------------------------------------------------ Modules

# The entries of a module's `__dict__` that nn.Module itself puts there, by what forward does with them.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
MODULE_INTERNALS = frozenset(vars(nn.Module()))

# DataParallel calls this method to make a shallow copy of a module for each device.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def inside_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


# ------------------------------------------------------------------------------------------ torch.compile

# `torch.compiler.disable`, without the second that importing the compiler adds to `import ckconf`.
never_compiled: Callable[[Any], Any] = torch._disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, likewise without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_side_effects_were_allowed: list[bool] = []


@runs_while_tracing
def allow_side_effects_under_checkpoint(allow: bool) -> None:
    """Let the next `checkpoint` that is traced have side effects, which then happen once; or undo that."""
    config: Any = torch._dynamo.config
    if allow:
        _side_effects_were_allowed.append(config.skip_fwd_side_effects_in_bwd_under_checkpoint)
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    while not allow and _side_effects_were_allowed:
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = _side_effects_were_allowed.pop()
