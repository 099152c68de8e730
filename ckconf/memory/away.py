"""The weights that wait off the device. They are there between steps too, so no step's ledger has them."""

from collections import Counter
from collections.abc import Iterable

from ckconf import runtime
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.residency.offloaded import Host, Pager


def weights_away(regions: Iterable[runtime.Region], others: Iterable[Pager] = ()) -> Counter[Kind]:
    """Their bytes by kind of store. On a CPU, `cpu` moves nothing.

    `cpu` also has the most that `offload_optimizer` has held: gradients, state and an update's temporaries.
    """
    found: Counter[Kind] = Counter()
    regions, others = list(regions), set(others)
    hosts = {each for each in (*(region.host for region in regions), *others) if isinstance(each, Host)}
    found["cpu"] += sum(host.store.peak_bytes for host in hosts)
    for pager in {*(pager for region in regions for pager in region.pagers), *(others - hosts)}:
        kind = pager.store.kind
        found[kind] += sum(part.nbytes for part in pager.parts if kind == "disk" or not part.home.is_direct)
    return found
