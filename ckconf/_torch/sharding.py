"""Process groups, one of which connects nothing, and FSDP2's record of how it sharded a model."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckconf._torch.missing import ESTIMATES, SHARDING, explained, needed_for

_RANKS = "training on several ranks"
_MESHES = "estimates for several ranks"
# Groups are named by a counter, and C++ keeps one table of names for the whole process.
_NAMES_SKIPPED = 10**9
_REDUCTIONS = ("reduce_grads", "all_reduce_grads")
_REDUCER_RECORD = ("_static_graph_delay_allreduce_enqueued", "_has_rebuilt_buckets", "_lazy_init_ran")
_PENDING: dict[str, Callable[[], Any]] = {
    "unsharded_accumulated_grad": lambda: None,
    "_partial_reduce_output": lambda: None,
    "_partial_reduce_output_layout": dict,
}
_COMPRESSIONS = {"fp16_compress": torch.float16, "bf16_compress": torch.bfloat16}
_TABLES = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")


@contextmanager
def fake_world(size: int, device: torch.device) -> Iterator[None]:
    """This process is rank 0 of `size`, and each mesh is on `device`. A real group is hidden meanwhile."""
    with explained(_MESHES):
        from torch.testing._internal.distributed.fake_pg import FakeStore  # which registers the backend

        c10d: Any = dist.distributed_c10d
        rank = dist.get_rank() if dist.is_initialized() else -1
        state: dict[str, Any] = {name: {} for name in _TABLES}
        state |= {"_world": c10d._World(), "_group_count": c10d._group_count + _NAMES_SKIPPED}
        state |= {name: getattr(c10d, name) for name in ("_backend", "_default_pg_init_method")}
        with (
            patch.multiple(c10d, **state),
            patch.object(sys, "excepthook", sys.excepthook),
            _meshes_on(device),
        ):
            try:
                dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
                yield
            finally:
                for name in state["_pg_names"].values():
                    c10d._unregister_process_group(name)
                torch._C._distributed_c10d._set_global_rank(rank)


def _meshes_on(device: torch.device) -> Any:
    mesh_class = dist.device_mesh.DeviceMesh
    build = mesh_class.__init__

    def init(mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        build(mesh, device.type, *args, **kwargs)
        # DTensor caches meshes for good, by equality. A real one that equalled this would get its groups.
        root = kwargs.get("_root_mesh")
        names = getattr(mesh, "_dim_group_names", ())
        mesh._thread_id = ("fake", *names) if root is None else root._thread_id

    return patch.object(mesh_class, "__init__", init)


def collectives_begun() -> int:
    """By this process, in all its groups."""
    return sum(collectives_by_group().values())


@explained(_RANKS)
def collectives_by_group() -> dict[Any, int]:
    """In the order in which the groups were made. NCCL leaves sends and receives out of its count."""
    counts = {}
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        with suppress(RuntimeError):  # a backend that keeps no count
            counts[group] = group._get_sequence_number_for_group()
    return counts


@explained(_RANKS)
def default_store() -> Any:
    """Where the ranks met."""
    return dist.distributed_c10d._get_default_store()


@explained(_RANKS)
def group_named(name: str) -> Any:
    """It finds one that `fake_world` hides too, and raises `RuntimeError` for one that was destroyed."""
    c10d: Any = dist.distributed_c10d
    return c10d._resolve_process_group(name)


@contextmanager
def pickling_wrapped(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Of the two functions by which `all_gather_object` and its like turn objects into tensors and back."""
    with ExitStack() as stack:
        with explained(_MESHES):
            for name in ("_object_to_tensor", "_tensor_to_object") if dist.is_available() else ():
                function = getattr(dist.distributed_c10d, name)
                stack.enter_context(patch.object(dist.distributed_c10d, name, wrap(function)))
        yield


class Collective:
    """The arguments of an op of `c10d` or `_c10d_functional`, which name the same things differently."""

    _REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")

    @explained(_MESHES)
    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        self._given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        self.kind: str = op.overloadpacket.__name__.strip("_").replace("all_to_all", "alltoall")
        self.sent = next((value for name, value in self._given.items() if name.startswith("input")), args[0])
        self.root: int | None = self._given.get("root_rank", self._given.get("src"))
        self.shares: list[int] | None = self._given.get("input_split_sizes")
        self.lists_shares = "input_tensors" in self._given  # a tensor for each rank

    @property
    @explained(_MESHES)
    def group(self) -> Any:
        group = self._given.get("process_group", self._given.get("group_name"))
        if isinstance(group, torch.ScriptObject):
            return dist.ProcessGroup.unbox(group)
        return group_named(group) if isinstance(group, str) else group

    @property
    @explained(_MESHES)
    def reduction(self) -> str:
        how = self._given["reduce_op"]
        if isinstance(how, str):
            return how.lower()
        number = int(how.op() if callable(how.op) else how.op)
        return dict(enumerate(self._REDUCE_OPS)).get(number, "other")


