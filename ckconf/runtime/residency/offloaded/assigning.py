"""`one.data = other`, where either is offloaded. As without a policy, they share memory afterwards."""

from functools import cache, partial, wraps
from typing import Any

from torch import Tensor, nn

from ckconf._torch.compiler import explain_failures_on
from ckconf._torch.staging import STAGER_MODULE, stage_as
from ckconf._torch.swapping import intercept_sharing
from ckconf._torch.tensors import is_fake
from ckconf.runtime.layout import Layout
from ckconf.runtime.residency.offloaded.finding import is_movable, scales_of
from ckconf.runtime.residency.offloaded.imports import once_imported
from ckconf.runtime.residency.offloaded.moving import bring_back, followed_by_autograd, move_out, rebind
from ckconf.runtime.residency.offloaded.pager import Weight
from ckconf.runtime.residency.offloaded.sharing import (
    aliases_of,
    can_follow,
    extents_of,
    is_between_processes,
)
from ckconf.runtime.residency.offloaded.tensor import (
    Offloaded,
    class_for,
    make_plain,
    mapped,
    offloaded_tensor,
    part_of,
    set_data,
)
from ckconf.runtime.tensors import alias, is_wrapper, unseen

_NOT_COMPILED = (
    "`torch.compile(fullgraph=True)`, which `torch.cond` and `flex_attention` use, cannot trace a function "
    "that reads a tensor which `offload_weights` or `offload_optimizer` keeps off the device. Give it "
    "`tensor.clone()`, drop `fullgraph=True`, or make the call, such as `optimizer.step()`, inside "
    '`with torch.compiler.set_stance("force_eager"):`.'
)


def _to_offloaded(tensor: Offloaded, value: Tensor) -> None:
    """As in `model.to(...)` or when adapters are merged. `value` leaves the device, or `tensor` comes."""
    old = part_of(tensor)
    pager, weight = old.pager, old.weight
    if not is_movable(value) or is_fake(value) != old.is_fake or _is_tied_down(value):
        with unseen(old.is_fake):
            old.release()
        with followed_by_autograd([tensor]):
            make_plain(tensor, value)
        pager.replacements += 1  # it leaves at the next call, if it can by then
        return
    # When a model is moved or cast, the weights that are like this one follow.
    is_converted = (value.device, value.dtype) != (tensor.device, tensor.dtype)
    expected = sum(part.nbytes for part in pager.parts if part.device != value.device) if is_converted else 0
    source = value if value.is_leaf and not old.is_fake else alias(value)
    scales = [each for each in scales_of(tensor) if not isinstance(each, Offloaded)]
    move_out([(weight, [source, *scales])], pager, None, expected)
    set_data(tensor, source)
    old.join(pager, Weight())  # it may live on in a backup, which must not be fetched with the weight


def _is_tied_down(value: Tensor) -> bool:
    """As a slice of a flat buffer is."""
    found = aliases_of(extents_of([value])).items()
    return is_between_processes(value) or any(
        each.is_leaf and not can_follow(each, extent) for extent, some in found for each in some
    )


def _to_plain(tensor: Tensor, value: Offloaded) -> None:
    """Left to torch, `tensor` would get a storage without bytes."""
    part = part_of(value)
    if part.pager.is_host and isinstance(tensor, nn.Parameter):  # it would be fetched anew for every op
        set_data(tensor, value.plain_copy())
    elif part.is_fake or tensor.is_meta or is_wrapper(tensor):
        set_data(tensor, value)
    elif tensor.is_leaf:
        with followed_by_autograd([tensor]):
            rebind(tensor, part, Layout.of(value))
        set_data(tensor, value)
    else:
        bring_back([source := alias(value)])
        set_data(tensor, source)


def _as_subclass(kind: type[Tensor], data: Offloaded, require_grad: bool = False, **_: Any) -> Tensor:
    """A subclass of `Parameter` is made of another tensor's memory, as in `Params4bit(weight.data)`."""
    made = offloaded_tensor(part_of(data), Layout.of(data), class_for(kind)).requires_grad_(require_grad)
    return nn.Parameter(made, require_grad) if kind is nn.Parameter else made


def _convert_on_host(library: Any) -> None:
    """Before it saves, transformers splits and joins all weights at once, as its checkpoints have them."""
    if (convert := getattr(library, "revert_weight_conversion", None)) is None:
        return

    @wraps(convert)
    def on_host(model: nn.Module, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Offloaded) for each in state_dict.values()):
            state_dict = mapped(dict(state_dict), _on_host, Tensor)
        return convert(model, state_dict, *args, **kwargs)

    library.revert_weight_conversion = on_host


def _on_host(tensor: Tensor) -> Tensor:
    return (
        tensor.for_saving() if isinstance(tensor, Offloaded) else tensor.cpu() if tensor.is_cuda else tensor
    )


@cache
def _follow_assignments() -> None:
    """And the other code that takes a tensor's memory without asking its class."""
    intercept_sharing(Offloaded, _to_plain, _as_subclass)
    once_imported(STAGER_MODULE, partial(stage_as, Offloaded, Offloaded.for_saving))
    once_imported("transformers.modeling_utils", _convert_on_host)
    once_imported("torch._dynamo", partial(explain_failures_on, Offloaded, _NOT_COMPILED))


Offloaded.assign = staticmethod(_to_offloaded)  # type: ignore[assignment]
Offloaded.bring_back = staticmethod(bring_back)  # type: ignore[assignment]
Offloaded.follow_assignments = staticmethod(_follow_assignments)  # type: ignore[assignment]
