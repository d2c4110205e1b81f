"""Writes to an arena. During a snapshot, the first write to a line saves the line's old content.

A snapshot copies the arena in chunks while it changes. Applying the undo log to that copy restores the arena
as it was when the snapshot started. The log has an entry count, one bit for each line, and then the entries:
a line's number followed by its words.
"""

from toprank.index.memory.primitives import Words, WritableArena, copy_words, jitable, load_word

LINE_WORDS = 64
ENTRY_WORDS = 1 + LINE_WORDS
ENTRY_COUNT = 0
_FLAGS = 1


@jitable
def get_entries_address(undo_stop: int) -> int:
    return _FLAGS + undo_stop // (32 * LINE_WORDS) + 1


@jitable
def _save_lines(arena: WritableArena, address: int, word_count: int) -> None:
    # A line below `undo_start` is already copied, and may have changed since without being saved.
    log, line = arena.undo_log, max(address, arena.undo_start) // LINE_WORDS
    while line * LINE_WORDS < min(address + word_count, arena.undo_stop):
        flags, flag = load_word(log, _FLAGS + (line >> 5)), 1 << (line & 31)
        if not flags & flag:
            entry_count = load_word(log, ENTRY_COUNT)
            entry = get_entries_address(arena.undo_stop) + entry_count * ENTRY_WORDS
            log[ENTRY_COUNT], log[_FLAGS + (line >> 5)], log[entry] = entry_count + 1, flags | flag, line
            copy_words(log, entry + 1, arena.words, line * LINE_WORDS, LINE_WORDS)
        line += 1


@jitable
def write_word(arena: WritableArena, address: int, value: int) -> None:
    if arena.undo_start <= address < arena.undo_stop:
        _save_lines(arena, address, 1)
    arena.words[address] = value


@jitable
def write_words(
    arena: WritableArena, address: int, source: Words, source_start: int, word_count: int
) -> None:
    """`source` may be `arena.words`, with overlapping ranges."""
    if address < arena.undo_stop and address + word_count > arena.undo_start:
        _save_lines(arena, address, word_count)
    copy_words(arena.words, address, source, source_start, word_count)


@jitable
def clear_words(arena: WritableArena, address: int, word_count: int) -> None:
    for target in range(address, address + word_count):
        write_word(arena, target, 0)
