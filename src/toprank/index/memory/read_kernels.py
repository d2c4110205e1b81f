"""The compiled reads of a partition. Each writes one message to `output` and returns its length.

They raise `WriteConflictError` if the partition changes meanwhile, and `BufferError` if `output` is full.
"""

from toprank.index.memory.arena import (
    BLOCK_WORDS,
    FIRST_CELL,
    ID,
    ID_BYTES,
    NEXT_BLOCK,
    NO_VIEW,
    PERIOD_TAG,
    PROBE_RECORD,
    SERIAL_NUMBER,
    SIZE,
    SLOT_COUNT,
    VIEW,
    VIEW_PREFIX_BYTES,
    VIEW_TAG,
)
from toprank.index.memory.fields import open_for_reading
from toprank.index.memory.nodes import find_index_in_leaf, get_record, get_slot
from toprank.index.memory.prefetching import GROUP_SIZE, find_leaves, find_records
from toprank.index.memory.primitives import (
    Arena,
    Words,
    allocate_stack_words,
    jitable,
    load_word,
    prefetch,
    read_word,
)
from toprank.index.memory.records import find_record
from toprank.index.memory.tree import compute_offset, count_before_probe, locate_offset
from toprank.index.memory.wire import (
    ARRAY_32,
    NIL_TAG,
    NUMBER_BYTES,
    STRING_32,
    UINT_32,
    OutputArray,
    emit_byte,
    emit_bytes,
    emit_key,
    emit_token,
    read_binary,
    read_token,
    set_probe,
    set_probe_id,
    set_probe_to_prefix,
)

ANCHOR_IS_PROBE = -1

_NEWLINE = ord("\n")


@jitable
def _find_serial_number(arena: Arena, period: int) -> int:
    """Return 0 if the period has no views."""
    probe = arena.probe
    probe[PROBE_RECORD + ID_BYTES] = 12
    probe[PROBE_RECORD + ID] = PERIOD_TAG
    probe[PROBE_RECORD + ID + 1], probe[PROBE_RECORD + ID + 2] = period >> 32, period & 0xFFFFFFFF
    record = find_record(arena)
    return read_word(arena, record + SERIAL_NUMBER) if record else 0