@needed_for(ESTIMATES)
def in_fake_mode() -> bool:
    """DTensor works out shapes on fake tensors, which are no part of the step."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and in use only if it has been
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


@contextmanager
def fsdp_marks_undone(model: nn.Module) -> Iterator[None]:
    """Puts back what `fully_shard` changes outside the modules' attributes: their classes, and its table."""
    with explained(_MESHES):
        from torch.distributed._composable_state import _module_state_mapping as table

        before = [(module, type(module), table.get(module)) for module in model.modules()]
        try:
            yield
        finally:
            for module, kind, state in before:
                if type(module) is not kind:
                    module.__class__ = kind
                table.pop(module, None)
                table.update({} if state is None else {module: state})


def _groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


@explained(SHARDING)
def offloads_to_host(module: Any) -> bool:
    return any(
        each.offload_to_cpu for group in _groups_of(module._get_fsdp_state()) for each in group.fsdp_params
    )


@explained(SHARDING)
def is_resharded(module: Any) -> bool:
    return not all(group.is_unsharded for group in _groups_of(module._get_fsdp_state()))


def _fsdp_groups_among(modules: Iterable[nn.Module]) -> dict[Any, Any]:
    """Each group of weights, with a module that it belongs to."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = [each for each in modules if fsdp and isinstance(each, fsdp.FSDPModule)]
    return {group: module for module in sharded for group in _groups_of(module._get_fsdp_state())}


@explained(SHARDING)
def held_by_fsdp(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Shards, gathered weights and unreduced gradients. A module shows only one of the first two."""
    held = []
    for group in _fsdp_groups_among(modules):
        held.append(group._partial_reduce_output)
        for each in group.fsdp_params:
            held += [
                each.sharded_param,
                vars(each).get("_unsharded_param"),
                vars(each).get("unsharded_accumulated_grad"),
            ]
    return [each for each in held if each is not None]


@explained(SHARDING)
def reshard(modules: Iterable[nn.Module]) -> None:
    """FSDP2 leaves a root gathered after a forward alone, and any module if it is told to."""
    for module in _fsdp_groups_among(modules).values():
        module.reshard()


@explained(SHARDING)
def _take_pending(groups: Iterable[Any]) -> list[tuple[Any, str, Any]]:
    """Clears the gradients that await reduction, and returns each with its place."""
    places = []
    for group in groups:
        for owner in (group, *group.fsdp_params):
            places += [(owner, name, empty()) for name, empty in _PENDING.items() if name in vars(owner)]
            places += [(owner._unsharded_param, "grad", None)] if "_unsharded_param" in vars(owner) else []
    taken = [(owner, name, getattr(owner, name)) for owner, name, _ in places]
    for place in places:
        setattr(*place)
    return taken


