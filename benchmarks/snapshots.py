"""Play the requests in `torch.cuda.memory._dump_snapshot` files to the model of the caching allocator."""

import argparse
import pickle
from pathlib import Path
from typing import Any

from benchmarks.publish import markdown
from ckconf.devices.cuda.allocator import Block, CachingAllocator
from ckconf.devices.cuda.allocator_settings import MIB, AllocatorSettings

Segments = dict[int, tuple[int, int]]  # size and stream, by address


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"a snapshot holds only plain data, but this names {module}.{name}")


class _Resumed(CachingAllocator):
    """Begins with what was held when the recording began."""

    def adopt(self, address: int, size: int, stream: int, held: dict[int, int]) -> dict[int, Block]:
        small = size == 2 * MIB
        pool = self._pools[stream, small]
        self._reserve(size)
        rest, blocks = Block(pool, address, size), {}
        starts = sorted(each for each in held if address <= each < address + size)
        for start, following in zip(starts, [*starts[1:], address + size], strict=False):
            if start > rest.address:
                gap, rest = rest, rest.split(start - rest.address)
                pool.add(gap)
            wanted = self._settings.rounded(held[start])
            whole = not small and following - start - wanted <= MIB  # so small a remainder is not split off
            blocks[start], kept = rest, following - start if whole else wanted
            if kept == rest.size:
                return blocks
            rest = rest.split(kept)
        pool.add(rest)
        return blocks


def _at_start(snapshot: dict[str, Any], trace: list[dict[str, Any]]) -> tuple[Segments, dict[int, int]]:
    """A snapshot's segments are its final state, so the trace is undone."""
    segments, held = {}, {}
    for segment in snapshot["segments"]:
        address = segment["address"]
        segments[address] = segment["total_size"], segment["stream"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                held[address] = block["requested_size"]
            address += block["size"]
    for event in reversed(trace):
        if event["action"] == "alloc":
            del held[event["addr"]]
        elif event["action"] == "free_completed":
            held[event["addr"]] = event["size"]
        elif event["action"] == "segment_alloc":
            del segments[event["addr"]]
        elif event["action"] == "segment_free":
            segments[event["addr"]] = event["size"], event["stream"]
    return segments, held


def replay(snapshot: dict[str, Any]) -> tuple[int, int, int, int]:
    """The number of requests, and the reserved bytes: at first, at their peak, and as modelled."""
    trace = max(snapshot["device_traces"], key=len)
    segments, held = _at_start(snapshot, trace)
    model, live = _Resumed(AllocatorSettings()), {}
    for address, (size, stream) in segments.items():
        live |= model.adopt(address, size, stream, held)
    first = reserved = peak = model.reserved
    for event in trace:
        if event["action"] == "alloc":
            block = model.allocate(event["size"], event["stream"])
            assert block is not None
            live[event["addr"]] = block
        elif event["action"] == "free_completed":
            model.free(live.pop(event["addr"]))
        elif event["action"] == "segment_alloc":
            reserved += event["size"]
            peak = max(peak, reserved)
        elif event["action"] == "segment_free":
            reserved -= event["size"]
            model.empty_cache()
    return sum(event["action"] == "alloc" for event in trace), first, peak, model.peak_reserved


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.snapshots", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    rows = []
    for path in parser.parse_args().files:
        with path.open("rb") as file:
            requests, *sizes = replay(_DataOnly(file).load())
        rows.append(
            [path.name, requests, *(size // MIB for size in sizes), f"{sizes[2] / sizes[1] - 1:+z.2%}"]
        )
    print(
        markdown(["snapshot", "requests", "MiB reserved at first", "at the peak", "modelled", "error"], rows)
    )


if __name__ == "__main__":
    main()
