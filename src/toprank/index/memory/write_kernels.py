"""The compiled changes to a partition.

A large step is applied in slices, between which other processes can read. All changes to one player are in
the same slice, so a reader never finds a player in only some of the views that the step puts them in.
"""

from toprank.index.memory.arena import (
    HEAD_WORDS,
    HEAP_TOP,
    ID,
    LAST_SERIAL_NUMBER,
    LEVEL,
    MAX_ID_BYTES,
    PERIOD_TAG,
    PROBE_SLOT,
    ROOT,
    SERIAL_NUMBER,
    SIZE,
    count_insertion_words,
)
from toprank.index.memory.fields import open_for_writing
from toprank.index.memory.nodes import compare_with_probe, get_record, get_slot
from toprank.index.memory.primitives import (
    Words,
    WritableArena,
    allocate_stack_words,
    get_pointer,
    jitable,
    load_word,
    read_word,
)
from toprank.index.memory.records import create_record, delete_record, free_unused_blocks
from toprank.index.memory.tree import insert_probe, locate_offset, locate_player, remove_key
from toprank.index.memory.undo_log import write_word
from toprank.index.memory.wire import BINARY, INTEGER, NIL, read_token, set_probe, set_probe_id

# A plan has the addresses of each slice's first and last operation, and then the operations. These are the
# field offsets of an operation.
_NEXT_OPERATION, _VIEW, _IS_REMOVAL, _START, _END = range(5)
OPERATION_WORDS = 5

_MARKER_BYTE = 0x7F


def plan_changes(changes: bytes, head_bytes: int, plan_array: Words, slice_count: int) -> None:
    """Validate `[[view, keys, nil, removed], ...]`, and link its operations into slices in a zeroed array."""
    plan, operation = get_pointer(plan_array, 0), 2 * slice_count
    cursor, view, is_removal = 0, 0, False
    while cursor < len(changes):
        kind, value, cursor = read_token(changes, cursor)
        if kind == INTEGER:
            view, is_removal = value, False
        elif kind == NIL:
            is_removal = True
        elif kind == BINARY:
            id_start = cursor - value + (0 if is_removal else head_bytes)
            if not is_removal and not (0 < cursor - id_start <= MAX_ID_BYTES and changes[id_start] >= 0x20):
                raise ValueError("expected each key to be a head followed by a player id of 1 to 128 bytes")
            if operation + OPERATION_WORDS > len(plan_array):
                raise ValueError("expected each key and each player id to be bytes")
            id_hash = 0
            for index in range(id_start, cursor if slice_count > 1 else id_start):
                id_hash = (id_hash * 131 + changes[index]) & 0xFFFFFFFF
            is_marker = id_start < cursor and changes[id_start] == _MARKER_BYTE
            first = 0 if is_marker else 2 * (id_hash % slice_count)
            last_operation = load_word(plan, first + 1)
            plan[last_operation + _NEXT_OPERATION if last_operation else first] = operation
            plan[first + 1] = operation
            plan[operation + _VIEW], plan[operation + _IS_REMOVAL] = view, is_removal
            plan[operation + _START], plan[operation + _END] = cursor - value, cursor
            operation += OPERATION_WORDS


@jitable
def _count_required_words(arena: WritableArena, view: int) -> int:
    root = read_word(arena, view + ROOT)
    branch_count = read_word(arena, root + LEVEL) + 1 if root else 0
    return read_word(arena, HEAP_TOP) + count_insertion_words(arena, branch_count)


@jitable
def _apply_change(arena: WritableArena, view: int, is_removal: bool) -> None:
    """Remove the probe's player from the view, or set the player's key to the probe."""
    record, leaf, index = locate_player(arena, view)
    if leaf:
        if not is_removal and not compare_with_probe(arena, get_slot(arena, leaf, index)):
            return
        remove_key(arena, leaf, index)
    if not is_removal:
        arena.probe[PROBE_SLOT + read_word(arena, HEAD_WORDS)] = record if record else create_record(arena)
        insert_probe(arena, view)
    if leaf:
        free_unused_blocks(arena, record)


def apply_slice(
    heap: Words, descriptor: int, capacity: int, changes: bytes, plan_array: Words, slice_index: int
) -> int:
    """Return 0 when the slice is applied. Otherwise, grow the arena to the returned size and call again."""
    arena, plan = open_for_writing(heap, descriptor, allocate_stack_words()), get_pointer(plan_array, 0)
    while load_word(plan, 2 * slice_index):
        operation = load_word(plan, 2 * slice_index)
        view, is_removal = load_word(plan, operation + _VIEW), load_word(plan, operation + _IS_REMOVAL) != 0
        start, end = load_word(plan, operation + _START), load_word(plan, operation + _END)
        if is_removal:
            set_probe_id(arena, 0, changes, start, end)
        elif _count_required_words(arena, view) > capacity:
            return _count_required_words(arena, view)
        else:
            set_probe(arena, changes, start, end)
        _apply_change(arena, view, is_removal)
        plan[2 * slice_index] = load_word(plan, operation + _NEXT_OPERATION)
    return 0


def drain_view(heap: Words, descriptor: int, view: int, limit: int) -> int:
    """Remove up to `limit` keys from the view, and return the number removed."""
    arena = open_for_writing(heap, descriptor, allocate_stack_words())
    removal_count = min(limit, read_word(arena, view + SIZE))
    for _ in range(removal_count):
        leaf, index = locate_offset(arena, view, read_word(arena, view + SIZE) - 1)
        record = get_record(arena, leaf, index)
        remove_key(arena, leaf, index)
        free_unused_blocks(arena, record)
    return removal_count


def add_record(heap: Words, descriptor: int, record_id: bytes) -> int:
    """Create the record of a period or a view, and return its address. The arena must have capacity."""
    arena = open_for_writing(heap, descriptor, allocate_stack_words())
    set_probe_id(arena, 0, record_id, 0, len(record_id))
    record = create_record(arena)
    if read_word(arena, record + ID) == PERIOD_TAG:
        write_word(arena, LAST_SERIAL_NUMBER, read_word(arena, LAST_SERIAL_NUMBER) + 1)
        write_word(arena, record + SERIAL_NUMBER, read_word(arena, LAST_SERIAL_NUMBER))
    return record


def remove_record(heap: Words, descriptor: int, record: int) -> None:
    delete_record(open_for_writing(heap, descriptor, allocate_stack_words()), record)
