"""A model of torch's caching allocator for one CUDA device.

The allocator takes segments from the driver and cuts them into blocks. A freed block merges with its free
neighbours and stays cached, for its own stream and size class alone. Only when the driver has no more does
the allocator hand back the segments that are wholly free, and try again.
"""

from bisect import bisect_left, insort
from collections import defaultdict

from ckconf.devices.cuda.allocator_settings import GRANULE, MIB, AllocatorSettings
from ckconf.devices.requests import rounded_up

_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LEAST_WITH_OWN_SEGMENT = 10 * MIB
_DRIVER_PAGE = 2 * MIB
_SPAN = 1.125  # an expandable segment has addresses for this many times the device's memory
_ADDRESS_SPACE = 2**56  # between segments


class Block:
    """A stretch of a segment. One that is not `mapped` is address space with no memory behind it."""

    __slots__ = ("address", "after", "before", "free", "mapped", "pool", "size")

    def __init__(self, pool: "_Pool", address: int, size: int, mapped: bool = True) -> None:
        self.pool, self.address, self.size, self.mapped = pool, address, size, mapped
        self.free = True
        self.before: Block | None = None
        self.after: Block | None = None

    def split(self, size: int) -> "Block":
        """Keeps the first `size` bytes, and returns the rest as a free block."""
        rest = Block(self.pool, self.address + size, self.size - size, self.mapped)
        rest.before, rest.after = self, self.after
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb(self, following: "Block") -> None:
        self.size += following.size
        self.after = following.after
        if self.after is not None:
            self.after.before = self


