"""Checks a device log against its trace, without trusting the allocator.

It rebuilds the order from the two files, whose formats are in docs/traces.md, and fails if memory
is handed out or given back while a stream may still touch it.
"""

from __future__ import annotations

import csv
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

ALIGNMENT = 256
PAGE = 2 << 20

# A trace row, and how many of its log entries have been read.
Time = tuple[int, int]
START: Time = (0, 0)
# For each stream, the time up to which its work is covered.
Clock = dict[str, Time]
Row = dict[str, str]
T = TypeVar("T")


class Violation(Exception):
    """The log shows something an allocator must never do."""


def join(into: Clock, other: Clock) -> None:
    for stream, time in other.items():
        into[stream] = max(into.get(stream, START), time)


class Ranges(Generic[T]):
    """Disjoint half-open address ranges, each with a value."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.items: list[tuple[int, int, T]] = []

    def _span(self, start: int, end: int) -> slice:
        first = bisect_right(self.starts, start) - 1
        if first < 0 or self.items[first][1] <= start:
            first += 1
        return slice(first, bisect_left(self.starts, end))

    def overlapping(self, start: int, end: int) -> list[tuple[int, int, T]]:
        return self.items[self._span(start, end)]

    def covered(self, start: int, end: int) -> int:
        return sum(min(b, end) - max(a, start) for a, b, _ in self.overlapping(start, end))

    def assign(self, start: int, end: int, value: T | None) -> None:
        """Give [start, end) this value; None erases it."""
        span = self._span(start, end)
        old = self.items[span]
        new = [] if value is None else [(start, end, value)]
        if old and old[0][0] < start:
            new.insert(0, (old[0][0], start, old[0][2]))
        if old and old[-1][1] > end:
            new.append((end, old[-1][1], old[-1][2]))
        self.items[span] = new
        self.starts[span] = [item[0] for item in new]


@dataclass
class Buffer:
    name: str
    size: int
    touches: Clock = field(default_factory=dict)
    users: set[str] = field(default_factory=set)
    live: bool = True


@dataclass
class Pages:
    """The physical memory of one commit, which is given back when its last mapping goes."""

    size: int
    mapped: int = 1


class Checker:
    def __init__(self) -> None:
        self.now = START
        self.host: Clock = {}
        self.streams: dict[str, Clock] = defaultdict(dict)
        self.trace_events: dict[str, Clock] = {}
        self.log_events: dict[str, Clock] = {}
        self.buffers: dict[str, Buffer] = {}
        self.tenants: Ranges[Buffer] = Ranges()
        self.mappings: Ranges[Pages] = Ranges()
        self.retired: Ranges[Pages] = Ranges()
        # Retired pages that have no new address yet, with their last tenants by offset.
        self.moving: deque[tuple[Pages, list[tuple[int, int, Buffer]]]] = deque()
        self.counts: Counter[str] = Counter()
        self.live = self.peak_live = self.committed = self.peak_committed = 0
        # Leaves out what one request took and gave back.
        self.peak_kept = 0

    def snapshot(self, stream: str) -> Clock:
        """All that has finished once `stream` has run what it holds now."""
        return {**self.streams[stream], stream: self.now}

    def require_vacant(self, start: int, end: int, stream: str | None) -> None:
        """Nothing can touch the range once `stream` (None: the host) gets this far."""
        seen = {} if stream is None else self.snapshot(stream)
        for _, _, tenant in self.tenants.overlapping(start, end):
            if tenant.live:
                raise Violation(f"overlaps live buffer {tenant.name}")
            for other, time in tenant.touches.items():
                if max(seen.get(other, START), self.host.get(other, START)) < time:
                    who = "the host" if stream is None else f"stream {stream}"
                    raise Violation(
                        f"{who} is not ordered after stream {other}, "
                        f"which may touch buffer {tenant.name} until row {time[0]}"
                    )

    def unmapped(self, entry: Row) -> tuple[int, int]:
        """The entry's range, which must be whole pages with nothing mapped there."""
        start, size = int(entry["address"], 0), int(entry["size"])
        if size <= 0 or size % PAGE or start % PAGE:
            raise Violation("the range is not whole 2 MiB pages")
        if self.mappings.covered(start, start + size) or self.retired.covered(start, start + size):
            raise Violation("the range is already mapped")
        return start, start + size

    def take(self, table: Ranges[Pages], entry: Row) -> list[tuple[int, int, Pages]]:
        """Remove the whole mappings that make up the entry's range."""
        start, size = int(entry["address"], 0), int(entry["size"])
        end = start + size
        found = table.overlapping(start, end)
        if (
            not found
            or (found[0][0], found[-1][1]) != (start, end)
            or table.covered(start, end) != size
        ):
            raise Violation("the range is not made of whole earlier mappings")
        table.assign(start, end, None)
        return found

    def unmap(self, table: Ranges[Pages], entry: Row) -> None:
        for start, end, pages in self.take(table, entry):
            self.require_vacant(start, end, None)
            self.tenants.assign(start, end, None)
            pages.mapped -= 1
            if not pages.mapped:
                self.committed -= pages.size

    def on_commit(self, op: Row, entry: Row) -> None:
        start, end = self.unmapped(entry)
        self.mappings.assign(start, end, Pages(end - start))
        self.committed += end - start
        self.peak_committed = max(self.peak_committed, self.committed)

    def on_decommit(self, op: Row, entry: Row) -> None:
        self.unmap(self.mappings, entry)

    def on_retire(self, op: Row, entry: Row) -> None:
        for start, end, pages in self.take(self.mappings, entry):
            tenants = self.tenants.overlapping(start, end)
            if any(tenant.live for _, _, tenant in tenants):
                raise Violation("a live buffer lies there")
            self.retired.assign(start, end, pages)
            self.moving.append(
                (
                    pages,
                    [(max(a, start) - start, min(b, end) - start, who) for a, b, who in tenants],
                )
            )
            pages.mapped += 1

    def on_remap(self, op: Row, entry: Row) -> None:
        start, end = self.unmapped(entry)
        while start < end:
            if not self.moving or start + self.moving[0][0].size > end:
                raise Violation("the range is not made of whole retired mappings")
            pages, tenants = self.moving.popleft()
            self.mappings.assign(start, start + pages.size, pages)
            for a, b, tenant in tenants:
                self.tenants.assign(start + a, start + b, tenant)
            start += pages.size

    def on_unmap(self, op: Row, entry: Row) -> None:
        self.unmap(self.retired, entry)

    def on_record(self, op: Row, entry: Row) -> None:
        self.log_events[entry["event"]] = self.snapshot(entry["stream"])
        if op["op"] not in ("record", "sync"):
            self.counts["event"] += 1

    def on_wait(self, op: Row, entry: Row) -> None:
        join(self.streams[entry["stream"]], self.log_events[entry["event"]])

    def on_stall(self, op: Row, entry: Row) -> None:
        join(self.host, self.log_events[entry["event"]])

    def on_place(self, op: Row, entry: Row) -> None:
        if op["op"] != "alloc":
            raise Violation("the row is not an allocation")
        buffer = self.buffers[op["id"]]
        if buffer.size == 0:
            return
        start = int(entry["address"], 0)
        end = start + buffer.size
        if start % ALIGNMENT:
            raise Violation(f"{start:#x} is not aligned to {ALIGNMENT}")
        if self.mappings.covered(start, end) != buffer.size:
            raise Violation("the range is not committed")
        self.require_vacant(start, end, op["stream"])
        self.tenants.assign(start, end, buffer)
        buffer.touches[op["stream"]] = self.now
        self.peak_kept = max(self.peak_kept, self.committed)

    def apply(self, op: Row) -> None:
        stream, name = op["stream"], op["id"]
        if stream:
            self.streams.setdefault(stream, {})
        if op["op"] == "alloc":
            size = -(-int(op["size"]) // ALIGNMENT) * ALIGNMENT
            self.buffers[name] = Buffer(name, size)
            self.live += size
            self.peak_live = max(self.peak_live, self.live)
        elif op["op"] == "use":
            self.buffers[name].users.add(stream)
        elif op["op"] == "free":
            buffer = self.buffers.pop(name)
            buffer.touches.update(dict.fromkeys(buffer.users | {stream}, self.now))
            buffer.live = False
            self.live -= buffer.size
        elif op["op"] == "record":
            self.trace_events[name] = self.snapshot(stream)
        elif op["op"] == "wait":
            join(self.streams[stream], self.trace_events[name])
        elif op["op"] == "sync":
            for each in [stream] if stream else list(self.streams):
                join(self.host, self.snapshot(each))
        else:
            raise Violation(f"row {self.now[0]}: unknown operation {op['op']!r}")

    def step(self, row: int, op: Row, entries: list[Row]) -> None:
        self.now = (row, 0)
        self.apply(op)
        for at, entry in enumerate(entries, start=1):
            self.now, action = (row, at), entry["action"]
            try:
                getattr(self, f"on_{action}")(op, entry)
            except Violation as cause:
                raise Violation(f"row {row}: {action}: {cause}") from None
            except (AttributeError, KeyError, ValueError) as cause:
                raise Violation(f"row {row}: {action}: malformed entry ({cause!r})") from None
            self.counts[action] += 1
        placed = sum(entry["action"] == "place" for entry in entries)
        if op["op"] == "alloc" and (placed > 1 or (placed == 0 and int(op["size"]))):
            raise Violation(f"row {row}: buffer {op['id']} was placed {placed} times")


def read(path: str) -> Iterator[Row]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        yield from csv.DictReader(file)


def check(trace: str, log: str) -> dict[str, float]:
    """Return the replay's figures, or raise Violation."""
    entries: dict[int, list[Row]] = defaultdict(list)
    last = 0
    for entry in read(log):
        if int(entry["row"]) < last:
            raise Violation(f"the log goes back from row {last} to row {entry['row']}")
        last = int(entry["row"])
        entries[last].append(entry)
    checker, row = Checker(), 0
    checker.step(0, {"op": "sync", "id": "", "stream": ""}, entries.pop(0, []))
    for row, op in enumerate(read(trace), start=1):
        checker.step(row, op, entries.pop(row, []))
    if entries:
        raise Violation(f"the log names row {min(entries)}, which the trace does not have")
    return {
        "operations": row,
        "peak_live_bytes": checker.peak_live,
        "peak_committed_bytes": checker.peak_committed,
        "peak_kept_bytes": checker.peak_kept,
        "overhead": round(checker.peak_committed / max(checker.peak_live, 1), 4),
        **{
            f"{name}s": checker.counts[name]
            for name in ("commit", "decommit", "event", "wait", "stall")
        },
    }
