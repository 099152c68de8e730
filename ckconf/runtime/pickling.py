"""The one name by which a pickled model refers to ckconf's runtime: `empty`, then filled with plain data.

That is format 2. A class may move or be renamed, but its key here and the keys of its state must stay.

Format 1 names the classes themselves, in `wrapper`, `region`, `spec` and `offload.scheduler`, so they stay
importable from there. Its specs find the later fields' defaults on the class. `_load_wrapper` does the rest.
"""

import copyreg
from functools import partial
from typing import Any

from ckconf.runtime.offload import Offloader
from ckconf.runtime.region import Region, RuleRecord
from ckconf.runtime.residency.offloaded import Host, Pager
from ckconf.runtime.spec import GroupPlace, KeptOps, RegionSpec
from ckconf.runtime.wrapper import REDUCE_METHOD, Wrapper, _Reducer, _Replicator

_CLASSES: dict[str, type] = {
    "group": GroupPlace,
    "host": Host,
    "keep": KeptOps,
    "offloader": Offloader,
    "pager": Pager,
    "reducer": _Reducer,
    "region": Region,
    "replicator": _Replicator,
    "rule": RuleRecord,
    "spec": RegionSpec,
    "wrapper": Wrapper,
}


def empty(key: str) -> object:
    return object.__new__(_CLASSES[key])


def _reduce(key: str, instance: object) -> tuple[Any, ...]:
    return empty, (key,), instance.__getstate__()


def _load_wrapper(wrapper: Wrapper, state: dict[str, Any]) -> None:
    wrapper.load(state)
    if wrapper.active:  # a module of format 1 has no reducer
        vars(wrapper.module)[REDUCE_METHOD] = _Reducer(wrapper)


Wrapper.__setstate__ = _load_wrapper  # type: ignore[attr-defined]
for _key, _class in _CLASSES.items():
    copyreg.pickle(_class, partial(_reduce, _key))
