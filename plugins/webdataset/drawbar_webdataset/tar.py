"""Lists the files of an uncompressed tar, several times faster than `tarfile`. It reads v7, ustar, GNU and pax."""

from __future__ import annotations

import functools
import posixpath
import re
import struct
from collections.abc import Callable
from zlib import adler32, crc32

CHECKED_BYTES = 256
"""So much of a file's start is compared with the index at every read. Arrays of one shape share their first 128."""
DIGESTED_WHOLE, DIGESTED_BYTES = 4096, 512
"""A small file counts wholly towards the shard's digest, and a larger one with both ends, to keep indexing quick."""

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("100s 24x 12s 12x 8s c 188x B 166x")
"""Name, size, checksum, kind, and the first byte of ustar's prefix."""
_ADLER_MODULUS = 65521
_SHORT_READ, _LONG_READ = 6 * _BLOCK, 128 << 10
"""A short one reaches from the end of a large member, over a label, into the next; with pax headers, twice as far."""
_SMALL_MEMBER = 8 << 10
_MAX_EXTENSION = 16 << 20
_REGULAR, _EXTENSIONS = {b"0", b"\0", b"7"}, {b"x", b"X", b"g", b"L", b"K"}
_HARD_LINK, _SYMBOLIC_LINK, _SPARSE = b"1", b"2", b"S"
_WITHOUT_DATA = {_HARD_LINK, _SYMBOLIC_LINK, b"3", b"4", b"5", b"6"}
_RELEVANT_PAX = re.compile(rb"path=|size=|GNU\.sparse\.")

Member = tuple[bytes, int, int, int, int]
"""Name, offset, size, and the CRC-32 of the checked and of the digested bytes. A broken link has the offset -1."""


class TarError(Exception):
    """What is wrong with a tar, as the rest of a sentence that starts with its name."""


def scan(read: Callable[[int, int], bytes], length: int) -> list[Member]:
    """The files in a tar of `length` bytes, with links resolved. `read(count, offset)` may give more than `count`."""
    members: list[Member] = []
    links: dict[int, bytes] = {}
    extended: dict[bytes, bytes] = {}
    # `at`, `start` and `end` are places in `buffer`, which starts at `base` in the tar and `left` bytes from its end.
    buffer, base, left, at, ended = b"", 0, length, 0, length == 0
    unpack, short_read = _HEADER.unpack, _SHORT_READ

    def refill(place: int, least: int = 0) -> tuple[bytes, int, int]:
        """A buffer from `place` on. Small members are read through, and large ones are skipped."""
        offset = base + place
        ahead = _LONG_READ if offset < _SMALL_MEMBER * len(members) else short_read
        return read(least + ahead, offset), offset, length - offset

    while at < left:
        if (start := at + _BLOCK) > len(buffer):
            (buffer, base, left), at, start = refill(at), 0, _BLOCK
        header = buffer[at:start]
        try:
            name, digits, checksum, kind, has_prefix = unpack(header)
            size = int(digits.rstrip(b"\0 "), 8)
            if size < 0 or adler32(header) & 0xFFFF != _adler_for(checksum):
                raise ValueError
        except (ValueError, struct.error):
            if header == _ZEROS:  # go on: tars that were joined with `cat` have end marks in between
                at, ended = start, not extended
                continue
            if len(header) < _BLOCK and base + at:
                ended = ended and not any(header)
                break
            if (size := _size_of_unusual(header)) < 0:
                raise (_damaged(base + at, members) if base + at else TarError("is not a tar file")) from None
        ended = False
        if kind in _EXTENSIONS:
            if (end := start + size) > left:
                break
            if size > _MAX_EXTENSION:
                raise _damaged(base + at, members)
            content = buffer[start:end] if end <= len(buffer) else read(size, base + start)[:size]
            if kind != b"x" or _RELEVANT_PAX.search(content):  # most hold nothing but a time
                try:
                    extended |= _extension(kind, content)
                except ValueError:
                    raise _damaged(base + at, members) from None
            at, short_read = end + -size % _BLOCK, 2 * _SHORT_READ
            continue
        name = name.partition(b"\0")[0]
        if has_prefix and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
            kind = _SPARSE if any(key.startswith(b"GNU.sparse.") for key in extended) else kind
        if kind in _REGULAR and (end := start + size) <= left and (size or name[-1:] != b"/"):
            offset, head_end = base + start, end if size <= DIGESTED_WHOLE else start + DIGESTED_BYTES
            if head_end > len(buffer):
                (buffer, base, left), start, head_end, end = refill(start, DIGESTED_WHOLE), 0, head_end - start, size
            if size <= CHECKED_BYTES:
                check = digest = crc32(buffer[start:end])
            else:
                check, rest = crc32(buffer[start : start + CHECKED_BYTES]), buffer[start + CHECKED_BYTES : head_end]
                if size > DIGESTED_WHOLE:
                    if end > len(buffer):  # the read that the next header needs anyway
                        (buffer, base, left), end = refill(end - DIGESTED_BYTES), DIGESTED_BYTES
                    rest += buffer[end - DIGESTED_BYTES : end]
                digest = crc32(rest, check)
            members.append((name, offset, size, check, digest))
        elif kind == _SPARSE:
            raise TarError(f"holds {text(name)} as a sparse file. Make it again without tar's --sparse")
        elif kind in _WITHOUT_DATA:
            end, size = start, 0
            if kind in (_HARD_LINK, _SYMBOLIC_LINK):
                target = extended.get(b"linkpath", header[157:257].partition(b"\0")[0])
                links[len(members)] = target if kind == _HARD_LINK else posixpath.join(posixpath.dirname(name), target)
                members.append((name, -1, 0, 0, 0))
        elif (end := start + size) > left:
            raise TarError(f"is truncated: it ends within {text(name)}")
        if extended:
            extended = {}
        at = end + -size % _BLOCK
    if not ended:
        raise TarError(f"is truncated: it has no end mark{_after(members)}")
    if links:
        _resolve(members, links)
    return members