class _Pool:
    """The free blocks of one stream and size class."""

    def __init__(self) -> None:
        self.cached: list[tuple[int, int, Block]] = []  # by size, then address
        self.unmapped: list[tuple[int, int, Block]] = []  # newest segment first: the driver's addresses fall

    def _place(self, block: Block) -> tuple[list[tuple[int, int, Block]], int]:
        return (
            (self.cached, block.size) if block.mapped else (self.unmapped, -(block.address // _ADDRESS_SPACE))
        )

    def add(self, block: Block) -> None:
        blocks, rank = self._place(block)
        insort(blocks, (rank, block.address, block))

    def remove(self, block: Block) -> None:
        blocks, rank = self._place(block)
        del blocks[bisect_left(blocks, (rank, block.address))]

    def merge_in(self, block: Block) -> Block:
        """Adds a block, joined with its neighbours of the same kind, and returns the whole."""
        before, after = block.before, block.after
        if after is not None and after.free and after.mapped == block.mapped:
            self.remove(after)
            block.absorb(after)
        if before is not None and before.free and before.mapped == block.mapped:
            self.remove(before)
            before.absorb(block)
            block = before
        self.add(block)
        return block


class CachingAllocator:
    """`capacity` is the most that the driver gives.

    Of two blocks that fit equally well, that of the older segment is taken, as in torch 2.14.
    """

    def __init__(self, settings: AllocatorSettings, capacity: float = float("inf")) -> None:
        self._settings, self._capacity = settings, capacity
        self._last_address = 0
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def allocate(self, nbytes: int, stream: int = 0) -> Block | None:
        """A block of at least `nbytes`, or None if the device is out of memory."""
        size = self._settings.rounded(nbytes)
        small = size <= _LARGEST_SMALL
        pool = self._pools[stream, small]
        block = self._best_fit(pool, size) or self._grow(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._grow(pool, size)
        if block is None:
            self.empty_cache()
            block = self._grow(pool, size)
        if block is None:
            return None
        pool.remove(block)
        spare = block.size - size
        if small or self._settings.expandable:
            splits = spare >= GRANULE
        else:
            splits = spare > _LARGEST_SMALL and size < self._settings.max_split_size
        if splits:
            pool.add(block.split(size))
        block.free = False
        self.allocated += block.size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.free = True
        block.pool.merge_in(block)

    def empty_cache(self) -> None:
        for (_, small), pool in self._pools.items():
            for _, _, block in list(pool.cached):
                if self._settings.expandable:
                    self._unmap(block, self._page(small))
                elif block.before is None and block.after is None:
                    self._release(block)

    def free_sizes(self) -> list[list[int]]:
        """The cached blocks of each pool, by which to see that a step has left the cache as it found it."""
        return [[size for size, _, _ in pool.cached] for pool in self._pools.values()]

    def _best_fit(self, pool: _Pool, size: int) -> Block | None:
        cached, settings = pool.cached, self._settings
        index = bisect_left(cached, (size,))
        if index == len(cached):
            return None
        # A block that can grow counts as the size that it can grow to.
        while settings.expandable and index + 1 < len(cached):
            if _reach(cached[index + 1][2]) >= _reach(cached[index][2]):
                break
            index += 1
        found, _, block = cached[index]
        limit = settings.max_split_size if size < settings.max_split_size else size + settings.max_oversize
        return block if found < limit else None

    def _grow(self, pool: _Pool, size: int) -> Block | None:
        """A free block of new memory, if the driver has it."""
        page = self._page(size <= _LARGEST_SMALL)
        if self._settings.expandable:
            return self._expand(pool, size, page)
        size = page if size < _LEAST_WITH_OWN_SEGMENT else rounded_up(size, _DRIVER_PAGE)
        return pool.merge_in(self._segment(pool, size)) if self._reserve(size) else None

    def _page(self, small: bool) -> int:
        return _SMALL_SEGMENT if small else self._settings.large_segment

    def _segment(self, pool: _Pool, size: int, mapped: bool = True) -> Block:
        self._last_address += _ADDRESS_SPACE
        return Block(pool, self._last_address, size, mapped)

    def _reserve(self, size: int) -> bool:
        if self.reserved + size > self._capacity:
            return False
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return True

    def _release(self, block: Block) -> None:
        block.pool.remove(block)
        self.reserved -= block.size

    def _release_oversize(self, pool: _Pool, size: int) -> bool:
        """Hands back blocks that may not be split: one that is large enough, or else the largest first."""
        limit = self._settings.max_split_size
        oversize = [] if self._settings.expandable else [b for found, _, b in pool.cached if found >= limit]
        wanted = max(size, limit)
        for block in [each for each in oversize if each.size >= wanted][:1] or oversize[::-1]:
            if wanted > 0:
                wanted -= block.size
                self._release(block)
        return wanted <= 0

    # Expandable segments: their pages are mapped as they are needed.

    def _expand(self, pool: _Pool, size: int, page: int) -> Block | None:
        """Maps pages into the lowest stretch of unused addresses that is long enough."""
        starts = (gap.before if gap.before and gap.before.free else gap for _, _, gap in pool.unmapped)
        block = next((start for start in starts if _unused_from(start, size)), None)
        if block is None:
            if size > self._capacity:
                return None
            span = int(min(self._capacity * _SPAN, _ADDRESS_SPACE // 2))
            block = pool.merge_in(self._segment(pool, rounded_up(span, page), mapped=False))
        while not block.mapped or block.size < size:
            gap = block.after if block.mapped else block
            assert gap is not None
            wanted = min(rounded_up(size - block.size * block.mapped, page), gap.size)
            if not self._reserve(wanted):
                return None
            pool.remove(gap)
            if wanted < gap.size:
                pool.add(gap.split(wanted))
            gap.mapped = True
            block = pool.merge_in(gap)
        return block

    def _unmap(self, block: Block, page: int) -> None:
        """Hands back the whole pages of a free block."""
        pool, offset = block.pool, block.address % _ADDRESS_SPACE
        start, stop = rounded_up(offset, page), (offset + block.size) // page * page
        if start >= stop:
            return
        pool.remove(block)
        if start > offset:
            head, block = block, block.split(start - offset)
            pool.add(head)
        if stop - start < block.size:
            pool.add(block.split(stop - start))
        block.mapped = False
        self.reserved -= block.size
        pool.merge_in(block)


def _reach(block: Block) -> int:
    return block.size + (block.after.size if block.after and not block.after.mapped else 0)


def _unused_from(block: Block | None, size: int) -> bool:
    while size > 0 and block is not None and block.free:
        size, block = size - block.size, block.after
    return size <= 0
