"""What kind of op this is: its family, what it writes to, and whether it can be run again."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ckconf._torch.ops import OpOverload, entry_point_of, schema_of

_COLLECTIVE_NAMESPACES = frozenset(
    {
        "c10d",
        "_c10d_functional",
        "_c10d_functional_autograd",
        "c10d_functional",
        "_dtensor",
        "symm_mem",
        "fsdp",
    }
)
_MATMUL = re.compile(
    r"_?(add|badd|scaled_|grouped_|scaled_grouped_|int_|weight_int\dpack_)?b?mm(_v2|_activation|_for_cpu|_)?"
    r"|(add)?mv_?|v?dot|_trilinear|(mkldnn_)?linear|matmul"
)
_CONV = re.compile(
    r"_?(cudnn_|miopen_|mkldnn_)?convolution(_transpose|_overrideable)?|conv_tbc|conv(_transpose)?\dd"
)
_ATTENTION = re.compile(r".*(scaled_dot_product|(flash|efficient|cudnn|flex)_attention|flash_attn).*")
# The hub's builds add a hash to the namespace. The compiled ops have the short names, and Python's the long.
_FLASH_ATTN = re.compile(r"(\w*flash_attn\w*::|\w+::_flash_attn_)(varlen_)?(?P<way>forward|backward|fwd|bwd)")
# Recurrent kernels keep dropout state of their own.
_STATEFUL = re.compile(r".*(_rnn|lstm|_init_dropout_state).*")

# The commonest views, whose methods take the same arguments and half the time.
_METHODS = {
    op: getattr(torch.Tensor, schema_of(op).name.partition("::")[2])
    for op in (
        torch.ops.aten.t.default,
        torch.ops.aten.view.default,
        torch.ops.aten.transpose.int,
        torch.ops.aten.permute.default,
        torch.ops.aten.unsqueeze.default,
    )
}

# These return views, but their schemas don't say so.
_UNDECLARED_VIEWS = frozenset({"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"})
# These update running statistics, but their schemas don't say so.
_UNDECLARED_WRITES = re.compile(
    r"aten::((native|cudnn|miopen)_batch_norm|batch_norm_(gather|update)_stats.*)"
)
# Their kernels call a matmul, which obeys autocast unless the public op that led here has turned that off.
_CALLS_MATMUL = {
    "aten::_trilinear": "aten::bilinear",
    "aten::affine_grid_generator": "aten::affine_grid_generator",
    "aten::linalg_matrix_exp": "aten::linalg_matrix_exp",
}
_UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_OVERWRITES = frozenset(
    {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class OpFacts:
    op: object
    run: Callable[..., Any]
    name: str
    names: frozenset[str]  # all that `keep` may call it
    family: str | None
    ignorable: bool = False  # changes no storage and makes none
    reshapes: bool = False  # in place, which moves the tensor's version
    repeatable: bool = False
    writes: tuple[tuple[int, str], ...] = ()  # place and name of each argument that it writes to
    allocates: bool = False
    is_custom: bool = False  # not one of torch's own
    autocast_name: str | None = None  # if its kernel calls other ops: the op at which autocast meets it
    random: bool = False
    uninitialised: bool = False
    overwrites: bool = False  # reads nothing of what it writes to
    is_factory: bool = False  # reads at most the shape of its first argument
    reduces: bool = False
    is_batch_norm: bool = False
    draws_mask: bool = False  # fills a tensor with zeros and ones, as dropout does on a CPU


def flash_attn_pass(name: str) -> str | None:
    """Whether the op is flash-attn's "forward" or "backward", under whatever namespace it was built."""
    if (found := _FLASH_ATTN.fullmatch(name)) is None:
        return None
    return "backward" if found["way"] in ("backward", "bwd") else "forward"


def family_named(name: str) -> str | None:
    """The family of the op called `namespace::name`."""
    namespace, _, bare = name.partition("::")
    if namespace in _COLLECTIVE_NAMESPACES:
        return "collective"
    if _ATTENTION.fullmatch(name):
        return "attention"
    if namespace == "aten" and _CONV.fullmatch(bare):
        return "conv"
    if _MATMUL.fullmatch(bare) or "gemm" in bare:
        return "matmul"
    return None


def written_tensors(facts: OpFacts, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    """The dense tensors that this call of the op writes to."""
    for place, name in facts.writes:
        for tensor in flat_results(args[place] if place < len(args) else kwargs.get(name)):
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
                yield tensor


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, (tuple, list)):
        return [result]
    items: list[Any] = []
    for part in result:
        items += flat_results(part) if isinstance(part, (tuple, list)) else (part,)
    return items


# By identity, as an op's own hash is computed in Python. Each entry keeps its op alive.
_known: dict[int, OpFacts] = {}


def facts_of(op: object) -> OpFacts:
    return _known.get(id(op)) or _known.setdefault(id(op), _study(op))


def _study(op: object) -> OpFacts:
    if not isinstance(op, OpOverload):  # a higher-order op, such as flex_attention
        name = f"higher_order::{getattr(op, '__name__', op)}"
        return OpFacts(
            op=op, run=entry_point_of(op), name=name, names=frozenset({name}), family=family_named(name)
        )

    schema = schema_of(op)
    name, bare = schema.name, schema.name.partition("::")[2]
    is_aten = op.namespace == "aten"
    arguments = list(enumerate(schema.arguments))
    takes_tensors = [
        (place, argument.name) for place, argument in arguments if "Tensor" in str(argument.type)
    ]
    if op.namespace == "c10d":
        writes = takes_tensors
    elif _UNDECLARED_WRITES.fullmatch(name):
        writes = [(place, argument) for place, argument in takes_tensors if argument.startswith("running_")]
    else:
        writes = [
            (place, a.name) for place, a in arguments if a.alias_info is not None and a.alias_info.is_write
        ]
    allocates = any("Tensor" in str(result.type) and result.alias_info is None for result in schema.returns)
    only_reshapes = torch.Tag.inplace_view in op.tags and not bare.startswith("resize")
    family, is_custom = family_named(name), op.namespace not in ("aten", "prim")
    return OpFacts(
        op=op,
        run=_METHODS.get(op) or entry_point_of(op),
        name=name,
        names=frozenset({name, f"{name}.{schema.overload_name or 'default'}"}),
        family=family,
        ignorable=name in _UNDECLARED_VIEWS or only_reshapes or not (allocates or writes),
        reshapes=only_reshapes,
        repeatable=not (
            family == "collective"  # every rank would have to repeat it at the same moment
            or _STATEFUL.fullmatch(name)
            or torch.Tag.inplace_view in op.tags
            or any(argument.is_out for argument in schema.arguments)
        ),
        writes=tuple(writes),
        allocates=allocates,
        is_custom=is_custom,
        autocast_name=op.name() if is_custom else _CALLS_MATMUL.get(name),
        random=torch.Tag.nondeterministic_seeded in op.tags or not is_aten,
        uninitialised=is_aten and bare in _UNINITIALISED,
        overwrites=is_aten and bare in _OVERWRITES,
        is_factory=is_aten and (not takes_tensors or bare.endswith("_like") or bare.startswith("new_")),
        draws_mask=name == "aten::bernoulli_",
        reduces=torch.Tag.reduction in op.tags,
        is_batch_norm=op is torch.ops.aten.native_batch_norm.default,
    )