def text(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")


def _after(members: list[Member]) -> str:
    return f" after {text(members[-1][0])}" if members else ""


def _damaged(position: int, members: list[Member]) -> TarError:
    return TarError(f"is damaged at byte {position:,}{_after(members)}")


@functools.lru_cache(4096)
def _adler_for(checksum: bytes) -> int:
    """The low half of Adler-32 is one more than the sum of the bytes, and far quicker than `sum`.

    A checksum is that sum with blanks in its own place. Those of one tar are close together, so most are cached.
    """
    return (1 + int(checksum.rstrip(b"\0 "), 8) - sum(b" " * 8) + sum(checksum)) % _ADLER_MODULUS


def _size_of_unusual(header: bytes) -> int:
    """For binary or blank numbers, and the signed checksums of old tars. Negative if this is not a header."""
    try:
        sums = 256 + sum(struct.unpack("148B8x356B", header)), 256 + sum(struct.unpack("148b8x356b", header))
        return _number(header[124:136]) if _number(header[148:156]) in sums else -1
    except (ValueError, struct.error):
        return -1


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.partition(b"\0")[0].strip() or b"0", 8)


def _extension(kind: bytes, content: bytes) -> dict[bytes, bytes]:
    """What it says of the next file, under pax's names. `L` and `K` are GNU's, and `g` is about the whole tar."""
    if kind in b"LK":
        return {b"path" if kind == b"L" else b"linkpath": content.partition(b"\0")[0]}
    return _pax_records(content) if kind != b"g" and _RELEVANT_PAX.search(content) else {}


def _pax_records(content: bytes) -> dict[bytes, bytes]:
    """Each reads `LENGTH KEY=VALUE` and a line feed."""
    records, position = {}, 0
    while position < len(content) and content[position]:
        space = content.index(b" ", position)
        end = position + int(content[position:space])
        key, equals, value = content[space + 1 : end - 1].partition(b"=")
        if end <= space or not equals or content[end - 1 : end] != b"\n" or (key == b"size" and not value.isdigit()):
            raise ValueError
        if key == b"path" and 0 in value:
            raise ValueError
        records[key], position = value, end
    return records


def _resolve(members: list[Member], links: dict[int, bytes]) -> None:
    numbers = {posixpath.normpath(member[0]): number for number, member in enumerate(members)}
    for number in links:
        target: int | None = number
        seen = set()
        while target is not None and target in links and target not in seen:
            seen.add(target)
            target = numbers.get(posixpath.normpath(links[target]))
        if target is not None:
            members[number] = (members[number][0], *members[target][1:])
