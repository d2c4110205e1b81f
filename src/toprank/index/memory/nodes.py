"""Operations on one node, or on a node and its sibling. Leaves and branches use the same functions.

A branch's slot is an exact copy of its child's first slot. A stale separator would still direct searches
correctly, but it could refer to a player record that has been freed.
"""

from toprank.index.memory.arena import (
    FANOUT,
    HEAD_WORDS,
    LEVEL,
    PARENT,
    PROBE_SLOT,
    SLOT_COUNT,
    SLOTS,
    VIEW,
    allocate_block,
    count_node_words,
    count_slot_words,
)
from toprank.index.memory.primitives import Arena, WritableArena, jitable, load_word, prefetch, read_word
from toprank.index.memory.records import compare_id_with_probe, update_leaf_pointer
from toprank.index.memory.undo_log import write_word, write_words

CACHE_LINE_WORDS = 16


@jitable
def get_slot(arena: Arena, node: int, index: int) -> int:
    return node + SLOTS + index * count_slot_words(arena)


@jitable
def get_record(arena: Arena, node: int, index: int) -> int:
    return read_word(arena, get_slot(arena, node, index + 1) - 1)


@jitable
def get_children_address(arena: Arena, branch: int) -> int:
    return get_slot(arena, branch, FANOUT)


@jitable
def get_counts_address(arena: Arena, branch: int) -> int:
    return get_children_address(arena, branch) + FANOUT


@jitable
def create_node(arena: WritableArena, view: int, level: int) -> int:
    node = allocate_block(arena, count_node_words(arena, level))
    write_word(arena, node + SLOT_COUNT, 0)
    write_word(arena, node + PARENT, 0)
    write_word(arena, node + VIEW, view)
    write_word(arena, node + LEVEL, level)
    return node


@jitable
def prefetch_node(arena: Arena, node: int, level: int) -> None:
    address, end = node, node + count_node_words(arena, level) + CACHE_LINE_WORDS - 1
    while address < end:
        prefetch(arena.words, address)
        address += CACHE_LINE_WORDS


@jitable
def compare_with_probe(arena: Arena, slot: int) -> int:
    head_words = read_word(arena, HEAD_WORDS)
    for word in range(head_words):
        difference = read_word(arena, slot + word) - load_word(arena.probe, PROBE_SLOT + word)
        if difference:
            return difference
    return compare_id_with_probe(arena, read_word(arena, slot + head_words))


@jitable
def count_slots_before_probe(arena: Arena, node: int) -> int:
    low, high = 0, read_word(arena, node + SLOT_COUNT)
    while low < high:
        middle = (low + high) >> 1
        if compare_with_probe(arena, get_slot(arena, node, middle)) < 0:
            low = middle + 1
        else:
            high = middle
    return low


@jitable
def count_keys_before_slot(arena: Arena, node: int, index: int) -> int:
    """Return the number of keys under the node's slots before `index`."""
    if not read_word(arena, node + LEVEL):
        return index
    counts_address, total = get_counts_address(arena, node), 0
    for address in range(counts_address, counts_address + index):
        total += read_word(arena, address)
    return total


@jitable
def find_index_in_leaf(arena: Arena, leaf: int, record: int) -> int:
    prefetch_node(arena, leaf, 0)
    index = 0
    while get_record(arena, leaf, index) != record:
        index += 1
    return index


@jitable
def find_index_in_parent(arena: Arena, node: int) -> int:
    children_address, index = get_children_address(arena, read_word(arena, node + PARENT)), 0
    while read_word(arena, children_address + index) != node:
        index += 1
    return index


@jitable
def _copy_slots(
    arena: WritableArena, target: int, target_start: int, source: int, source_start: int, count: int
) -> None:
    write_words(
        arena,
        get_slot(arena, target, target_start),
        arena.words,
        get_slot(arena, source, source_start),
        count * count_slot_words(arena),
    )
    if read_word(arena, source + LEVEL):
        write_words(
            arena,
            get_children_address(arena, target) + target_start,
            arena.words,
            get_children_address(arena, source) + source_start,
            count,
        )
        write_words(
            arena,
            get_counts_address(arena, target) + target_start,
            arena.words,
            get_counts_address(arena, source) + source_start,
            count,
        )


@jitable
def shift_slots(arena: WritableArena, node: int, start: int, distance: int) -> None:
    """Move the slots from `start` onwards by `distance`.

    A positive distance opens a gap, and a negative one overwrites the preceding slots.
    """
    slot_count = read_word(arena, node + SLOT_COUNT)
    _copy_slots(arena, node, start + distance, node, start, slot_count - start)
    write_word(arena, node + SLOT_COUNT, slot_count + distance)


@jitable
def _transfer_slots(
    arena: WritableArena, target: int, target_start: int, source: int, source_start: int, count: int
) -> None:
    shift_slots(arena, target, target_start, count)
    _copy_slots(arena, target, target_start, source, source_start, count)
    shift_slots(arena, source, source_start + count, -count)
    if read_word(arena, target + LEVEL):
        for index in range(target_start, target_start + count):
            write_word(arena, read_word(arena, get_children_address(arena, target) + index) + PARENT, target)
    else:
        for index in range(target_start, target_start + count):
            prefetch(arena.words, get_record(arena, target, index))
        for index in range(target_start, target_start + count):
            update_leaf_pointer(arena, get_record(arena, target, index), source, target)


@jitable
def update_child_summary(arena: WritableArena, branch: int, index: int) -> None:
    """Recompute the branch's separator and key count for the child at `index`."""
    child = read_word(arena, get_children_address(arena, branch) + index)
    write_words(arena, get_slot(arena, branch, index), arena.words, child + SLOTS, count_slot_words(arena))
    key_count = count_keys_before_slot(arena, child, read_word(arena, child + SLOT_COUNT))
    write_word(arena, get_counts_address(arena, branch) + index, key_count)


@jitable
def insert_child(arena: WritableArena, branch: int, index: int, child: int) -> None:
    """Insert `child` at `index`. The caller must then call `update_child_summary`."""
    shift_slots(arena, branch, index, 1)
    write_word(arena, get_children_address(arena, branch) + index, child)
    write_word(arena, child + PARENT, branch)


@jitable
def get_child_slot_count(arena: Arena, branch: int, index: int) -> int:
    return read_word(arena, read_word(arena, get_children_address(arena, branch) + index) + SLOT_COUNT)


@jitable
def redistribute_slots(arena: WritableArena, branch: int, index: int, left_slot_count: int) -> None:
    """Move slots between the children at `index` and `index + 1` until the left has `left_slot_count`."""
    left = read_word(arena, get_children_address(arena, branch) + index)
    right = read_word(arena, get_children_address(arena, branch) + index + 1)
    slot_count = read_word(arena, left + SLOT_COUNT)
    if slot_count < left_slot_count:
        _transfer_slots(arena, left, slot_count, right, 0, left_slot_count - slot_count)
    else:
        _transfer_slots(arena, right, 0, left, left_slot_count, slot_count - left_slot_count)
    update_child_summary(arena, branch, index)
    update_child_summary(arena, branch, index + 1)
