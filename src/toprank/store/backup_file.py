"""The backup file format of docs/backup.md: a gzip stream of a version line, frames and a digest."""

import gzip
import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, msgpack

_MAGIC = b"toprank backup "
_VERSION = 1
_FIRST_LINE = b"%s%d\n" % (_MAGIC, _VERSION)
_MAX_FRAME_BYTES = 2**30
_GZIP_WBITS = 16 + zlib.MAX_WBITS


class Header(Struct):
    format: int
    """The store's format: the number of migrations that had been applied."""
    taken_at: int


class TableFrame(Struct):
    table: str
    columns: dict[str, Any]
    """A list of values for each column; for `body`, the bytes of one MessagePack array of them."""


class InvalidBackupError(Exception):
    """The file is corrupt or has an unsupported version. The message gives the cause."""


class BackupEncoder:
    """Each method returns the next bytes of the file. Compression releases the GIL, so use a thread."""

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP_WBITS)
        self._digest = hashlib.sha256()

    def encode_header(self, header: Header) -> bytes:
        return self._hash_and_compress(_FIRST_LINE) + self.encode_frame(msgpack.encode(header))

    def encode_frame(self, content: bytes) -> bytes:
        return self._hash_and_compress(len(content).to_bytes(4) + content)

    def encode_trailer(self) -> bytes:
        return (
            self.encode_frame(b"")
            + self._compressor.compress(self._digest.digest())
            + self._compressor.flush()
        )

    def _hash_and_compress(self, data: bytes) -> bytes:
        self._digest.update(data)
        return self._compressor.compress(data)


def verify_backup(path: Path) -> Header:
    """Read the entire file and return its header, which is decoded only after the digest has matched."""
    frames = _read_frames(path)
    header_frame = next(frames)
    for _ in frames:
        pass
    return msgpack.decode(header_frame, type=Header)


def read_table_frames(path: Path) -> Iterator[TableFrame]:
    frames = _read_frames(path)
    next(frames)
    return map(msgpack.Decoder(TableFrame).decode, frames)


def _read_frames(path: Path) -> Iterator[bytes]:
    digest = hashlib.sha256(_FIRST_LINE)
    with gzip.open(path) as file:

        def read_exactly(size: int) -> bytes:
            if size > _MAX_FRAME_BYTES or len(data := file.read(size)) < size:
                raise EOFError
            digest.update(data)
            return data

        try:
            _check_first_line(file.readline(len(_FIRST_LINE) + 8))
            while size := int.from_bytes(read_exactly(4)):
                yield read_exactly(size)
            # Reading one extra byte reaches EOF, where gzip verifies its own checksum and length.
            if file.read(digest.digest_size + 1) != digest.digest():
                raise EOFError
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InvalidBackupError("the file is truncated or corrupt, or is not a toprank backup") from None


def _check_first_line(line: bytes) -> None:
    version = line.removeprefix(_MAGIC).strip()
    if not (line.startswith(_MAGIC) and version.isdigit()):
        raise InvalidBackupError("the file is not a toprank backup")
    if line != _FIRST_LINE:
        raise InvalidBackupError(
            f"the file has version {int(version)}, but this toprank reads version {_VERSION}: upgrade toprank"
        )
