"""Every private torch API and version shim that ckconf uses, each with its reason."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch._C._profiler import RecordScope, _EventType
from torch._ops import OpOverload as OpOverload  # the type of what a dispatch mode is handed
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor  # tensors with no memory, for estimates
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # the way to see every op
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten as tree_flatten  # knows ModelOutput and other registered types
from torch.utils._pytree import tree_unflatten as tree_unflatten


# Unlike `tree_flatten`, these two leave nothing for the cycle collector.
def tree_leaves(tree: Any) -> list[Any]:
    return list(_pytree.tree_iter(tree))


def tree_with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(tree))
    if node is None:
        return next(leaves)
    children, context = node.flatten_fn(tree)
    return node.unflatten_fn([tree_with_leaves(child, leaves) for child in children], context)


# ------------------------------------------------------------------------------------------------ Tensors


def is_fake(tensor: Tensor | type) -> bool:
    """Whether a tensor, or a tensor class, stands in for a real one: torch's kind, or the estimator's."""
    kind = tensor if isinstance(tensor, type) else type(tensor)
    return issubclass(kind, FakeTensor) or getattr(kind, "is_phantom", False)


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, was changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor
        return 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, else itself."""
    base = tensor._base
    return tensor if base is None else base


def has_storage(tensor: Tensor) -> bool:
    """False for `vmap`'s wrappers and autograd's symbolic zeros, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def address_of(tensor: Tensor) -> int:
    """`data_ptr`, without asking to write: that would duplicate a copy-on-write tensor."""
    storage_address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return storage_address + tensor.storage_offset() * tensor.element_size()


def past_fake_tensor_cache(tensor: Tensor) -> AbstractContextManager[Any]:
    """For `set_`: FakeTensorMode would keep the storage alive for good, as part of a cache key."""
    return in_kernel_invocation_manager(tensor.fake_mode) if isinstance(tensor, FakeTensor) else nullcontext()


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written to."""
    return torch._lazy_clone(tensor)


def end_copy_on_write(storage: torch.UntypedStorage) -> None:
    """Call once the copies are gone. A storage that is resized while still marked is broken for good."""
    with suppress(RuntimeError):  # as this one is, then
        storage.data_ptr()


def share_memory_still(tensor: Tensor, lazy_copy: Tensor) -> bool:
    """Whether nothing has asked to write to `tensor` since `copy_on_write`; `data_ptr` would ask."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(lazy_copy))


_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack


def any_mode_is_on() -> bool:
    return bool(_dispatch_modes() or _function_modes())


def detach_unseen(tensor: Tensor) -> Tensor:
    """`detach` under `hidden_from_modes`, which takes longer than the op and is seldom needed."""
    if _function_modes():
        with hidden_from_modes():
            return tensor.detach()
    if _dispatch_modes():
        with torch._C._DisableTorchDispatch():
            return tensor.detach()
    return tensor.detach()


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
    """Whether torch.func is tracing, which rules out saved-tensor hooks, or tensors may carry tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


_BATCHED_BACKWARD = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))


def outside_batched_backward() -> AbstractContextManager[Any]:
    """`is_grads_batched` forbids random ops, though a recomputation has nothing batched in it."""
    return torch._C._ExcludeDispatchKeyGuard(_BATCHED_BACKWARD)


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


def gradient_hooks_of(tensor: Tensor) -> list[dict[Any, Any]]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which tells one op from the next."""
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


# ---------------------------------------------------------------------------------------------------- Ops


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """An op's name, and which arguments it writes to."""
    return op._schema


def entry_point_of(op: Any) -> Callable[..., Any]:
    """What calling the op calls, less one Python frame."""
    return op._op if type(op) is OpOverload else op


_VIEW_TRACKING = torch._C.DispatchKey.ADInplaceOrView
without_autocast: Callable[[], Any] = torch._C._DisableAutocast  # for every device at once
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction


def sharing_versions() -> AbstractContextManager[Any]:
    """Inside a dispatch mode, `detach` otherwise gives its result a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, False)


class LeanDispatchMode(TorchDispatchMode):
    """Without the wrapper that hides each op from the compiler. Where that may run, use `never_traced`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# ------------------------------------------------------------------------------------------- Global state


def _get_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack() if _function_modes() else []


def _set_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


# Getter and setter of each setting that a `with` block around forward can change, and ops then obey.
# The public forms are context managers that cost a hundred times as much, or have no getter.
OP_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (_get_function_modes, _set_function_modes),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch._C._get_flash_sdp_enabled, torch._C._set_sdp_use_flash),
    (torch._C._get_mem_efficient_sdp_enabled, torch._C._set_sdp_use_mem_efficient),
    (torch._C._get_math_sdp_enabled, torch._C._set_sdp_use_math),
    (torch._C._get_cudnn_sdp_enabled, torch._C._set_sdp_use_cudnn),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    *(
        (
            partial(torch._C._get_fp32_precision_getter, *kind),
            partial(torch._C._set_fp32_precision_setter, *kind),
        )
        for kind in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
)


def parametrization_cache() -> tuple[int, dict[Any, Any]]:
    """The state of `parametrize.cached()`, which lives in two globals."""
    return parametrize._cache_enabled, parametrize._cache


