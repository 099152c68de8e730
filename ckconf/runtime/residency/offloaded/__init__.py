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
- Code that goes round the dispatcher gets valid memory or an error. See `Offloaded.data_ptr`.
"""

from ckconf.runtime.residency.offloaded.finding import offloaded_weights
from ckconf.runtime.residency.offloaded.late import note_block, take_late_weights
from ckconf.runtime.residency.offloaded.moving import bring_back, offload
from ckconf.runtime.residency.offloaded.owners import refuse_other_owners
from ckconf.runtime.residency.offloaded.pager import Pager, is_running, running
from ckconf.runtime.residency.offloaded.placing import (
    load_weights,
    place,
    placement_of,
    saved_weights,
    wanted_placement,
)
from ckconf.runtime.residency.offloaded.tensor import Offloaded, host_view, kind_of, part_of

__all__ = [
    "Offloaded",
    "Pager",
    "bring_back",
    "host_view",
    "is_running",
    "kind_of",
    "load_weights",
    "note_block",
    "offload",
    "offloaded_weights",
    "part_of",
    "place",
    "placement_of",
    "refuse_other_owners",
    "running",
    "saved_weights",
    "take_late_weights",
    "wanted_placement",
]
