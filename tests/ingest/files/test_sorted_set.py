"""A scan that may be incomplete must fail, since skipped members would otherwise go undetected."""

import pytest

from stack import Redis, RedisCluster
from stack.service import wait_until
from toprank.ingest.files.sorted_set import _scan_sorted_set
from toprank.ingest.files.table import FileImportError

MEMBERS = {b"p%d" % number: number for number in range(5000)}


def start_scan(server, url):
    with server.create_client() as client:
        client.zadd("set", MEMBERS)
    next(scan := _scan_sorted_set(url, "set"))
    return scan


@pytest.mark.parametrize("query", ["", "?decode_responses=True", "?protocol=2"])
def test_all_members_are_read_regardless_of_url_response_options(redis, query):
    with redis.create_client() as client:
        client.zadd("complete", MEMBERS)
    assert dict(_scan_sorted_set(redis.url + query, "complete")) == MEMBERS


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [(Redis.restart, "Redis: "), (lambda server: server.call("RENAME", "set", "old"), "deleted or renamed")],
)
def test_scan_fails_after_a_restart_or_rename(inject_fault, reason):
    with Redis() as server:
        scan = start_scan(server, server.url)
        inject_fault(server)
        with pytest.raises(FileImportError, match=reason):
            list(scan)


def test_scan_fails_after_a_failover():
    with RedisCluster() as cluster:
        primary = cluster.get_primary("set")
        scan = start_scan(primary, cluster.url)
        [replica] = [node for node in cluster.nodes if node.call("ROLE")[2] == primary.port]
        replica.call("CLUSTER", "FAILOVER")
        wait_until(lambda: primary.call("ROLE")[0] == "slave", "the failover", 30)
        with pytest.raises(FileImportError, match="moved to another node"):
            list(scan)
