"""What running a step on tensors without data needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from ckconf._torch.missing import ESTIMATES, POLICIES, needed_for, private
from ckconf._torch.ops import OpOverload

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
else:  # tensors with no memory
    FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor", ESTIMATES)
    FakeTensorMode = private("torch._subclasses.fake_tensor.FakeTensorMode", ESTIMATES)

# How kernels read strides, and how a pointwise one lays out its result.
suggest_memory_format = private("torch._prims_common.suggest_memory_format", ESTIMATES)
pointwise_strides = private("torch._prims_common.compute_elementwise_output_strides", ESTIMATES)

# How torch says that shapes alone don't give an op's result.
NEEDS_VALUES = tuple(
    private(f"torch._subclasses.fake_tensor.{name}Exception", ESTIMATES)
    for name in ("DataDependentOutput", "DynamicOutputShape", "UnsupportedOperator")
)

# The pieces of a tensor subclass that has no data: there is no public way to build one.
_DATALESS = "estimates, plans and `mode: chunked_loss`"
make_wrapper_subclass = private("torch.Tensor._make_wrapper_subclass", _DATALESS)
no_torch_function = private("torch._C._disabled_torch_function_impl", ESTIMATES)
share_storage = private("torch._functionalize_unsafe_set", ESTIMATES)
# A kernel that is called past the dispatcher then raises, where it would follow a null pointer.
forbid_data_access = private("torch._C._set_throw_on_mutable_data_ptr", _DATALESS)

_is_wrapper_subclass = private("torch.utils._python_dispatch.is_traceable_wrapper_subclass", ESTIMATES)


@contextmanager
@needed_for(ESTIMATES)
def without_dispatch() -> Iterator[None]:
    """For real work in the middle of a trace, which no mode may see and autocast may not alter."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


@needed_for(ESTIMATES)
def below_autograd() -> Any:
    """Lets an op reach the dispatch mode whole, where the CPU's autograd kernel would take it apart."""
    return torch._C._AutoDispatchBelowAutograd()


@needed_for(ESTIMATES)
def current_stream_id(device: torch.device) -> int:
    """A tenth of the time of `torch.cuda.current_stream`. The default stream is 0."""
    return torch._C._cuda_getCurrentStream(device.index or 0)[0]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@needed_for(POLICIES)
def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


@needed_for(ESTIMATES)
def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@needed_for(ESTIMATES)
def running_node_name() -> str:
    node = torch._C._current_autograd_node()
    return "" if node is None else type(node).__name__  # a custom Function may have set `ctx.name`


@contextmanager
@needed_for("putting a model back after a trial step")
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


@needed_for(ESTIMATES)
def is_only_composite(op: OpOverload) -> bool:
    """Whether the op is made of other ops on every device."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA")
    return [torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys] == [
        True,
        False,
        False,
    ]


def taking_a_generator(op: OpOverload) -> OpOverload | None:
    """The overload that has the op's arguments, and the keyword `generator`."""

    def others(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        has_one = any(a.name == "generator" and a.kwarg_only for a in overload._schema.arguments)
        if has_one and others(overload) == others(op):
            return overload  # type: ignore[no-any-return]
    return None


@needed_for(ESTIMATES)
def kernel_of(op: OpOverload, key: str, *args: Any, **kwargs: Any) -> Any:
    """Calls the kernel that is registered for a dispatch key, whatever the arguments are."""
    return op._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """What a wrapper subclass (a DTensor, a torchao weight) is made of; empty for any other tensor."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or not _is_wrapper_subclass(tensor):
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
@needed_for(ESTIMATES)
def temporary_kernels() -> Iterator[torch.library.Library]:
    """A library whose kernels are gone on exit. A plain one keeps them until it is collected."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


@cache
@needed_for(ESTIMATES)
def autocast_overloads(device_type: str) -> frozenset[OpOverload]:
    """The ops that autocast acts on for "CPU" or "CUDA". Only the dispatcher has the list."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type}")
    parts = [name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")]
    return frozenset(getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts)


@contextmanager
@needed_for(ESTIMATES)
def without_onednn() -> Iterator[None]:
    """The public `mkldnn.flags` resets three other settings as well."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


@needed_for(ESTIMATES)
def convolution_backend(input: torch.Tensor, weight: torch.Tensor, *settings: Any) -> tuple[str, bool]:
    """The name of the backend that a convolution takes, and whether it works channels last."""
    backend = torch._C._select_conv_backend(input, weight, None, *settings)
    layout = torch._C._conv_determine_backend_memory_format(input, weight, backend)
    # The enumeration has no name for oneDNN's transposed convolution.
    return backend.name.replace("???", "MkldnnTranspose"), layout != torch.contiguous_format


@needed_for("estimates for several ranks")
def finished_collective(op: OpOverload, args: Any) -> Any:
    """What a c10d op returns: some of its leading arguments, then a handle to wait on."""
    if not op._schema.returns:
        return None
    work = torch._C._distributed_c10d.FakeWork().boxed()
    results = (*args[: len(op._schema.returns) - 1], work)
    return results if len(results) > 1 else work
