"""The compiled operations of a `SharedTable`. A record points to a list of chunks, which hold its value."""

from toprank.index.memory.arena import HEAP_TOP, MAX_RECORD_WORDS, allocate_block, count_words, free_block
from toprank.index.memory.fields import POSITION, open_for_reading, open_for_writing
from toprank.index.memory.prefetching import GROUP_SIZE, find_records
from toprank.index.memory.primitives import (
    Arena,
    Words,
    WritableArena,
    allocate_stack_words,
    jitable,
    load_field,
    load_word,
    read_word,
)
from toprank.index.memory.records import create_record, delete_record, find_record
from toprank.index.memory.undo_log import write_word
from toprank.index.memory.wire import (
    ARRAY_32,
    NIL_TAG,
    OutputArray,
    emit_byte,
    emit_bytes,
    emit_token,
    pack_word,
    read_binary,
    read_token,
    set_probe_id,
)

UNKNOWN_TAG = 0xC2
"""MessagePack's false."""

# Field offsets of a record. A chunk is the next chunk's address, followed by a part of the value.
_FIRST_CHUNK, _VALUE_BYTES = range(2)
_CHUNK_BYTES = 4 * (MAX_RECORD_WORDS - 1)


@jitable
def _emit_value(output: OutputArray, end: int, arena: Arena, record: int) -> int:
    chunk, remaining_bytes = read_word(arena, record + _FIRST_CHUNK), read_word(arena, record + _VALUE_BYTES)
    while remaining_bytes > 0:
        end = emit_bytes(output, end, arena, chunk + 1, min(remaining_bytes, _CHUNK_BYTES))
        chunk, remaining_bytes = read_word(arena, chunk), remaining_bytes - _CHUNK_BYTES
    return end


def get_values(heap: Words, descriptor: int, owner: int, output: OutputArray, keys: bytes) -> int:
    """Write an array of the values. A missing key gives nil if the table is complete, and otherwise false."""
    arena = open_for_reading(heap, descriptor, owner, 0, allocate_stack_words())
    missing_tag = NIL_TAG if load_field(arena.descriptor, POSITION) else UNKNOWN_TAG
    records = allocate_stack_words()
    _, length, cursor = read_token(keys, 0)
    end = emit_token(output, 0, ARRAY_32, length)
    for first in range(0, length, GROUP_SIZE):
        count = min(length - first, GROUP_SIZE)
        cursor = find_records(arena, keys, cursor, count, records, False)
        for member in range(count):
            record = load_word(records, member)
            end = _emit_value(output, end, arena, record) if record else emit_byte(output, end, missing_tag)
    return end


@jitable
def _free_value(arena: WritableArena, record: int) -> None:
    chunk, remaining_bytes = read_word(arena, record + _FIRST_CHUNK), read_word(arena, record + _VALUE_BYTES)
    while remaining_bytes > 0:
        next_chunk = read_word(arena, chunk)
        free_block(arena, chunk, 1 + count_words(min(remaining_bytes, _CHUNK_BYTES)))
        chunk, remaining_bytes = next_chunk, remaining_bytes - _CHUNK_BYTES


@jitable
def _store_value(arena: WritableArena, record: int, message: bytes, start: int, end: int) -> None:
    write_word(arena, record + _VALUE_BYTES, end - start)
    link = record + _FIRST_CHUNK
    while start < end:
        word_count = count_words(min(end - start, _CHUNK_BYTES))
        chunk = allocate_block(arena, 1 + word_count)
        write_word(arena, link, chunk)
        for word in range(word_count):
            write_word(arena, chunk + 1 + word, pack_word(message, start + 4 * word, end))
        link, start = chunk, start + _CHUNK_BYTES


def put_values(heap: Words, descriptor: int, capacity: int, keys: bytes, values: bytes) -> int:
    """Set each key's value, or delete the key if the value is empty.

    Returns 0, or else changes nothing and returns the size to which the arena must grow.
    """
    arena = open_for_writing(heap, descriptor, allocate_stack_words())
    _, length, key_cursor = read_token(keys, 0)
    _, _, value_cursor = read_token(values, 0)
    required_words = read_word(arena, HEAP_TOP) + length * (MAX_RECORD_WORDS + 2) + len(values) // 2
    if required_words > capacity:
        return required_words
    for _ in range(length):
        key_start, key_cursor = read_binary(keys, key_cursor)
        value_start, value_cursor = read_binary(values, value_cursor)
        set_probe_id(arena, 0, keys, key_start, key_cursor)
        record = find_record(arena)
        if record:
            _free_value(arena, record)
        if value_start < value_cursor:
            _store_value(arena, record if record else create_record(arena), values, value_start, value_cursor)
        elif record:
            delete_record(arena, record)
    return 0
