import pytest

from toprank.rules.board import Board, BoardRecord, get_board_id, get_shard_index
from toprank.rules.definition import Definition

# From `printf %s PLAYER | b2sum -l 64`.
DIGESTS = [
    ("ana", 0x25190115385A1A3C),
    ("Ana", 0x46FC1F3FF4C5EA36),
    ("42", 0x57B43CF02666687A),
    ("a/b", 0x0DEBD2558BCA8FA0),
    ("é😀", 0x675C4FDEC7D19AF6),
]


@pytest.mark.parametrize(("player", "digest"), DIGESTS)
@pytest.mark.parametrize("shards", [1, 2, 7, 255, 256])
def test_shard_hash_is_stable(player, digest, shards):
    assert get_shard_index(player, shards) == digest % shards
    partition = Board(BoardRecord(3, "b", 1, Definition(shards=shards), ["all"])).get_partition_id(player)
    assert (partition, get_board_id(partition)) == (3 * 256 + digest % shards, 3)


def test_a_window_keeps_its_slot_when_the_definition_is_reordered():
    board = Board(BoardRecord(1, "b", 2, Definition(windows=["daily", "all"]), ["all", "daily"]))
    assert board.get_window(None).name == "daily"
    assert board.get_window("all").get_current_period(0).id == 0
    assert board.get_window_by_period(board.get_window("daily").get_current_period(0).id).name == "daily"
