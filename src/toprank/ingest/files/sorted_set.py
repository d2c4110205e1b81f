"""Reads a Redis sorted set, which may be modified concurrently."""

import time
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import apsw

from toprank.ingest.files.table import FileImportError, NumericCell, Record, Table
from toprank.problem import quote_value


class SortedSetTable(Table):
    """Copies the set into `temp_db` with ZSCAN, and sorts it there. Ties keep the order that Redis uses.

    Paging by rank would skip members during concurrent writes. ZSCAN does not, but its results are unordered
    and can contain duplicates.
    """

    line_label = "rank"

    def __init__(
        self, url: str, key: str, temp_db: apsw.Connection, encoding: str, is_descending: bool
    ) -> None:
        self.columns = ["player", "score"]
        self.fingerprint = "zset-" + sha256(key.encode()).hexdigest()[:12]
        self.version = time.time_ns() // 1000
        self._rank = 0
        self._temp_db = temp_db
        self._encoding = encoding
        self._direction = "DESC" if is_descending else "ASC"
        temp_db.execute("CREATE TABLE members (member BLOB PRIMARY KEY, score REAL) WITHOUT ROWID")
        with temp_db:
            temp_db.executemany("REPLACE INTO members VALUES (?, ?)", _scan_sorted_set(url, key))
        self._member_count: int = temp_db.execute("SELECT count(*) FROM members").get

    def get_progress(self) -> float:
        return self._rank / self._member_count

    def read_records(self) -> Iterator[Record]:
        order = f"score {self._direction}, member {self._direction}"
        members: Iterator[Any] = self._temp_db.execute(f"SELECT member, score FROM members ORDER BY {order}")
        for self._rank, (member, score) in enumerate(members, 1):
            yield (
                self._rank,
                (member.decode(self._encoding), NumericCell(int(score) if score.is_integer() else score)),
            )


def _scan_sorted_set(url: str, key: str) -> Iterator[Any]:
    try:
        import redis
    except ImportError:
        raise FileImportError("reading from Redis needs `pip install 'toprank[redis]'`") from None
    client_class: Any = redis.RedisCluster if "+cluster://" in url else redis.Redis
    try:
        client = client_class.from_url(url.replace("+cluster://", "://", 1), socket_timeout=30)
    except ValueError:
        # The library's message can quote a part of the password.
        raise FileImportError("the Redis URL must look like redis://:password@host:6379/0") from None
    except redis.exceptions.RedisClusterException as error:
        raise FileImportError(f"Redis: {error}") from None
    try:
        with client:
            node = (
                client.get_redis_connection(client.get_node_from_key(key))
                if client_class is redis.RedisCluster
                else client
            )
            yield from _scan_members(node.connection_pool.get_connection(), key)
    except redis.exceptions.AskError:
        raise FileImportError("the sorted set moved to another node while it was read; try again") from None
    # An unknown option in the URL is a TypeError.
    except (redis.RedisError, redis.exceptions.RedisClusterException, TypeError) as error:
        raise FileImportError(f"Redis: {error}") from None


def _scan_members(connection: Any, key: str) -> Iterator[tuple[bytes, float]]:
    """Uses one raw connection: after a client's reconnect to another server, the cursor skips members."""

    def execute_command(*command: object) -> Any:
        connection.send_command(*command)
        return connection.read_response(disable_decoding=True)

    if (key_type := execute_command("TYPE", key).decode()) != "zset":
        cause = "does not exist" if key_type == "none" else f"is a {key_type}, not a sorted set"
        raise FileImportError(f"the Redis key {quote_value(key)} {cause}")
    cursor = None
    while cursor != b"0":
        cursor, members_and_scores = execute_command("ZSCAN", key, cursor or 0, "COUNT", 1000)
        yield from zip(members_and_scores[::2], map(float, members_and_scores[1::2]), strict=True)
    if not execute_command("EXISTS", key):
        raise FileImportError(f"the Redis key {quote_value(key)} was deleted or renamed while it was read")
