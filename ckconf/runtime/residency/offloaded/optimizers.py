"""Keeps the state of the user's optimizers on the host. They need not have been seen before their step."""

import inspect
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any

from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckconf._torch.compiler import never_compiled
from ckconf._torch.optimizers import after_loading_state
from ckconf._torch.tensors import is_fake, tensors_sharing
from ckconf.errors import CkconfError
from ckconf.runtime.residency.offloaded.finding import is_movable, is_small_vector
from ckconf.runtime.residency.offloaded.gradients import slot_of
from ckconf.runtime.residency.offloaded.host import WORKING_OPTIMIZER, Host, is_off_host
from ckconf.runtime.residency.offloaded.imports import once_imported
from ckconf.runtime.residency.offloaded.moving import bring_back, offload
from ckconf.runtime.residency.offloaded.pager import Weight, is_any_running
from ckconf.runtime.residency.offloaded.room import OPTIMIZER, require_host_memory
from ckconf.runtime.residency.offloaded.stepping import defer_interrupts, deliver_interrupts, steps_running
from ckconf.runtime.residency.offloaded.tensor import Offloaded, has_no_data, part_of
from ckconf.runtime.tensors import unseen

# Their kernels take a tensor's memory without asking its class.
_OWN_KERNELS = ("apex.", "deepspeed.ops.", "torchao.optim", "transformer_engine.")
_TWO_MOMENTS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop)


@cache
def follow_optimizers() -> None:
    register_optimizer_step_pre_hook(never_compiled(_before_step))
    register_optimizer_step_post_hook(never_compiled(_after_step))
    after_loading_state(_keep_loaded_on_host)
    once_imported("bitsandbytes.optim.optimizer", _follow_bitsandbytes)


