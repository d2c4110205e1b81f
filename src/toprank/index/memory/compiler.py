"""Compiles the kernels, or loads them from Numba's disk cache."""

import functools
import hashlib
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba

from toprank.index.memory import fields, read_kernels, table_kernels, write_kernels
from toprank.index.memory.primitives import JIT_OPTIONS, Function, Words
from toprank.index.memory.wire import OutputArray

COMPILED_MODULES = (
    *("primitives", "undo_log", "fields", "arena", "records", "nodes", "tree", "wire", "prefetching"),
    *("read_kernels", "write_kernels", "table_kernels", "compiler"),
)

_NUMBA_TYPES = {
    int: numba.int64,
    bytes: numba.typeof(b""),
    Words: numba.uint32[::1],
    OutputArray: numba.uint8[::1],
}


def digest_sources(directory: Path) -> str:
    sources = (directory.joinpath(f"{module}.py").read_bytes() for module in COMPILED_MODULES)
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]


# Computed at import, so that it matches the loaded code even if the files change before compilation.
_DIGEST = digest_sources(Path(__file__).parent)
_lock = threading.Lock()


class Kernels:
    """The machine code of the kernels. A process that only reads loads only those that read."""

    def __init__(self, is_writer: bool) -> None:
        self._dispatchers: list[Any] = []
        self.find_players = self._compile_kernel(read_kernels.find_players)
        self.count_keys_before = self._compile_kernel(read_kernels.count_keys_before)
        self.get_keys_at = self._compile_kernel(read_kernels.get_keys_at)
        self.get_slice = self._compile_kernel(read_kernels.get_slice)
        self.get_slices_around = self._compile_kernel(read_kernels.get_slices_around)
        self.get_segments = self._compile_kernel(read_kernels.get_segments)
        self.get_values = self._compile_kernel(table_kernels.get_values)
        self.load_ordered = self._compile_kernel(fields.load_ordered)
        if is_writer:
            # On the event loop a kernel keeps the GIL: reacquiring it from a busy thread takes milliseconds.
            self.apply_slice = self._compile_kernel(write_kernels.apply_slice)
            self.apply_slice_without_gil = self._compile_kernel(write_kernels.apply_slice, nogil=True)
            self.plan_changes = self._compile_kernel(write_kernels.plan_changes)
            self.drain_view = self._compile_kernel(write_kernels.drain_view)
            self.add_record = self._compile_kernel(write_kernels.add_record)
            self.remove_record = self._compile_kernel(write_kernels.remove_record)
            self.put_values = self._compile_kernel(table_kernels.put_values)
            self.store_ordered = self._compile_kernel(fields.store_ordered)

    def _compile_kernel(self, kernel: Function, *, nogil: bool = False) -> Function:
        # Numba's cache detects neither an edit to a callee's file nor a change of options. Its files are
        # named after the function, so a copy whose name includes the options and digest never loads stale
        # code.
        renamed_kernel = FunctionType(kernel.__code__, kernel.__globals__)
        renamed_kernel.__qualname__ = f"{kernel.__name__}_{'nogil_' if nogil else ''}{_DIGEST}"
        parameters = inspect.signature(kernel).parameters.values()
        signature = tuple(_NUMBA_TYPES[parameter.annotation] for parameter in parameters)
        try:
            dispatcher = numba.njit(cache=True, nogil=nogil, **JIT_OPTIONS)(renamed_kernel)
            with _verify_cache(Path(dispatcher.stats.cache_path), renamed_kernel.__qualname__):
                dispatcher.compile(signature)
        except (RuntimeError, OSError):
            # No cache directory is writable, or the disk is full, so every startup must compile.
            dispatcher = numba.njit(nogil=nogil, **JIT_OPTIONS)(renamed_kernel)
        self._dispatchers.append(dispatcher)  # It owns the machine code.
        # Calling the entry point skips the dispatcher's type matching, and can never trigger a compilation.
        return cast(Function, dispatcher.compile(signature))


@contextmanager
def _verify_cache(directory: Path, name: str) -> Iterator[None]:
    """Delete a kernel's cache files unless they match the digest recorded when they were written.

    Numba neither syncs nor verifies its files, and would execute machine code corrupted by a power failure.
    """

    def list_cache_files() -> list[Path]:
        return sorted(directory.glob(f"*.{name}-*.nb[ic]"))

    def compute_digest() -> bytes:
        return (
            hashlib.sha256(b"\0".join(path.read_bytes() for path in list_cache_files())).hexdigest().encode()
        )

    digest_path = directory / f"{name}.sha256"
    expected_digest = digest_path.read_bytes() if digest_path.exists() else None
    if compute_digest() != expected_digest:
        for path in list_cache_files():
            path.unlink(missing_ok=True)
    yield
    if (actual_digest := compute_digest()) != expected_digest:
        digest_path.write_bytes(actual_digest)


_load_once = functools.cache(Kernels)


def load_kernels(is_writer: bool = True) -> Kernels:
    """Takes seconds the first time after an install, so call it in a thread."""
    with _lock:
        return _load_once(is_writer)
