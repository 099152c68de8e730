"""`offload_weights`: frozen weights wait off the device, and are paged in for each op that reads them.

An offloaded parameter is the object that it was, with its device, shape, dtype and attributes. Only its class
has changed, to `Offloaded` (tensor.py), which sees every op on it. A view of it is `Offloaded` too and takes
no memory, so autograd, a custom Function's `ctx` and a state dict can hold one. Any other op asks the `Pager`
(pager.py) for a copy on the device, and runs on that. So nothing has to bring a weight for a replay, a tile
or code outside the module, which is why this owner needs no row in `RESIDENCIES`.

The pager keeps the weights that were used last and fetches those that came next in the previous pass, on the
link's inbound stream, which offloaded activations use too. A `Part` is one storage of a weight, and its
`Home` (homes.py) is where the bytes wait: pinned memory, or a mapped file that has no name. A CPU computes on
the home itself, and paging is then advice to the kernel. moving.py turns tensors into offloaded ones and
back, and placing.py does so for a model.

The rules:
- The order of use decides only what is fetched early. An op gets the right values whatever the pager
  expected.
- A copy is released by dropping a reference to it, after the compute stream has been made to wait for its
  transfer. No storage is ever emptied under a tensor.
- The home has the values, unless an op has written to the copy. Such a copy stays until it has been written
  back.
- What is on the device follows from the order of ops alone, never from the link's speed. So a slow link costs
  time and never memory, and tensors without data give the peak of a real run.
- A tensor changes its class only once its new memory has the values, so a failure leaves every weight whole.
- Tensors that share bytes go on sharing them, whoever holds them: they move together or stay (sharing.py),
  and `.data =` joins them (assigning.py). Only a graph goes on with the old memory.
- Code that goes round the dispatcher gets valid memory or an error. See `Offloaded.data_ptr`.

`offload_optimizer` is built of the same parts. A hook (gradients.py) makes each gradient `Offloaded` as
autograd finishes it, and hooks on every optimizer (optimizers.py) do so for each tensor of state as it is
made or loaded. Their pager is the `Host` (host.py). Outside forward and backward it runs the elementwise ops
on them, and those that update an offloaded weight, on the host's memory with torch's CPU kernels
(host_ops.py). Any other op gets copies on the device, one tensor of a list at a time. So every op keeps its
meaning, and no optimizer, scaler or clipping has to be known or changed.
"""

from ckconf.runtime.residency.offloaded import assigning as assigning
from ckconf.runtime.residency.offloaded.finding import offloaded_weights
from ckconf.runtime.residency.offloaded.gradients import (
    bring_back_gradients,
    hostable,
    require_room_for_backward,
    require_room_to_train,
    unwatch,
    watch,
)
from ckconf.runtime.residency.offloaded.host import Host
from ckconf.runtime.residency.offloaded.late import note_block, take_late_weights
from ckconf.runtime.residency.offloaded.moving import bring_back, offload
from ckconf.runtime.residency.offloaded.optimizers import expecting_state, follow_optimizers
from ckconf.runtime.residency.offloaded.owners import refuse_other_optimizers, refuse_other_owners
from ckconf.runtime.residency.offloaded.pager import Pager, is_running, running
from ckconf.runtime.residency.offloaded.placing import (
    Placement,
    load_weights,
    place,
    placement_of,
    saved_weights,
    wanted_placement,
)
from ckconf.runtime.residency.offloaded.tensor import Offloaded, host_view, kind_of, part_of

__all__ = [
    "Host",
    "Offloaded",
    "Pager",
    "Placement",
    "bring_back",
    "bring_back_gradients",
    "expecting_state",
    "follow_optimizers",
    "host_view",
    "hostable",
    "is_running",
    "kind_of",
    "load_weights",
    "note_block",
    "offload",
    "offloaded_weights",
    "part_of",
    "place",
    "placement_of",
    "refuse_other_optimizers",
    "refuse_other_owners",
    "require_room_for_backward",
    "require_room_to_train",
    "running",
    "saved_weights",
    "take_late_weights",
    "unwatch",
    "wanted_placement",
    "watch",
]
