#!/usr/bin/env python3
"""Write a spool's unread records to standard output, as `oplog-spool export` does.

This follows format-spec.md and shares no code with the crate. It changes nothing, and
expects a spool that is not in use. Compressed blocks need `pip install lz4`.
"""

import argparse
import mmap
import re
import struct
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

VERSION = 1
VERSION_WITH_CONSUMERS = 2
REMOVED = 1
META = struct.Struct("<8sI16sQQQQQ")
SLOT = struct.Struct("<16sQQII")
SLOT_OFFSETS = (0, 4096, 8192, 12288)
SEGMENT = struct.Struct("<8sI16sQQI")
SEGMENT_NAME = re.compile(r"([0-9]{20})-([0-9]{20})\.seg")
FRAME = struct.Struct("<II3sB")
MARK_OFFSET = 8
BLOCK = struct.Struct("<III")
MAX_BODY = 1 << 26
WHOLE, FIRST, INSIDE, LAST, HOLE, COMPRESSED = range(1, 7)


class SpoolError(Exception):
    """The spool cannot be read any further."""


@dataclass(frozen=True)
class Checkpoint:
    """What `meta`, `cursor` and the consumers' files say together."""

    spool_id: bytes
    first_segment: int
    meta_write_seq: int
    read_seq: int
    synced_seq: int
    positions: dict[str, int]


@dataclass(frozen=True)
class Cursor:
    """What the slots of the cursor, or of a consumer's file, say together."""

    read_seq: int
    synced_seq: int
    flags: int


@dataclass(frozen=True, order=True)
class Segment:
    number: int
    first_seq: int
    path: Path


@dataclass(frozen=True)
class Entry:
    """One record, or a hole, which has no document."""

    seqs: range
    document: bytes | None
    ends_batch: bool


def u32(data: bytes | mmap.mmap, offset: int = 0) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


def ends_in_its_crc(data: bytes) -> bool:
    return zlib.crc32(data[:-4]) == u32(data, len(data) - 4)


def read_cursor(path: Path, slot_id: bytes) -> Cursor:
    data = path.read_bytes()
    if len(data) < SLOT_OFFSETS[-1] + SLOT.size:
        raise SpoolError(f"{path.name} is too short")
    slots = []
    for position, offset in enumerate(SLOT_OFFSETS):
        slot = SLOT.unpack_from(data, offset)
        is_possible = position >= 2 or slot[1] <= slot[2] + 1
        if is_possible and ends_in_its_crc(data[offset : offset + SLOT.size]):
            slots.append(slot)
    if not slots:
        raise SpoolError(f"{path.name} has no valid slot")
    slot_ids, read_seqs, synced_seqs, flags, _ = zip(*slots, strict=True)
    if set(slot_ids) != {slot_id}:
        raise SpoolError(f"{path.name} belongs to another spool or consumer")
    return Cursor(max(read_seqs), max(synced_seqs), max(flags))


def read_consumers(directory: Path, spool_id: bytes, names: bytes) -> dict[str, Cursor]:
    consumers = {}
    while names and (length := names[0]):
        name, names = names[1 : 1 + length], names[1 + length :]
        slot_id = (u32(spool_id) ^ zlib.crc32(name)).to_bytes(4, "little") + spool_id[4:]
        cursor = read_cursor(directory / f"consumer-{name.hex()}", slot_id)
        consumers[name.decode(errors="replace")] = cursor
    return consumers


def read_checkpoint(directory: Path) -> Checkpoint:
    meta = (directory / "meta").read_bytes()
    if len(meta) < META.size + 4 or not meta.startswith(b"OPSPLMET"):
        raise SpoolError("meta is damaged, or is not a spool's")
    _, version, spool_id, write_seq, read_seq, first_segment, *_ = META.unpack_from(meta)
    if version not in (VERSION, VERSION_WITH_CONSUMERS):
        raise SpoolError(f"meta has the unknown format version {version}")
    if not ends_in_its_crc(meta) or not 1 <= read_seq <= write_seq + 1:
        raise SpoolError("meta is damaged")

    cursor = read_cursor(directory / "cursor", spool_id)
    names = meta[META.size :] if version == VERSION_WITH_CONSUMERS else b""
    consumers = read_consumers(directory, spool_id, names)
    stored = {name: it.read_seq for name, it in consumers.items() if not it.flags & REMOVED}
    read_seq = max(read_seq, cursor.read_seq, min(stored.values(), default=0))
    return Checkpoint(
        spool_id,
        first_segment,
        meta_write_seq=write_seq,
        read_seq=read_seq,
        synced_seq=max(write_seq, *(it.synced_seq for it in [cursor, *consumers.values()])),
        positions={name: max(seq, read_seq) for name, seq in stored.items()},
    )


