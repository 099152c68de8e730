"""`loading`: weights leave the device as they arrive on it, so a model never needs room for all of them.

A module is built before its parent, and frozen only once it has been loaded, so a policy cannot be put on a
model that is still arriving. `arrivals` sees each parameter come, and offloads it as `offload_weights` would.
`destinations` says which go where, from the whole model once that is known. `libraries` keeps transformers
and diffusers from taking the device's memory ahead of the weights. `install` then moves what the policy
wants elsewhere, and `held` has what else must be brought back before it.

The rules:
- A weight that nothing brings back is still right, only slower, since an offloaded tensor needs no region.
- A weight leaves only when nothing else lies in its memory or holds it in a graph.
- A model that has a policy is left alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from ckconf.cards import find_card
from ckconf.policy import Policy, PolicyLike, load_policy
from ckconf.policy.units import parse_size_or_share
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.residency.offloaded import expecting_state
from ckconf.transform.loading.arrivals import Arrivals
from ckconf.transform.loading.destinations import Destinations

# Shares of a device, within which a model that a script loads stays whole on it.
_BESIDE_A_POLICY = 0.25  # a text encoder or a VAE, which no policy will bring back
_BEFORE_A_PLAN = 0.8


@contextmanager
def loading(policy: PolicyLike | None, *, offload_dir: str | PathLike[str] | None = None) -> Iterator[None]:
    """A model that is built, loaded, quantized or moved to the device inside never needs room for it all.

    Its weights wait where the policy's `offload_weights` says, and the `apply` that follows brings in those
    that are to stay. Give both the same `offload_dir`. With `offload_optimizer`, the state that an optimizer
    loads inside waits on the host. With a policy that has neither key, this does nothing.
    """
    with _following(Destinations(Policy() if policy is None else load_policy(policy)), offload_dir):
        yield


@contextmanager
def loading_for_a_script(policy: Policy, offload_dir: str | None) -> Iterator[None]:
    """As `loading`, for code that may load other models too. The small ones stay on the device."""
    limit = policy.validate.budget or policy.validate.fits
    with _following(Destinations(policy, share=_BESIDE_A_POLICY, limit=_bytes_in(limit)), offload_dir):
        yield


@contextmanager
def loading_for_a_plan(budget: str | None, store: str | None, offload_dir: str | None) -> Iterator[None]:
    """Before the policy is known: only what has no room leaves. `store` is the plan's `offload_weights`."""
    spare: Kind | None = None if store == "none" else "disk" if store == "disk" else "cpu"
    with _following(
        Destinations(None, share=_BEFORE_A_PLAN, spare_store=spare, limit=_bytes_in(budget)), offload_dir
    ):
        yield


def _bytes_in(budget: int | str | None) -> int | None:
    """Of a size or a card. None for a share, of a peak that is not yet known."""
    if card := find_card(str(budget)):
        return card.capacity_among(1)
    size = parse_size_or_share(budget) if isinstance(budget, str) else budget
    return size if isinstance(size, int) else None


@contextmanager
def _following(destinations: Destinations, offload_dir: str | PathLike[str] | None) -> Iterator[None]:
    with ExitStack() as stack:
        if destinations.offloads_optimizer:
            stack.enter_context(expecting_state())
        if destinations.spare_store is not None:
            directory = None if offload_dir is None else Path(offload_dir)
            stack.enter_context(Arrivals(destinations, directory).following())
        yield
