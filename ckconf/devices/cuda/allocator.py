"""A model of torch's caching allocator for one CUDA device.

The allocator takes segments from the driver and cuts them into blocks. A freed block merges with its free
neighbours and stays cached, for its own stream and size class alone. Only when the driver has no more does
the allocator hand back the segments that are wholly free, and try again.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from math import inf

from ckconf.devices.cuda.allocator_settings import GRANULE, MIB, AllocatorSettings
from ckconf.devices.requests import rounded_up

_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LEAST_WITH_OWN_SEGMENT = 10 * MIB
_DRIVER_PAGE = 2 * MIB
_SPAN = 1.125  # an expandable segment has addresses for this many times the device's memory
_ADDRESS_SPACE = 2**56  # between segments
_ADDRESS_BITS = 88

# A key that an allocation shares with its free, the bytes (0 for a free), and the stream.
Event = tuple[int, int, int]


class Block:
    """A stretch of a segment. One that is not `mapped` is address space with no memory behind it."""

    __slots__ = ("address", "after", "before", "mapped", "pool", "rank", "size")

    def __init__(self, pool: "_Pool", address: int, size: int, mapped: bool = True) -> None:
        self.pool, self.address, self.size, self.mapped = pool, address, size, mapped
        self.rank = 0  # its size and address as one number while it is cached, and else 0
        self.before: Block | None = None
        self.after: Block | None = None

    @property
    def free(self) -> bool:
        return bool(self.rank) or not self.mapped

    def split(self, size: int) -> "Block":
        """Keeps the first `size` bytes, and returns the rest as a block."""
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
        self.cached: list[Block] = []  # by size, then address
        self.ranks: list[int] = []  # theirs, to bisect
        self.unmapped: list[Block] = []  # newest segment first: the driver's addresses fall

    def add(self, block: Block) -> None:
        if block.mapped:
            block.rank = rank = block.size << _ADDRESS_BITS | block.address
            index = bisect_left(self.ranks, rank)
            self.ranks.insert(index, rank)
            self.cached.insert(index, block)
        else:
            self.unmapped.append(block)
            self.unmapped.sort(key=lambda each: (-(each.address // _ADDRESS_SPACE), each.address))

    def remove(self, block: Block) -> None:
        if block.mapped:
            index = bisect_left(self.ranks, block.rank)
            del self.ranks[index], self.cached[index]
            block.rank = 0
        else:
            self.unmapped.remove(block)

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

    def __init__(self, settings: AllocatorSettings, capacity: float = inf) -> None:
        self._settings, self._capacity = settings, capacity
        self._last_address = 0
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self._classes: dict[tuple[int, int], tuple[int, _Pool, float]] = {}
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.least_refused: float = inf  # the least capacity with which the driver would have given more

    def allocate(self, nbytes: int, stream: int = 0) -> Block | None:
        """A block of at least `nbytes`, or None if the device is out of memory."""
        live: dict[int, Block] = {}
        return live[0] if self.play([(0, nbytes, stream)], live) else None

    def free(self, block: Block) -> None:
        self.play([(0, 0, 0)], {0: block})

    def play(self, events: Iterable[Event], live: dict[int, Block]) -> bool:
        """Serves the events, with the blocks in `live` by key. Stops with False if memory runs out.

        A search plays a million events, so the usual case is written out here, which halves its time.
        """
        classes, allocated = self._classes, self.allocated
        takes_any_fit = not self._settings.expandable and self._settings.max_split_size == inf
        for key, nbytes, stream in events:
            if nbytes:
                size, pool, least_spare = classes.get((nbytes, stream)) or self._classify(nbytes, stream)
                ranks, cached = pool.ranks, pool.cached
                index = bisect_left(ranks, size << _ADDRESS_BITS)
                if takes_any_fit and index < len(ranks):
                    del ranks[index]
                    block = cached.pop(index)
                    block.rank = 0
                elif found := self._best_fit(pool, size, index) or self._new_block(pool, size):
                    pool.remove(block := found)
                else:
                    self.allocated = allocated
                    return False
                live[key] = block
                is_split = block.size - size >= least_spare
                allocated += size if is_split else block.size
                if allocated > self.peak_allocated:
                    self.peak_allocated = allocated
                if not is_split:
                    continue
                block = block.split(size)
            else:
                block = live.pop(key)
                allocated -= block.size
                ranks, cached = block.pool.ranks, block.pool.cached
                if (other := block.after) is not None and other.rank:
                    index = bisect_left(ranks, other.rank)
                    del ranks[index], cached[index]
                    block.absorb(other)
                if (other := block.before) is not None and other.rank:
                    index = bisect_left(ranks, other.rank)
                    del ranks[index], cached[index]
                    other.absorb(block)
                    block = other
            block.rank = rank = block.size << _ADDRESS_BITS | block.address
            index = bisect_left(ranks, rank)
            ranks.insert(index, rank)
            cached.insert(index, block)
        self.allocated = allocated
        return True

    def _classify(self, nbytes: int, stream: int) -> tuple[int, _Pool, float]:
        """A request's rounded size, its pool, and the least remainder that is split off its block."""
        size = self._settings.rounded(nbytes)
        small = size <= _LARGEST_SMALL
        if small or self._settings.expandable:
            least_spare: float = GRANULE
        else:
            least_spare = _LARGEST_SMALL + 1 if size < self._settings.max_split_size else inf
        found = self._classes[nbytes, stream] = size, self._pools[stream, small], least_spare
        return found

    def _new_block(self, pool: _Pool, size: int) -> Block | None:
        block = self._grow(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._grow(pool, size)
        if block is None:
            self.empty_cache()
            block = self._grow(pool, size)
        return block

    def empty_cache(self) -> None:
        for (_, small), pool in self._pools.items():
            for block in list(pool.cached):
                if self._settings.expandable:
                    self._unmap(block, self._page(small))
                elif block.before is None and block.after is None:
                    self._release(block)

    def free_sizes(self) -> list[list[int]]:
        """The cached blocks of each pool, by which to see that a step has left the cache as it found it."""
        return [[block.size for block in pool.cached] for pool in self._pools.values()]

    def _best_fit(self, pool: _Pool, size: int, index: int) -> Block | None:
        """`index` is that of the smallest cached block that is large enough."""
        cached, settings = pool.cached, self._settings
        if index == len(cached):
            return None
        # A block that can grow counts as the size that it can grow to.
        while settings.expandable and index + 1 < len(cached):
            if _reach(cached[index + 1]) >= _reach(cached[index]):
                break
            index += 1
        limit = settings.max_split_size if size < settings.max_split_size else size + settings.max_oversize
        return cached[index] if cached[index].size < limit else None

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
            self.least_refused = min(self.least_refused, self.reserved + size)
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
        oversize = [] if self._settings.expandable else [each for each in pool.cached if each.size >= limit]
        wanted = max(size, limit)
        for block in [each for each in oversize if each.size >= wanted][:1] or oversize[::-1]:
            if wanted > 0:
                wanted -= block.size
                self._release(block)
        return wanted <= 0

    # Expandable segments: their pages are mapped as they are needed.

    def _expand(self, pool: _Pool, size: int, page: int) -> Block | None:
        """Maps pages into the lowest stretch of unused addresses that is long enough."""
        starts = (gap.before if gap.before and gap.before.free else gap for gap in pool.unmapped)
        block = next((start for start in starts if _unused_from(start, size)), None)
        if block is None:
            if size > self._capacity:
                self.least_refused = min(self.least_refused, size)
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
