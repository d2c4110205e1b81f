"""The documented ACL is sufficient, and an unsuitable Redis user or server is rejected at startup."""

import re
from importlib.resources import files
from pathlib import Path

import pytest

from stack import Redis
from stack.ports import HOST, find_free_port
from tests.harness import DAY, Server
from toprank.index.redis import RedisIndex
from toprank.problem import StartupError

# Verbatim from docs/cluster.md.
ACL_RULES = "~toprank:* +@read +@write +@scripting +@connection +time"
CLUSTER_ACL_RULE = "+cluster|slots"


def test_acl_rules_match_the_docs():
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    assert f"`{ACL_RULES}`" in page and f"`{CLUSTER_ACL_RULE}`" in page


def create_user(service, rules):
    """Returns the service's URL for a user that has only `rules`."""
    for node in getattr(service, "nodes", [service]):
        node.call("ACL", "SETUSER", "restricted", "reset", "on", ">hunter2", *rules.split())
    return service.url.replace("://", "://restricted:hunter2@")


async def open_and_close(url):
    index = RedisIndex(url)
    await index.open("epoch")
    await index.close()


async def get_startup_error(url):
    with pytest.raises(StartupError) as raised:
        await open_and_close(url)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


@pytest.fixture(params=["redis", "valkey"])
def standalone(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", ["redis", "valkey", "redis_cluster"])
async def test_the_documented_acl_is_sufficient(request, make_settings, name):
    service = request.getfixturevalue(name)
    url = create_user(service, f"{ACL_RULES} {CLUSTER_ACL_RULE}" if name == "redis_cluster" else ACL_RULES)
    async with Server({**make_settings("sqlite+memory"), "index": url}) as api:
        await api.put_board(windows=["all", "daily"], shards=4)
        await api.submit_scores([("ana", 1), ("bo", 2), ("cy", 3)])
        await api.submit("ana", 4)
        await api.call("PUT", "/v1/players/cy/ban")
        await api.advance_time(DAY)
        assert await api.get_top_rows() == [(1, "ana", 4), (2, "bo", 2)]


@pytest.mark.parametrize("key_pattern", ["", "~other:*", "%R~toprank:*", "%W~toprank:*"])
async def test_user_without_key_access_is_rejected(standalone, key_pattern):
    url = create_user(standalone, ACL_RULES.replace("~toprank:*", key_pattern))
    assert ACL_RULES in await get_startup_error(url)


async def test_user_missing_any_required_command_is_rejected(standalone):
    scripts = "".join(path.read_text() for path in (files("toprank.index.redis") / "lua").iterdir())
    commands = {"EVAL", "EVALSHA", *re.findall(r"\bcall\('(\w+)'", scripts)}
    assert {"TIME", "ZADD"} < commands
    for command in commands:
        message = await get_startup_error(create_user(standalone, f"{ACL_RULES} -{command}"))
        assert ACL_RULES in message
        assert re.search(rf"\b{command}\b", message.partition(ACL_RULES)[0], re.IGNORECASE)


async def test_cluster_user_without_key_or_slot_map_access_is_rejected(redis_cluster):
    required_rules = f"{ACL_RULES} {CLUSTER_ACL_RULE}"
    for missing_rule in ("~toprank:*", CLUSTER_ACL_RULE):
        url = create_user(redis_cluster, required_rules.replace(missing_rule, ""))
        assert required_rules in await get_startup_error(url)


@pytest.mark.parametrize("valkey", [False, True], ids=["redis", "valkey"])
async def test_replica_is_rejected_until_it_is_promoted(valkey):
    with Redis(valkey=valkey) as server:
        server.call("REPLICAOF", HOST, find_free_port())
        assert f"{server.address} is a replica" in await get_startup_error(server.url)
        server.call("REPLICAOF", "NO", "ONE")
        await open_and_close(server.url)


async def test_a_cluster_can_be_discovered_through_a_replica(redis_cluster, make_settings):
    primaries = redis_cluster.list_primaries()
    replica = next(node for node in redis_cluster.nodes if node not in primaries)
    async with Server(
        {**make_settings("sqlite+memory"), "index": f"redis+cluster://{replica.address}"}
    ) as api:
        await api.put_board()
        await api.submit("ana", 1)
        assert await api.get_top_rows() == [(1, "ana", 1)]


async def test_a_server_at_maxmemory_passes_the_startup_check():
    with Redis(settings={"maxmemory": "1"}) as server:
        await open_and_close(server.url)
        assert server.call("DBSIZE") == 0