def set_parametrization_cache(state: tuple[int, dict[Any, Any]]) -> None:
    parametrize._cache_enabled, parametrize._cache = state


# ------------------------------------------------------------------------------------------------ Modules

# The entries of a module's `__dict__` that nn.Module itself puts there, by what forward does with them.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
MODULE_INTERNALS = frozenset(vars(nn.Module()))

# DataParallel calls this method to make a shallow copy of a module for each device.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def registered_children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def inside_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


# ------------------------------------------------------------------------------------------ torch.compile

# `torch.compiler.disable`, without the second that importing the compiler adds to `import ckconf`.
never_compiled: Callable[[Any], Any] = torch._disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Keeps the compiler out of a callback, and of all that it calls, at no cost to each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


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


# ------------------------------------------------------------------------------------------------- Estimating

# How torch says that shapes alone don't give an op's result.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)

# The pieces of a tensor subclass that has no data: there is no public way to build one.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
# A kernel that is called past the dispatcher then raises, where it would follow a null pointer.
forbid_data_access = torch._C._set_throw_on_mutable_data_ptr


@contextmanager
def without_dispatch() -> Iterator[None]:
    """For real work in the middle of a trace, which no mode may see and autocast may not alter."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_node_name() -> str:
    node = torch._C._current_autograd_node()
    return "" if node is None else node.name()


@contextmanager
def versions_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    """For tensors whose values are put back: a graph that has saved them stays valid."""
    tensors = [tensor for tensor in tensors if not tensor.is_inference()]
    versions = [tensor._version for tensor in tensors]
    try:
        yield
    finally:
        torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


@cache
def written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument whose data an op changes. Only its schema says."""
    if torch.Tag.inplace_view in op.tags:  # such as `t_`, which leaves the data alone
        return ()
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a wrapper subclass (a DTensor, a torchao weight) is made of; empty for any other tensor."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or not is_traceable_wrapper_subclass(tensor):
        return {}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def with_inner_tensors(tensor: Any, substitute: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A wrapper subclass like `tensor`, around other inner tensors."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts.update((name, substitute(part)) for name, part in inner_tensors(tensor).items())
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def mark_as_parameter(tensor: Any) -> None:
    """How `nn.Parameter` makes `isinstance` hold for a tensor subclass, without the op that it runs."""
    tensor._is_param = True


@contextmanager
def temporary_kernels() -> Iterator[torch.library.Library]:
    """A library whose kernels are gone on exit. A plain one keeps them until it is collected."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


@cache
def autocast_overloads(device_type: str) -> frozenset[OpOverload]:
    """The ops that autocast acts on for "CPU" or "CUDA". Only the dispatcher has the list."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type}")
    parts = [name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")]
    return frozenset(getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts)


@contextmanager
def without_onednn() -> Iterator[None]:
    """The public `mkldnn.flags` resets three other settings as well."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def convolution_backend(input: torch.Tensor, weight: torch.Tensor, *settings: Any) -> tuple[str, bool]:
    """The name of the backend that a convolution takes, and whether it works channels last."""
    backend = torch._C._select_conv_backend(input, weight, None, *settings)
    layout = torch._C._conv_determine_backend_memory_format(input, weight, backend)
    # The enumeration has no name for oneDNN's transposed convolution.
    return backend.name.replace("???", "MkldnnTranspose"), layout != torch.contiguous_format


def finished_collective(op: OpOverload, args: Any) -> Any:
    """What a c10d op returns: some of its leading arguments, then a handle to wait on."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    results = (*args[: len(op._schema.returns) - 1], work)
    return results if len(results) > 1 else work


def fsdp_hooks(module: Any) -> list[Any]:
    """The handles of the hooks through which `fully_shard` acts on a module."""
    state = module._get_fsdp_state()
    return [state._pre_forward_hook_handle, state._post_forward_hook_handle]


def fsdp_settings(module: Any, *, is_root: bool) -> tuple[bool, torch.dtype | None, torch.dtype | None]:
    """What `fully_shard` was told: whether forward reshards, and the dtypes to gather and to reduce in."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    reshards = any(group is not None and group.post_forward_mesh_info is not None for group in groups)
    if is_root and state._auto_reshard_after_forward:
        reshards = False
    return reshards, state._mp_policy.param_dtype, state._mp_policy.reduce_dtype


# -------------------------------------------------------------------------------------------------- Measuring


class AllocatorEvent(NamedTuple):
    time: int
    address: int
    nbytes: int  # negative for a release
    label: str | None = None  # set for a `record_function` instead


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


@contextmanager
def cpu_allocator_events() -> Iterator[list[AllocatorEvent]]:
    """Fills the list, on exit, with this thread's allocations and labels in order.

    The public profiler records every op too, which slows the step, and hides the addresses.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it logs each start and stop
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {torch.profiler.ProfilerActivity.CPU}
    events: list[AllocatorEvent] = []
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    try:
        yield events
    finally:
        pending: list[Any] = list(torch.autograd._disable_profiler().experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag != _EventType.Allocation:
            events.append(AllocatorEvent(event.start_time_ns, 0, 0, event.name))
        elif (fields := event.extra_fields).device.type == "cpu":
            events.append(AllocatorEvent(event.start_time_ns, fields.ptr, fields.alloc_size))
    events.sort(key=lambda event: event.time)