@jitable
def _find_view(arena: Arena, period: int, segment: bytes) -> int:
    serial_number = _find_serial_number(arena, period)
    if not serial_number:
        return NO_VIEW
    arena.probe[PROBE_RECORD + ID], arena.probe[PROBE_RECORD + ID + 1] = VIEW_TAG, serial_number
    set_probe_id(arena, VIEW_PREFIX_BYTES // 4, segment, 0, len(segment))
    return find_record(arena)


@jitable
def _count_before_tie(arena: Arena, view: int, slot: int, tie_bytes: int) -> int:
    set_probe_to_prefix(arena, slot, tie_bytes)
    return count_before_probe(arena, view)


@jitable
def _emit_header(output: OutputArray, start: int, field_count: int, arena: Arena, view: int) -> int:
    return emit_token(
        output, emit_token(output, start, ARRAY_32, field_count), UINT_32, read_word(arena, view + SIZE)
    )


def find_players(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    segment: bytes,
    players: bytes,
    tie_bytes: int,
) -> int:
    """Write `[size, counts, keys]`. The counts come first because their encoded length is known."""
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    view = _find_view(arena, period, segment)
    records, leaves = allocate_stack_words(), allocate_stack_words()
    _, length, cursor = read_token(players, 0)
    counts_end = emit_token(output, _emit_header(output, 0, 3, arena, view), ARRAY_32, length)
    keys_end = emit_token(output, counts_end + length * NUMBER_BYTES, ARRAY_32, length)
    for first in range(0, length, GROUP_SIZE):
        count = min(length - first, GROUP_SIZE)
        cursor = find_records(arena, players, cursor, count, records, True)
        find_leaves(arena, view, records, count, leaves)
        for member in range(count):
            leaf, slot, preceding_count = load_word(leaves, member), 0, 0
            if leaf:
                index = find_index_in_leaf(arena, leaf, load_word(records, member))
                slot = get_slot(arena, leaf, index)
                if tie_bytes:
                    preceding_count = _count_before_tie(arena, view, slot, tie_bytes)
                else:
                    preceding_count = compute_offset(arena, leaf, index)
            counts_end = emit_token(output, counts_end, UINT_32, preceding_count)
            keys_end = emit_key(output, keys_end, arena, slot)
    return keys_end


def count_keys_before(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    segment: bytes,
    probes: bytes,
) -> int:
    """Write `[size, counts]`."""
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    view = _find_view(arena, period, segment)
    _, length, cursor = read_token(probes, 0)
    end = emit_token(output, _emit_header(output, 0, 2, arena, view), ARRAY_32, length)
    for _ in range(length):
        start, cursor = read_binary(probes, cursor)
        set_probe(arena, probes, start, cursor)
        end = emit_token(output, end, UINT_32, count_before_probe(arena, view))
    return end


def get_keys_at(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    segment: bytes,
    offsets: bytes,
) -> int:
    """Write `[size, keys]`."""
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    view = _find_view(arena, period, segment)
    _, length, cursor = read_token(offsets, 0)
    end = emit_token(output, _emit_header(output, 0, 2, arena, view), ARRAY_32, length)
    for _ in range(length):
        _, offset, cursor = read_token(offsets, cursor)
        slot = 0
        if 0 <= offset < read_word(arena, view + SIZE):
            leaf, index = locate_offset(arena, view, offset)
            slot = get_slot(arena, leaf, index)
        end = emit_key(output, end, arena, slot)
    return end


@jitable
def _emit_keys(output: OutputArray, end: int, arena: Arena, view: int, start: int, stop: int) -> int:
    end = emit_token(output, end, ARRAY_32, stop - start)
    while start < stop:
        leaf, start_index = locate_offset(arena, view, start)
        stop_index = min(read_word(arena, leaf + SLOT_COUNT), start_index + stop - start)
        for index in range(start_index, stop_index):
            prefetch(arena.words, get_record(arena, leaf, index) + ID)
        for index in range(start_index, stop_index):
            end = emit_key(output, end, arena, get_slot(arena, leaf, index))
        start += stop_index - start_index
    return end


@jitable
def _emit_slice(
    output: OutputArray,
    end: int,
    arena: Arena,
    view: int,
    offset: int,
    before_count: int,
    after_count: int,
    tie_bytes: int,
) -> int:
    size = read_word(arena, view + SIZE)
    offset = min(max(offset, 0), size)
    start, stop = max(offset - before_count, 0), min(offset + after_count, size)
    preceding_count = start if start < stop else 0
    if preceding_count and tie_bytes:
        leaf, index = locate_offset(arena, view, start)
        preceding_count = _count_before_tie(arena, view, get_slot(arena, leaf, index), tie_bytes)
    end = emit_token(output, _emit_header(output, end, 4, arena, view), UINT_32, offset)
    return _emit_keys(output, emit_token(output, end, UINT_32, preceding_count), arena, view, start, stop)


def get_slice(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    segment: bytes,
    offset: int,
    probe: bytes,
    before_count: int,
    after_count: int,
    tie_bytes: int,
) -> int:
    """Write a `Slice` around `offset`, or around `probe` if `offset` is `ANCHOR_IS_PROBE`."""
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    view = _find_view(arena, period, segment)
    if offset == ANCHOR_IS_PROBE:
        set_probe(arena, probe, 0, len(probe))
        offset = count_before_probe(arena, view)
    return _emit_slice(output, 0, arena, view, offset, before_count, after_count, tie_bytes)


def get_slices_around(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    segment: bytes,
    players: bytes,
    before_count: int,
    after_count: int,
    tie_bytes: int,
) -> int:
    """Write a `Slice` for each player, or nil for a player who is absent from the view."""
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    view = _find_view(arena, period, segment)
    records, leaves = allocate_stack_words(), allocate_stack_words()
    _, length, cursor = read_token(players, 0)
    end = emit_token(output, 0, ARRAY_32, length)
    for first in range(0, length, GROUP_SIZE):
        count = min(length - first, GROUP_SIZE)
        cursor = find_records(arena, players, cursor, count, records, True)
        find_leaves(arena, view, records, count, leaves)
        for member in range(count):
            leaf = load_word(leaves, member)
            if leaf:
                offset = compute_offset(
                    arena, leaf, find_index_in_leaf(arena, leaf, load_word(records, member))
                )
                end = _emit_slice(output, end, arena, view, offset, before_count, after_count, tie_bytes)
            else:
                end = emit_byte(output, end, NIL_TAG)
    return end


@jitable
def _emit_segments(output: OutputArray, start: int, arena: Arena, record: int, serial_number: int) -> int:
    """A player's cells lead to every view that contains the player, so segments need no extra memory."""
    text_start = end = start + NUMBER_BYTES
    is_ranked, block = False, record
    while block:
        for cell in range(block + FIRST_CELL, block + BLOCK_WORDS):
            prefetch(arena.words, read_word(arena, cell) + VIEW)
        for cell in range(block + FIRST_CELL, block + BLOCK_WORDS):
            leaf = read_word(arena, cell)
            view = read_word(arena, leaf + VIEW) if leaf else NO_VIEW
            if view and read_word(arena, view + ID + 1) == serial_number:
                length = read_word(arena, view + ID_BYTES) - VIEW_PREFIX_BYTES
                is_ranked |= length == 0
                if length and end > text_start:
                    end = emit_byte(output, end, _NEWLINE)
                end = emit_bytes(output, end, arena, view + ID + VIEW_PREFIX_BYTES // 4, length)
        block = read_word(arena, block + NEXT_BLOCK)
    if not is_ranked:
        return emit_byte(output, start, NIL_TAG)
    emit_token(output, start, STRING_32, end - text_start)
    return end


def get_segments(
    heap: Words,
    descriptor: int,
    owner: int,
    output: OutputArray,
    min_position: int,
    period: int,
    players: bytes,
) -> int:
    arena = open_for_reading(heap, descriptor, owner, min_position, allocate_stack_words())
    serial_number = _find_serial_number(arena, period)
    records = allocate_stack_words()
    _, length, cursor = read_token(players, 0)
    end = emit_token(output, 0, ARRAY_32, length)
    for first in range(0, length, GROUP_SIZE):
        count = min(length - first, GROUP_SIZE)
        cursor = find_records(arena, players, cursor, count, records, True)
        for member in range(count):
            end = _emit_segments(output, end, arena, load_word(records, member), serial_number)
    return end
