"""The MessagePack subset that kernels read and write, and conversion between key bytes and arena words."""

import numpy as np
from numpy.typing import NDArray

from toprank.index.memory.arena import (
    HEAD_WORDS,
    ID,
    ID_BYTES,
    MAX_PROBE_ID_BYTES,
    PROBE_RECORD,
    PROBE_SLOT,
    count_words,
)
from toprank.index.memory.primitives import Arena, jitable, read_word

OutputArray = NDArray[np.uint8]

NIL, INTEGER, BINARY, ARRAY = range(4)
NUMBER_BYTES = 5
"""Tokens are always written at this width, so their offsets are known in advance."""

NIL_TAG, BINARY_32, UINT_32, STRING_32, ARRAY_32 = 0xC0, 0xC6, 0xCE, 0xDB, 0xDD
_BINARY_8, _UINT_8, _UINT_64, _SHORT_ARRAY, _ARRAY_16 = 0xC4, 0xCC, 0xCF, 0x90, 0xDC


@jitable
def read_token(message: bytes, cursor: int) -> tuple[int, int, int]:
    """Return a token's kind, its value or length, and its end offset. A binary's content ends there."""
    tag = int(np.int64(message[cursor]))
    if tag < 0x80:
        return INTEGER, tag, cursor + 1
    if tag & 0xF0 == _SHORT_ARRAY:
        return ARRAY, tag & 0x0F, cursor + 1
    if _BINARY_8 <= tag <= BINARY_32:
        kind, width = BINARY, 1 << (tag - _BINARY_8)
    elif _UINT_8 <= tag <= _UINT_64:
        kind, width = INTEGER, 1 << (tag - _UINT_8)
    elif _ARRAY_16 <= tag <= ARRAY_32:
        kind, width = ARRAY, 2 << (tag - _ARRAY_16)
    elif tag == NIL_TAG:
        kind, width = NIL, 0
    else:
        raise ValueError("expected bytes or a non-negative integer")
    value, end = 0, cursor + 1 + width
    for index in range(cursor + 1, end):
        value = value << 8 | message[index]
    return kind, value, end + value if kind == BINARY else end


@jitable
def read_binary(message: bytes, cursor: int) -> tuple[int, int]:
    """Return the start and end offsets of a binary's content."""
    kind, length, end = read_token(message, cursor)
    if kind != BINARY:
        raise ValueError("expected bytes")
    return end - length, end


@jitable
def pack_word(message: bytes, start: int, end: int) -> int:
    """Return the four bytes from `start` as a word, with zeros for those at `end` or later."""
    word = 0
    if start + 4 <= end:  # Without a condition for each byte, this compiles to one load.
        for index in range(4):
            word = word << 8 | message[np.uint64(start + index)]
        return word
    for index in range(start, start + 4):
        word <<= 8
        if index < end:
            word |= message[np.uint64(index)]
    return word


@jitable
def set_probe_id(arena: Arena, prefix_words: int, message: bytes, start: int, end: int) -> None:
    """Set the probe's id after its first `prefix_words` words, which the caller sets."""
    length = min(4 * prefix_words + max(end - start, 0), MAX_PROBE_ID_BYTES)
    arena.probe[PROBE_RECORD + ID_BYTES] = length
    for word in range(prefix_words, max(count_words(length), 1)):
        arena.probe[PROBE_RECORD + ID + word] = pack_word(message, start + 4 * (word - prefix_words), end)


@jitable
def set_probe(arena: Arena, message: bytes, start: int, end: int) -> None:
    """A partial head is zero-padded and gets an empty id, so it sorts before every key with that prefix."""
    head_words = read_word(arena, HEAD_WORDS)
    for word in range(head_words):
        arena.probe[PROBE_SLOT + word] = pack_word(message, start + 4 * word, end)
    set_probe_id(arena, 0, message, start + 4 * head_words, end)


@jitable
def set_probe_to_prefix(arena: Arena, slot: int, prefix_bytes: int) -> None:
    for word in range(read_word(arena, HEAD_WORDS)):
        arena.probe[PROBE_SLOT + word] = read_word(arena, slot + word) if 4 * word < prefix_bytes else 0
    arena.probe[PROBE_RECORD + ID_BYTES] = 0


@jitable
def check_capacity(output: OutputArray, end: int) -> None:
    """Also leaves capacity for a token, and for the padding of a last word."""
    if end + 2 * NUMBER_BYTES > len(output):
        raise BufferError("the output buffer is full")


@jitable
def _emit_word(output: OutputArray, cursor: int, word: int) -> int:
    for index in range(4):
        # An unsigned index avoids Numba's check for a negative index.
        output[np.uint64(cursor + index)] = word >> (24 - 8 * index) & 0xFF
    return cursor + 4


@jitable
def emit_token(output: OutputArray, cursor: int, tag: int, value: int) -> int:
    """Like every `emit_` function, returns the offset of the next token. `tag` has a 32-bit value."""
    check_capacity(output, cursor)
    output[cursor] = tag
    return _emit_word(output, cursor + 1, value)


@jitable
def emit_byte(output: OutputArray, cursor: int, value: int) -> int:
    check_capacity(output, cursor)
    output[cursor] = value
    return cursor + 1


@jitable
def emit_bytes(output: OutputArray, cursor: int, arena: Arena, address: int, byte_count: int) -> int:
    """The padding is written past the returned offset, where it is overwritten or ignored."""
    check_capacity(output, cursor + byte_count)
    for word in range(count_words(byte_count)):
        _emit_word(output, cursor + 4 * word, read_word(arena, address + word))
    return cursor + byte_count


@jitable
def emit_key(output: OutputArray, cursor: int, arena: Arena, slot: int) -> int:
    """Write the slot's key, or b"" for slot 0."""
    if not slot:
        return emit_token(output, cursor, BINARY_32, 0)
    head_words = read_word(arena, HEAD_WORDS)
    record = read_word(arena, slot + head_words)
    id_bytes = read_word(arena, record + ID_BYTES)
    cursor = emit_token(output, cursor, BINARY_32, 4 * head_words + id_bytes)
    cursor = emit_bytes(output, cursor, arena, slot, 4 * head_words)
    return emit_bytes(output, cursor, arena, record + ID, id_bytes)
