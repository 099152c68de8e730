"""The GPUs that can be named as a target or a budget, as rows of data.

`memory` is the total that CUDA reports to torch, which is less than the size on the box. It differs a little
between drivers, so each row has a low one among those that out-of-memory messages show. The rest is
from the document that the row names. Speeds are peaks, dense, with sums in float32.
"""

import re
from dataclasses import dataclass
from difflib import get_close_matches

_GIB = 2**30

CONTEXT_BYTES = _GIB  # for the CUDA context and its kernels, which torch's allocator cannot have
# What NCCL takes beside that for one communicator. It grows with the speed of the links between GPUs
# (github.com/NVIDIA/nccl/issues/986). Issue 964 there measures 688 MB on A100s with NVLink, and issue 864
# reports 1.6 GB, which is taken for the faster links of compute capability 9 and 10.
_NCCL_BYTES, _FAST_NCCL_BYTES = 688 * 2**20, int(1.6 * _GIB)


@dataclass(frozen=True)
class Card:
    name: str
    memory: int
    capability: tuple[int, int]  # picks the kernels
    multiprocessors: int  # sizes the scratch memory of some
    half_flops: float  # a second, on tensor cores
    float_flops: float
    bandwidth: float  # of its memory, in bytes a second
    cache: int  # the L2 that one multiprocessor reaches directly, which is half of an A100's and its heirs'
    host_link: float  # in bytes a second each way
    source: str

    @property
    def capacity(self) -> int:
        """What torch's allocator may take."""
        return self.capacity_among(1)

    def capacity_among(self, ranks: int) -> int:
        """What torch's allocator may take on each of that many ranks."""
        nccl = _FAST_NCCL_BYTES if self.capability[0] in (9, 10) else _NCCL_BYTES
        return self.memory - CONTEXT_BYTES - (nccl if ranks > 1 else 0)


_PCIE = {3: 15.75e9, 4: 31.5e9, 5: 63e9}  # 16 lanes, by generation

_ROWS = (
    # name, GiB, capability, multiprocessors, half and float TFLOP/s, GB/s, MiB of cache, PCIe, the document
    ("t4", 14.56, (7, 5), 40, 65, 8.1, 300, 4, 3, "T4 datasheet"),
    ("l4", 21.95, (8, 9), 58, 121, 30.3, 300, 48, 4, "L4 datasheet"),
    ("l40s", 44.31, (8, 9), 142, 362, 91.6, 864, 96, 4, "L40S datasheet"),
    ("a10g", 21.98, (8, 6), 80, 70, 35, 600, 6, 4, "A10G datasheet"),
    ("a100-40gb", 39.38, (8, 0), 108, 312, 19.5, 1555, 20, 4, "A100 datasheet, SXM"),
    ("a100-80gb", 79.14, (8, 0), 108, 312, 19.5, 2039, 20, 4, "A100 datasheet, SXM"),
    ("h100", 79.10, (9, 0), 132, 989, 67, 3350, 25, 5, "H100 datasheet, SXM"),
    ("h200", 139.72, (9, 0), 132, 989, 67, 4800, 25, 5, "H200 datasheet, SXM"),
    ("b200", 178.35, (10, 0), 148, 2250, 75, 7700, 63, 5, "Blackwell datasheet, HGX B200"),
    ("rtx3090", 23.56, (8, 6), 82, 71, 35.6, 936, 6, 4, "Ampere GA102 architecture whitepaper"),
    ("rtx4090", 23.52, (8, 9), 128, 165, 82.6, 1008, 72, 4, "Ada architecture whitepaper"),
    ("rtx5090", 31.35, (12, 0), 170, 209, 104.8, 1792, 96, 5, "RTX Blackwell architecture whitepaper"),
)

CARDS: dict[str, Card] = {
    name: Card(
        name,
        int(gib * _GIB),
        capability,
        count,
        half * 1e12,
        single * 1e12,
        gb * 1e9,
        l2 << 20,
        _PCIE[bus],
        paper,
    )
    for name, gib, capability, count, half, single, gb, l2, bus, paper in _ROWS
}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


def find_card(name: str) -> Card | None:
    """The card that a person means by `H100`, `rtx_4090` or `NVIDIA A100 80GB`."""
    return next((card for card in CARDS.values() if _plain(card.name) == _plain(name)), None)


def nearest_cards(name: str) -> str:
    """A sentence that offers cards for a name that is none."""
    plain = _plain(name[:100])
    begun = [each for each in CARDS if plain and (_plain(each).startswith(plain) or _plain(each) in plain)]
    close = begun or get_close_matches(plain, CARDS, n=3)
    return f"Did you mean {' or '.join(close)}?" if close else f"The cards are {', '.join(CARDS)}."
