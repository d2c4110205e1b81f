"""Memory that child processes can map through an inherited file descriptor."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from toprank.index.memory.primitives import Words
from toprank.problem import StartupError

_MFD_CLOEXEC = 1
_ZEROS = bytes(1 << 20)


class SharedMemory:
    """A sparse file with no name. It uses memory only where it is written.

    It is freed when its last process exits. It is not in `/dev/shm`, which Docker limits to 64 MB.
    """

    def __init__(self, file_descriptor: int, *, is_writable: bool) -> None:
        self.file_descriptor = file_descriptor
        self.is_writable = is_writable
        weakref.finalize(self, os.close, file_descriptor)
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        self._mapping = mmap.mmap(file_descriptor, 0, access=access)
        self.bytes = memoryview(self._mapping)
        self.words: Words = np.frombuffer(self._mapping, np.uint32)

    @classmethod
    def create(cls, size_bytes: int) -> "SharedMemory":
        try:
            with _create_unnamed_file() as file:
                file.truncate(size_bytes)
                return cls(os.dup(file.fileno()), is_writable=True)
        except OSError as error:
            raise StartupError(
                f"cannot reserve {size_bytes:,} bytes of address space for shared memory: {error.strerror}; "
                "`ulimit -f` and `ulimit -v` must allow that size"
            ) from None

    def clear(self, start: int, stop: int) -> None:
        """Set a range of bytes to zero. On Linux, this also frees the range if it consists of whole pages."""
        if sys.platform == "linux" and start % mmap.PAGESIZE == stop % mmap.PAGESIZE == 0:
            with suppress(OSError):  # A temporary file's file system may not support holes.
                self._mapping.madvise(mmap.MADV_REMOVE, start, stop - start)
                return
        for offset in range(start, stop, len(_ZEROS)):
            self.bytes[offset : min(offset + len(_ZEROS), stop)] = _ZEROS[: stop - offset]


def _create_unnamed_file() -> IO[bytes]:
    # Through libc, because a Python that was built for an old glibc has no `os.memfd_create`.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (file_descriptor := memfd_create(b"toprank", _MFD_CLOEXEC)) >= 0:
        return os.fdopen(file_descriptor, "r+b")
    return tempfile.TemporaryFile()