@contextmanager
def fsdp_at_rest(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside, weights start as shards and no gradient awaits reduction. Afterwards both are as they were."""
    with explained(SHARDING):
        groups = _fsdp_groups_among(modules)
        gathered = [module for group, module in groups.items() if group.is_unsharded]

    reshard(modules)
    pending = _take_pending(groups)
    try:
        yield
    finally:
        _take_pending(groups)
        for owner, name, value in pending:
            setattr(owner, name, value)
    for module in gathered:  # not after an error, which the other ranks may not have met
        module.unshard()


@contextmanager
def reducers_kept_in_step(modules: Iterable[nn.Module]) -> Iterator[None]:
    """DDP's record of what its reducer has done outlasts the block, since nothing winds a reducer back."""
    replicas = [vars(each) for each in modules if isinstance(each, nn.parallel.DistributedDataParallel)]
    records = [{name: each[name] for name in _REDUCER_RECORD if name in each} for each in replicas]
    try:
        yield
    finally:
        for replica, record in zip(replicas, records, strict=True):
            replica.update(record)


@explained(SHARDING)
def communication_hooks(replica: nn.Module) -> list[Any]:
    """Those with which DDP reduces its buckets."""
    return [hook for hook, _ in cast(Any, replica)._comm_hooks]


def compressed_dtype(hook: Any) -> torch.dtype | None:
    """In which the hook sends gradients, if it is torch's compression hook or is wrapped by one."""
    name = getattr(hook, "__qualname__", "")
    return next((dtype for prefix, dtype in _COMPRESSIONS.items() if prefix in name), None)


@explained(SHARDING)
def dtypes_of_wrappers(modules: Sequence[nn.Module]) -> set[torch.dtype]:
    """Those in which FSDP2 or DDP has weights used, outputs returned or gradients sent."""
    settings = [module._get_fsdp_state()._mp_policy for module in _fsdp_groups_among(modules).values()]
    dtypes: set[torch.dtype] = set()
    for each in modules:
        if isinstance(each, nn.parallel.DistributedDataParallel):
            settings.append(each.mixed_precision)
            dtypes.update(filter(None, map(compressed_dtype, communication_hooks(each))))
    names = ("param_dtype", "reduce_dtype", "output_dtype")
    found = (getattr(each, name, None) for each in settings for name in names)
    return dtypes | {each for each in found if isinstance(each, torch.dtype)}


@explained(SHARDING)
def defers_reduction(model: nn.Module, switches: tuple[str, ...] = _REDUCTIONS) -> bool:
    """Whether FSDP2 is set as for a micro-batch that is not the last, as it is inside `no_sync`."""
    return not all(getattr(group, switch) for group in _all_groups(model) for switch in switches)


def keeps_whole_gradients(model: nn.Module) -> bool:
    """Unlike a model that only puts off the reduction across replicas."""
    return defers_reduction(model, ("reduce_grads",))


@contextmanager
def reducing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Sets FSDP2 for the last micro-batch or for an earlier one, and afterwards as it was."""
    switches = (*_REDUCTIONS, "reshard_after_backward") if enabled else _REDUCTIONS
    with ExitStack() as stack:
        with explained(SHARDING):
            for group, switch in product(_all_groups(model), switches):
                stack.callback(setattr, group, switch, getattr(group, switch))
                setattr(group, switch, enabled)
        yield


def _all_groups(model: nn.Module) -> list[Any]:
    return [group for module in fsdp_modules(model) for group in _groups_of(module._get_fsdp_state())]


@dataclass(frozen=True)
class FsdpCall:
    """One call of `fully_shard`, as its state remembers it."""

    state: Any

    @classmethod
    @explained(_MESHES)
    def all_in(cls, model: nn.Module) -> list["FsdpCall"]:
        """Children before their parents."""
        states = dict.fromkeys(module._get_fsdp_state() for module in fsdp_modules(model))
        return [cls(state) for state in reversed(states)]

    @property
    @explained(_MESHES)
    def mesh(self) -> Any:
        return next((group.mesh_info.mesh for group in _groups_of(self.state)), None)

    @explained(_MESHES)
    def undo(self) -> dict[tuple[nn.Module, str], Any]:
        """Gives the modules whole weights on the meta device, and returns how each had been split.

        Tensor parallelism stays. This is for a copy of the model and of its state.
        """
        from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
        from torch.distributed.tensor import DTensor

        self.state._pre_forward_hook_handle.remove()
        self.state._post_forward_hook_handle.remove()
        for module in self.state._modules:
            module.__class__ = type(module).__bases__[-1]
            del vars(module)[STATE_KEY], vars(module)[REGISTRY_KEY]
        placements = {}
        for each in (each for group in _groups_of(self.state) for each in group.fsdp_params):
            sharded = each.sharded_param
            whole = torch.empty(each._orig_size, dtype=sharded.dtype, device="meta")
            if each.is_dtensor:
                spec = getattr(each, "_unsharded_dtensor_spec", None) or each._tp_spec
                whole = DTensor(whole, spec, requires_grad=False)
            weight = nn.Parameter(whole, sharded.requires_grad)
            each._setattr_on_modules(weight)
            placements[each._module_info.module, each._module_info.param_name] = each.fsdp_placement
        return placements

    @explained(_MESHES)
    def repeat(self, mesh: Any, placements: dict[Any, Any], managed: set[Tensor]) -> None:
        """Calls `fully_shard` as before, on `mesh`. `managed` gains the weights that it shards."""
        from torch.distributed.fsdp import fully_shard

        state, modules = self.state, list(self.state._modules)
        splits = {getattr(module, name): placement for (module, name), placement in placements.items()}
        options = {"mp_policy": state._mp_policy, "shard_placement_fn": splits.get}
        options["ignored_params"] = {p for m in modules for p in m.parameters()} - splits.keys() - managed
        groups = _groups_of(state)
        for group in groups[:1]:
            after = group.post_forward_mesh_info
            reshard = after is not None and (after is group.mesh_info or after.shard_mesh_size)
            options["reshard_after_forward"] = None if state._auto_reshard_after_forward else reshard
            options["offload_policy"] = group.offload_policy
        fully_shard(modules if len(modules) > 1 else modules[0], mesh=mesh, **options)
        managed.update(getattr(module, name) for module, name in placements)
        for old, new in zip(groups, _groups_of(modules[0]._get_fsdp_state()), strict=False):
            for switch in (*_REDUCTIONS, "reshard_after_backward", "unshard_async_op"):
                setattr(new, switch, getattr(old, switch))

    @explained(_MESHES)
    def repeat_prefetching(self) -> None:
        """For when every call has been repeated."""
        module = self.state._modules[0]
        module.set_modules_to_forward_prefetch(
            [s._modules[0] for s in self.state._states_to_forward_prefetch]
        )
        module.set_modules_to_backward_prefetch(
            [s._modules[0] for s in self.state._states_to_backward_prefetch]
        )
