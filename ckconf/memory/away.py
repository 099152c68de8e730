"""The weights that wait off the device. They are there between steps too, so no step's ledger has them."""

from collections import Counter
from collections.abc import Iterable

from ckconf import runtime
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.residency.offloaded import Pager


def weights_away(regions: Iterable[runtime.Region], others: Iterable[Pager] = ()) -> Counter[Kind]:
    """Their bytes by kind of store. On a CPU, `cpu` moves nothing."""
    found: Counter[Kind] = Counter()
    for pager in {*(region.pager for region in regions if region.pager is not None), *others}:
        kind = pager.store.kind
        found[kind] += sum(part.nbytes for part in pager.parts if kind == "disk" or not part.home.is_direct)
    return found
