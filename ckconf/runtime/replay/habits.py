"""What a region's earlier calls have shown about its forward.

A habit decides only what is copied or watched beforehand. A call that breaks one is still noticed.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(slots=True)
class Habits:
    # Tensors that change in place during or after a call, and so are copied as a call begins.
    written: set[Hashable] = field(default_factory=set)
    # Parameters whose version moves though their values stay, with the versions known to be alike.
    rebound: dict[Hashable, range] = field(default_factory=dict)
    # Tensor attributes that forward replaces, and whether it has so far done so without reading them.
    replaced: dict[Hashable, bool] = field(default_factory=dict)
    touches_parameters: bool = False  # so each is guarded in every call, not only in checked ones
    # Inputs that an outer region makes again: the path, a tensor with its version counter, and its version.
    lent: deque[tuple[Hashable, Tensor, int]] = field(default_factory=lambda: deque(maxlen=16))
    communicates: bool = False  # with other ranks, so each call is replayed once and to its end
    cleans_up: bool = False  # it joins a stream or puts a global setting back, so a replay runs to its end
    takes_data: bool = False  # its code has `x.data`
    calls_cached: bool = False  # its code has a function under `lru_cache`
    has_fast_paths: bool = False  # it has one of torch's own attention layers
    has_unused_results: bool = False  # a backward has passed a compiled call without one of them
    seeds: bool = False  # so it may use a generator and leave it as it was
    takes_gradients: bool = False  # its code has `x.grad` or `x.zero_grad`
    draws_from_python: bool = False
    draws_from_torch: bool = False  # from the CPU's generator
    is_noisy: bool = False  # a recomputed tensor has differed by what may be a kernel's noise
    may_drop_outputs: bool = True
    will_adapt: bool = False  # the latest call found something that the next will handle differently