def _follow_bitsandbytes(module: ModuleType) -> None:
    """Its `load_state_dict` is its own, and would put all of the state on the device."""
    original = module.Optimizer8bit.load_state_dict
    if "move_to_device" not in inspect.signature(original).parameters:
        return

    @wraps(original)
    def load_state_dict(self: Any, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        original(self, state_dict, move_to_device=False)
        for parameter, state in _states(self) if move_to_device else ():
            for key in self.non_castable_tensor_keys & state.keys() if isinstance(parameter, Tensor) else ():
                state[key] = state[key].to(parameter.device)
                _keep_loaded_on_host(parameter, state[key])

    module.Optimizer8bit.load_state_dict = load_state_dict


_expecting: list[object] = []


@contextmanager
def expecting_state() -> Iterator[None]:
    """A trainer resumes before a policy goes on. State that is loaded inside the block waits on the host.

    Its optimizer's first step brings in whatever the policy has not asked for by then.
    """
    follow_optimizers()
    _expecting.append(token := object())
    try:
        yield
    finally:
        _expecting.remove(token)


class _Stepping(threading.local):
    optimizer: "weakref.ref[optim.Optimizer] | None" = None


_stepping = _Stepping()


class _NewState(dict[Any, Any]):
    """A parameter's state during its first step. Each tensor leaves as it is put in, so they never add up."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.is_complete = bool(items)  # an optimizer takes it for so once it has any entry
        self._optimizer = _stepping.optimizer
        self._parameter: Tensor | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._parameter is None and self._optimizer and (optimizer := self._optimizer()) is not None:
            owners = (each for each, state in reversed(optimizer.state.items()) if state is self)
            self._parameter = next(owners, None)
        try:
            _keep_on_host(self._parameter, value)
        except BaseException:
            if not self.is_complete:
                self.clear()
            raise
        super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


class _Data:
    """`Parameter.data` during a step, in which an optimizer may give a weight the memory of its state.

    No subclass sees that assignment, and the weight would be left with no memory on the device. If a step
    fails, this stays until the next has ended, which does no harm.
    """

    def __get__(self, parameter: Tensor | None, owner: type | None = None) -> Any:
        return inspect.getattr_static(Tensor, "data").__get__(parameter, owner)

    def __set__(self, parameter: Tensor, value: Tensor) -> None:
        plain = value.plain_copy() if isinstance(value, Offloaded) and value.part.pager.is_host else value
        inspect.getattr_static(Tensor, "data").__set__(parameter, plain)


def _host_of(parameter: Any) -> Host | None:
    slot = slot_of(parameter) if isinstance(parameter, Tensor) else None
    return slot.host if slot is not None and is_off_host(parameter) else None


def _keep_loaded_on_host(parameter: Tensor, value: Tensor) -> None:
    is_expected = bool(_expecting) or isinstance(parameter, Offloaded)
    _keep_on_host(parameter, value, Host() if is_expected and is_off_host(parameter) else None)


def _keep_on_host(parameter: Any, value: Any, spare: Host | None = None) -> None:
    """What shares its memory stays, since the other tensor would no longer see its updates."""
    if (host := _host_of(parameter) or spare) is None:
        return
    if isinstance(value, Offloaded):
        if (part := value.part).pager.is_host and part.pager is not host and spare is None:
            part.join(host, Weight())
            host.store.counted(part.home)
    elif (
        isinstance(value, Tensor)
        and not (isinstance(value, nn.Parameter) or value.requires_grad)
        and value.device == parameter.device
        and is_movable(value)
        and not is_small_vector(value)
        and is_fake(value) == has_no_data(parameter)
        and value is not parameter.grad
        and tensors_sharing(value.untyped_storage()) == 1
    ):
        offload([[value]], host)


def _parameters(optimizer: optim.Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])


def _states(optimizer: optim.Optimizer) -> list[tuple[Any, dict[Any, Any]]]:
    return [(key, state) for key, state in optimizer.state.items() if isinstance(state, dict)]


def _before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(getattr(optimizer, "state", None), dict):
        return
    _refuse_flat_buffers(optimizer)
    hosts = {each: host for each, _ in _parameters(optimizer) if (host := _host_of(each)) is not None}
    # The policy has been taken off these.
    left = (state for key, state in _states(optimizer) if key not in hosts and isinstance(key, Tensor))
    bring_back(
        v for state in left for v in state.values() if isinstance(v, Offloaded) and v.part.pager.is_host
    )
    if not hosts:
        return
    _refuse_own_kernels(optimizer)
    latest = next(reversed(optimizer.state.values()), None)
    if type(latest) is _NewState and not latest.is_complete and steps_running() == 1:
        latest.clear()  # the last step failed, perhaps as it made this
    _require_room(optimizer, hosts)
    weights = {part_of(p): host for p, host in hosts.items() if isinstance(p, Offloaded) and p.requires_grad}
    for part, host in weights.items():
        part.host = host
    if not is_any_running():  # as an optimizer in a gradient hook is
        for pager, is_unreal in {part.pager: part.is_fake for part in weights}.items():
            with unseen(is_unreal):
                pager.release_all()
    _gather_state(optimizer)
    if isinstance(optimizer.state, defaultdict) and optimizer.state.default_factory in (dict, _NewState):
        _stepping.optimizer, optimizer.state.default_factory = weakref.ref(optimizer), _NewState
    if any(type(each) is nn.Parameter for each in hosts) and "data" not in vars(nn.Parameter):
        nn.Parameter.data = _Data()  # type: ignore[assignment]
    defer_interrupts()


def _after_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    try:
        if isinstance(state := getattr(optimizer, "state", None), dict):
            if getattr(state, "default_factory", None) is _NewState:
                state.default_factory = dict  # type: ignore[attr-defined]
            for parameter, each in [item for item in state.items() if type(item[1]) is _NewState]:
                each.is_complete = True
                if steps_running() == 1:  # else a step around this one may go on with the object
                    state[parameter] = dict(each)
            _gather_state(optimizer)
    finally:
        if type(vars(nn.Parameter).get("data")) is _Data and steps_running() == 1:
            del nn.Parameter.data
        deliver_interrupts()


def _gather_state(optimizer: optim.Optimizer) -> None:
    """For state that is older than the policy, or that the optimizer has made in a way of its own."""
    for parameter, state in _states(optimizer):
        for value in state.values() if _host_of(parameter) else ():
            _keep_on_host(parameter, value)


def _require_room(optimizer: optim.Optimizer, hosts: dict[Tensor, Host]) -> None:
    """For the state that torch's optimizers are about to make. Any other is checked tensor by tensor."""
    nbytes = 0
    for parameter, group in _parameters(optimizer):
        is_new = parameter in hosts and parameter.requires_grad and not optimizer.state.get(parameter)
        if is_new and not has_no_data(parameter):
            if type(optimizer) in _TWO_MOMENTS:
                nbytes += (2 + bool(group.get("amsgrad"))) * parameter.nbytes
            elif type(optimizer) in (optim.SGD, optim.RMSprop):
                copies = (type(optimizer) is optim.RMSprop, group["momentum"], group.get("centered"))
                nbytes += sum(map(bool, copies)) * parameter.nbytes
    if nbytes:
        require_host_memory(
            nbytes, OPTIMIZER._replace(purpose=f" for the state of {type(optimizer).__name__}")
        )


def _refuse_own_kernels(optimizer: optim.Optimizer) -> None:
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith(_OWN_KERNELS):
            raise CkconfError(
                f"offload_optimizer: cpu cannot work with {kind.__module__}.{kind.__name__}, whose kernels "
                f"need the gradients and the state on the device. {WORKING_OPTIMIZER}, or take the key off."
            )


def _refuse_flat_buffers(optimizer: optim.Optimizer) -> None:
    if getattr(optimizer, "parameters_as_bucket_view", False) and any(
        isinstance(parameter, Offloaded) for parameter, _ in _parameters(optimizer)
    ):
        raise CkconfError(
            f"offload_weights cannot work with {type(optimizer).__name__}'s `parameters_as_bucket_view`, "
            "which keeps the weights in a buffer of its own. Set that to False."
        )
