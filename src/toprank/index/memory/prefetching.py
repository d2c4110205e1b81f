"""Looks up a group of ids in stages, so that their cache misses overlap.

A lookup follows a chain of pointers, and on a large board each is a cache miss. Each stage follows one
pointer for every id of the group, and prefetches what the next stage reads.
"""

from toprank.index.memory.arena import (
    BLOCK_WORDS,
    FANOUT,
    ID,
    NEXT_BLOCK,
    NEXT_IN_BUCKET,
    PARENT,
    PROBE_RECORD,
)
from toprank.index.memory.nodes import CACHE_LINE_WORDS, get_children_address, prefetch_node
from toprank.index.memory.primitives import Arena, Words, jitable, load_word, prefetch, read_bucket, read_word
from toprank.index.memory.records import compute_bucket, find_leaf, find_player, find_record
from toprank.index.memory.wire import read_binary, set_probe_id

GROUP_SIZE = 32
"""A group's leaves fit in the L1 cache, and its addresses in the result of `allocate_stack_words`."""


@jitable
def _prefetch_record(arena: Arena, record: int) -> None:
    prefetch(arena.words, record)
    prefetch(arena.words, record + ID + BLOCK_WORDS)


@jitable
def _prefetch_block_targets(arena: Arena, block: int) -> None:
    """Prefetches the leaves and the next block of a player's cell block, or the value of a table's record."""
    for address in range(block, block + BLOCK_WORDS):
        prefetch(arena.words, read_word(arena, address))


@jitable
def find_records(arena: Arena, ids: bytes, cursor: int, count: int, records: Words, are_players: bool) -> int:
    """Set `records` to the record, or 0, of each of the `count` ids at `cursor`. Returns the next cursor."""
    end = cursor
    for index in range(count):
        start, end = read_binary(ids, end)
        set_probe_id(arena, 0, ids, start, end)
        records[index] = compute_bucket(arena, arena.probe, PROBE_RECORD)
        prefetch(arena.buckets, load_word(records, index))
    for index in range(count):
        records[index] = read_bucket(arena, load_word(records, index))
        _prefetch_record(arena, load_word(records, index))
    for index in range(count):
        if load_word(records, index):
            _prefetch_record(arena, read_word(arena, load_word(records, index) + NEXT_IN_BUCKET))
    for index in range(count):
        start, cursor = read_binary(ids, cursor)
        set_probe_id(arena, 0, ids, start, cursor)
        records[index] = find_player(arena) if are_players else find_record(arena)
        _prefetch_block_targets(arena, load_word(records, index))
    for index in range(count if are_players else 0):
        _prefetch_block_targets(arena, read_word(arena, load_word(records, index) + NEXT_BLOCK))
    return cursor


@jitable
def find_leaves(arena: Arena, view: int, records: Words, count: int, leaves: Words) -> None:
    """Set `leaves` to the leaf of `view` that contains each of `records`, or 0."""
    for index in range(count):
        leaf = find_leaf(arena, load_word(records, index), view)
        leaves[index] = leaf
        if leaf:
            prefetch_node(arena, leaf, 0)
            parent = read_word(arena, leaf + PARENT)
            prefetch(arena.words, parent)
            for offset in range(0, 2 * FANOUT + 1, CACHE_LINE_WORDS):  # Its children, and their counts.
                prefetch(arena.words, get_children_address(arena, parent) + offset)
