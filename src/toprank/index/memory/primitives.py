"""The low-level operations that the kernels are built from.

Each has a Python function that defines its semantics, and a lowering that Numba emits instead of a call. In
compiled code, a `Words` value other than a kernel's argument is a raw pointer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable
from numpy.typing import NDArray

Words = NDArray[np.uint32]
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing. With Numba's runtime on, every call would count references to its arrays.
JIT_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}

PROBE_WORDS = 80

_POINTER = types.CPointer(types.uint32)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class WriteConflictError(Exception):
    """Another process changed the arena during a read. The read can be retried."""


class ReadableArena(NamedTuple):
    """An arena that another process may be changing."""

    words: Words
    buckets: Words
    probe: Words
    descriptor: Words
    version: int
    """The descriptor's first field at the start of the read."""


class WritableArena(NamedTuple):
    words: Words
    buckets: Words
    probe: Words
    undo_log: Words
    undo_start: int
    undo_stop: int
    """A snapshot in progress has not yet copied the addresses from `undo_start` to `undo_stop`."""


Arena = ReadableArena | WritableArena


def jitable(function: Function) -> Function:
    """Make `function` callable from kernels. Other callers still run it as ordinary Python."""
    return cast(Function, register_jitable(**JIT_OPTIONS)(function))


def build_arena(words: Words, buckets: Words) -> WritableArena:
    """For calling the `jitable` functions that only read, from Python."""
    return WritableArena(words, buckets, words[:0], words[:0], 0, 0)


def get_pointer(heap: Words, address: int) -> Words:
    return heap[address:]


def allocate_stack_words() -> Words:
    """Return `PROBE_WORDS` uninitialized words on the calling function's stack."""
    return np.zeros(PROBE_WORDS, np.uint32)


def load_word(words: Words, address: int) -> int:
    """Return one word as an int64, because Numba turns mixed signed and unsigned arithmetic into floats."""
    return words.item(address)


def load_field(descriptor: Words, index: int) -> int:
    """Return a 64-bit field. No later load is reordered before this one."""
    return descriptor[2 * index : 2 * index + 2].view(np.int64).item()


def store_field(descriptor: Words, index: int, value: int) -> None:
    descriptor[2 * index : 2 * index + 2].view(np.int64)[0] = value


def order_accesses() -> None:
    """No load or store is reordered across this call."""


def read_word(arena: Arena, address: int) -> int:
    """For a `ReadableArena`, raises `WriteConflictError` if the version has changed.

    The check follows every load, so a kernel never sees a word of a later state. It therefore cannot follow a
    dangling address or loop forever, although it holds no lock and checks no bounds.
    """
    return arena.words.item(address)


def read_bucket(arena: Arena, bucket: int) -> int:
    """Like `read_word`, for the hash table's buckets."""
    return arena.buckets.item(bucket)


def copy_words(target: Words, target_start: int, source: Words, source_start: int, word_count: int) -> None:
    """Copy words between ranges that may overlap."""
    target[target_start : target_start + word_count] = source[source_start : source_start + word_count]


def prefetch(words: Words, address: int) -> None:
    """Start fetching a word, so that cache misses overlap. The address need not be valid."""


type_callable(get_pointer)(lambda _: lambda heap, address: _POINTER)
type_callable(allocate_stack_words)(lambda _: lambda: _POINTER)
type_callable(load_word)(lambda _: lambda words, address: types.int64)
type_callable(load_field)(lambda _: lambda descriptor, index: types.int64)
type_callable(store_field)(lambda _: lambda descriptor, index, value: types.none)
type_callable(order_accesses)(lambda _: lambda: types.none)
type_callable(read_word)(lambda _: lambda arena, address: types.int64)
type_callable(read_bucket)(lambda _: lambda arena, bucket: types.int64)
type_callable(copy_words)(lambda _: lambda target, target_start, source, source_start, count: types.none)
type_callable(prefetch)(lambda _: lambda words, address: types.none)


def _lower_get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    heap = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(heap.data, [arguments[1]])


def _lower_allocate_stack_words(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(
        cgutils.alloca_once(builder, ir.ArrayType(_INT32, PROBE_WORDS)), _INT32.as_pointer()
    )


def _lower_load_word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.zext(builder.load(builder.gep(arguments[0], [arguments[1]])), _INT64)


def _build_field_pointer(builder: Any, descriptor: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(descriptor, _INT64.as_pointer()), [index])


def _lower_load_field(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load_atomic(_build_field_pointer(builder, *arguments), "acquire", 8)


def _lower_store_field(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.store_atomic(arguments[2], _build_field_pointer(builder, *arguments[:2]), "monotonic", 8)
    return context.get_dummy_value()


def _lower_order_accesses(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.fence("seq_cst")
    return context.get_dummy_value()


def _build_read_lowering(array_name: str) -> Callable[..., Any]:
    def lower_read(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arena_type = signature.args[0]
        arena = dict(zip(arena_type.fields, cgutils.unpack_tuple(builder, arguments[0]), strict=True))
        pointer = builder.gep(arena[array_name], [arguments[1]])
        if arena_type.instance_class is WritableArena:
            return builder.zext(builder.load(pointer), _INT64)
        word = builder.load_atomic(pointer, "acquire", 4)
        version = builder.load_atomic(
            _build_field_pointer(builder, arena["descriptor"], _INT64(0)), "monotonic", 8
        )
        with builder.if_then(builder.icmp_signed("!=", version, arena["version"]), likely=False):
            context.call_conv.return_user_exc(builder, WriteConflictError, ())
        return builder.zext(word, _INT64)

    return lower_read


def _lower_copy_words(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    target, source = builder.gep(arguments[0], [arguments[1]]), builder.gep(arguments[2], [arguments[3]])
    cgutils.raw_memmove(builder, target, source, arguments[4], 4)
    return context.get_dummy_value()


def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t)
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading, keep_in_every_cache, as_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
    builder.call(function, [pointer, for_reading, keep_in_every_cache, as_data])
    return context.get_dummy_value()


lower_builtin(get_pointer, types.Array, types.int64)(_lower_get_pointer)
lower_builtin(allocate_stack_words)(_lower_allocate_stack_words)
lower_builtin(load_word, _POINTER, types.int64)(_lower_load_word)
lower_builtin(load_field, _POINTER, types.int64)(_lower_load_field)
lower_builtin(store_field, _POINTER, types.int64, types.int64)(_lower_store_field)
lower_builtin(order_accesses)(_lower_order_accesses)
lower_builtin(read_word, types.NamedTuple, types.int64)(_build_read_lowering("words"))
lower_builtin(read_bucket, types.NamedTuple, types.int64)(_build_read_lowering("buckets"))
lower_builtin(copy_words, _POINTER, types.int64, _POINTER, types.int64, types.int64)(_lower_copy_words)
lower_builtin(prefetch, _POINTER, types.int64)(_lower_prefetch)
