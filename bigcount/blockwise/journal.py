"""A file of finished blocks, which a run may stop writing at any byte.

::

    ┌────────┬────────┬───────┬───────┬─────────┐
    │ CRC-32 │ length │ block │ stamp │ payload │ ...     The CRC covers the rest of its record.
    └────────┴────────┴───────┴───────┴─────────┘

One file for all blocks spares a cluster's quota of files. Only the client writes it, so workers need not see it.
"""

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<QQ32s")


@dataclass(frozen=True, slots=True)
class _Entry:
    offset: int
    stamp: bytes


class _Record(NamedTuple):
    block: int
    stamp: bytes
    payload: bytes
    is_sound: bool


class Journal:
    def __init__(self, path: Path) -> None:
        """Open or begin a journal, pass over damaged records, and cut off all that follows the last sound one."""
        self._path, self._file = path, path.open("a+b")
        self._entries: dict[int, _Entry] = {}
        offset = end = 0
        while record := self._read(offset):
            following = self._file.tell()
            if record.is_sound:
                self._entries[record.block] = _Entry(offset, record.stamp)
                end = following
            offset = following
        self._file.truncate(end)

    def blocks(self) -> list[int]:
        return sorted(self._entries)

    def stamp(self, block: int) -> bytes | None:
        """Return the 32 bytes that a block was last saved with, or None if it was not saved."""
        return entry.stamp if (entry := self._entries.get(block)) else None

    def load(self, block: int) -> bytes:
        record = self._read(self._entries[block].offset)
        if not (record and record.is_sound and record.block == block):
            raise OSError(f"{self._path} changed while it was in use")
        return record.payload

    def save(self, block: int, stamp: bytes, payload: bytes) -> None:
        """Keep a block for later runs."""
        record = _HEADER.pack(len(payload), block, stamp) + payload
        self._file.write(_CRC.pack(zlib.crc32(record)) + record)
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _read(self, offset: int) -> _Record | None:
        room = self._file.seek(0, os.SEEK_END) - offset - _CRC.size - _HEADER.size
        if room < 0:
            return None
        self._file.seek(offset)
        (crc,), header = _CRC.unpack(self._file.read(_CRC.size)), self._file.read(_HEADER.size)
        length, block, stamp = _HEADER.unpack(header)
        if length > min(room, 2**31):
            return None
        payload = self._file.read(length)
        return _Record(block, stamp, payload, zlib.crc32(payload, zlib.crc32(header)) == crc)
