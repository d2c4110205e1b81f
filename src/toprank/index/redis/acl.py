"""Checks at startup that the Redis user may run every command that the index needs."""

from toprank.index.redis.node import Node
from toprank.problem import StartupError

_RULES = "~toprank:* +@read +@write +@scripting +@connection +time"
_CLUSTER_RULE = "+cluster|slots"

# Returns the first command that is denied. The script declares and accesses no key, so it runs on any
# node of a cluster, and at maxmemory. Each command has a valid arity, which Redis needs to find its keys.
_FIND_DENIED_COMMAND = """
local key = ARGV[1]
for _, command in ipairs({
  {'EVALSHA', '', '1', key}, {'TIME'},
  {'EXISTS', key}, {'GET', key}, {'SET', key, ''}, {'RENAME', key, key}, {'UNLINK', key},
  {'HDEL', key, ''}, {'HEXISTS', key, ''}, {'HGET', key, ''}, {'HGETALL', key}, {'HINCRBY', key, '', '0'},
  {'HLEN', key}, {'HMGET', key, ''}, {'HSCAN', key, '0'}, {'HSET', key, '', ''}, {'HSETNX', key, '', ''},
  {'ZADD', key, '0', ''}, {'ZCARD', key}, {'ZLEXCOUNT', key, '-', '+'}, {'ZRANGE', key, '0', '0'},
  {'ZRANK', key, ''}, {'ZREM', key, ''},
}) do
  if not redis.acl_check_cmd(unpack(command)) then return command[1] end
end
"""


async def check_permissions(node: Node, sample_key: str, *, is_cluster: bool) -> None:
    if command := await node.call("EVAL", _FIND_DENIED_COMMAND, "0", sample_key):
        raise StartupError(
            f"Redis at {node.address} denies {command.decode()} on toprank's keys; "
            + describe_required_rules(is_cluster=is_cluster)
        )


def describe_required_rules(*, is_cluster: bool) -> str:
    rules = f"{_RULES} {_CLUSTER_RULE}" if is_cluster else _RULES
    return f"the user needs the ACL rules `{rules}`"