def list_segments(directory: Path, first_segment: int) -> list[Segment]:
    segments = sorted(
        Segment(int(name[1]), int(name[2]), path)
        for path in directory.iterdir()
        if (name := SEGMENT_NAME.fullmatch(path.name)) and int(name[1]) >= first_segment
    )
    for before, after in zip(segments, segments[1:], strict=False):
        if after.number == before.number or after.first_seq < before.first_seq:
            raise SpoolError(f"{after.path.name} cannot follow {before.path.name}")
    return segments


def decode_record(seq: int, kind: int, document: bytes) -> Entry | None:
    if not WHOLE <= kind <= LAST or len(document) < 5:
        return None
    if u32(document) != len(document) or document[-1] != 0:
        return None
    return Entry(range(seq, seq + 1), document, ends_batch=kind in (WHOLE, LAST))


def decompress(data: bytes, size: int) -> bytes | None:
    try:
        import lz4.block  # type: ignore[import-untyped]
    except ImportError:
        raise SpoolError("this spool is compressed: run `pip install lz4`") from None
    try:
        plain: bytes = lz4.block.decompress(data, uncompressed_size=size)
    except lz4.block.LZ4BlockError:
        return None
    return plain if len(plain) == size else None


def decode_block(seq: int, body: bytes) -> list[Entry]:
    if len(body) < BLOCK.size:
        return []
    _, count, size = BLOCK.unpack_from(body)
    plain = decompress(body[BLOCK.size :], size) if size <= MAX_BODY + 1 else None
    entries: list[Entry] = []
    offset = 0
    while plain and offset < size:
        end = offset + 1 + u32(plain, offset + 1)
        entry = decode_record(seq + len(entries), plain[offset], plain[offset + 1 : end])
        if entry is None:
            return []
        entries.append(entry)
        offset = end
    return entries if len(entries) == count else []


def decode_body(seq: int, kind: int, body: bytes) -> list[Entry]:
    """Return a frame's entries, or none if the body does not fit its kind."""
    if kind == COMPRESSED:
        return decode_block(seq, body)
    if kind == HOLE:
        count = int.from_bytes(body[4:], "little") if len(body) == 12 else 0
        return [Entry(range(seq, seq + count), None, ends_batch=True)] if count else []
    record = decode_record(seq, kind, body)
    return [record] if record else []


@dataclass(frozen=True)
class Frames:
    """The frames of a segment whose header is right."""

    data: mmap.mmap
    first_seq: int
    mark: bytes
    salt: int

    def at(self, offset: int) -> tuple[list[Entry], int]:
        """Return the entries of a frame, or none unless it is intact, and its end."""
        start = offset + FRAME.size
        length = u32(self.data, start)
        end = start + length
        if not 5 <= length <= MAX_BODY or end > len(self.data):
            return [], end
        checksum, index, mark, kind = FRAME.unpack_from(self.data, offset)
        body = self.data[start:end]
        seed = (self.salt ^ offset ^ (index * 0x9E3779B1) ^ (kind << 29)) % 2**32
        if mark != self.mark or zlib.crc32(body, seed) != checksum:
            return [], end
        return decode_body(self.first_seq + index, kind, body), end

    def resume(self, offset: int, seq: int) -> tuple[list[Entry], int]:
        """Search from `offset` for an intact frame that starts at `seq` or later."""
        found = offset + MARK_OFFSET
        while (found := self.data.find(self.mark, found + 1)) >= 0:
            entries, end = self.at(found - MARK_OFFSET)
            if entries and entries[0].seqs.start >= seq:
                return entries, end
        return [], len(self.data)

    def entries(self, needed: int) -> Iterator[Entry]:
        """Yield entries up to the first damage that is not wholly before `needed`."""
        offset, seq = SEGMENT.size, self.first_seq
        while True:
            entries, end = self.at(offset)
            if not entries or entries[0].seqs.start != seq:
                if seq >= needed:
                    return
                entries, end = self.resume(offset, seq)
                if not entries or entries[0].seqs.start > needed:
                    return
            yield from entries
            offset, seq = end, entries[-1].seqs.stop


def read_segment(segment: Segment, spool_id: bytes, needed: int) -> Iterator[Entry]:
    with segment.path.open("rb") as file:
        header = file.read(SEGMENT.size)
        if len(header) < SEGMENT.size or not ends_in_its_crc(header):
            return
        *identity, salt = SEGMENT.unpack(header)
        if identity != [b"OPSPLSEG", VERSION, spool_id, segment.number, segment.first_seq]:
            raise SpoolError(f"the header of {segment.path.name} is another segment's")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield from Frames(data, segment.first_seq, spool_id[:3], salt).entries(needed)


def holder(segments: list[Segment], seq: int) -> int:
    """Return the position of the segment that holds `seq`, or -1."""
    return sum(segment.first_seq <= seq for segment in segments) - 1


def needed_segments(directory: Path, checkpoint: Checkpoint) -> list[Segment]:
    """Return the segments from the one that holds R or S on, or refuse as opening does."""
    segments = list_segments(directory, checkpoint.first_segment)
    synced = checkpoint.synced_seq
    oldest = min(checkpoint.read_seq, synced)
    first, last = holder(segments, oldest), holder(segments, synced)
    drained = checkpoint.read_seq > synced
    if first < 0 and not (drained and checkpoint.meta_write_seq == synced):
        raise SpoolError(f"no segment holds record {oldest}")
    for later in segments[last + 1 :]:
        # Only for the error that a foreign header raises.
        next(read_segment(later, checkpoint.spool_id, later.first_seq), None)
    if first < 0:
        return segments
    if segments[last].number - segments[first].number != last - first:
        raise SpoolError(f"a segment is missing between records {oldest} and {synced}")
    entries = read_segment(segments[last], checkpoint.spool_id, synced)
    if not any(synced in entry.seqs for entry in entries):
        raise SpoolError(f"record {synced} is damaged or missing in {segments[last].path.name}")
    return segments[first:]


def read_log(directory: Path, checkpoint: Checkpoint) -> Iterator[Entry]:
    """Yield the log's entries, from R or from the one after S if that comes first."""
    synced = checkpoint.synced_seq
    seq = min(checkpoint.read_seq, synced + 1)
    segments = needed_segments(directory, checkpoint)
    where = "the spool"
    for position, segment in enumerate(segments):
        if segment.first_seq > seq or segment.number != segments[0].number + position:
            break
        where = segment.path.name
        is_last = position + 1 == len(segments)
        limit = 2**63 if is_last else segments[position + 1].first_seq
        # Past S, a batch counts only once its end is found.
        batch: list[Entry] = []
        for entry in read_segment(segment, checkpoint.spool_id, seq):
            if entry.seqs.stop > limit:
                break
            if entry.seqs.stop <= seq:
                continue
            batch.append(entry)
            if entry.ends_batch or entry.seqs.start <= synced:
                yield from batch
                batch.clear()
                seq = entry.seqs.stop
    if seq <= synced:
        raise SpoolError(f"record {seq} is damaged or missing in {where}")


def unread_records(directory: Path, consumer: str | None) -> Iterator[bytes]:
    checkpoint = read_checkpoint(directory)
    if consumer is not None:
        if consumer not in checkpoint.positions:
            raise SpoolError(f"there is no consumer {consumer!r}")
        checkpoint = replace(checkpoint, read_seq=checkpoint.positions[consumer])
    for entry in read_log(directory, checkpoint):
        if entry.seqs.stop <= checkpoint.read_seq:
            continue
        if entry.document is None:
            first = max(entry.seqs.start, checkpoint.read_seq)
            raise SpoolError(f"records {first} to {entry.seqs[-1]} are a hole left by a repair")
        yield entry.document


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, help="the spool's directory")
    parser.add_argument("--consumer", help="start at this named consumer's position")
    args = parser.parse_args()
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.writelines(unread_records(args.dir, args.consumer))
    except BrokenPipeError:
        return 0
    except (SpoolError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
