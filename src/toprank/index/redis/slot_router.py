"""Routes each command to the node that serves its slot, and follows failovers and slot migrations."""

import asyncio
import random
from contextlib import suppress
from typing import Any

from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from toprank.index.interface import IndexUnavailableError
from toprank.index.redis.acl import check_permissions, describe_required_rules
from toprank.index.redis.command import Command
from toprank.index.redis.node import Node
from toprank.index.redis.url import Address, RedisUrl
from toprank.problem import StartupError

_MIN_REDIS_VERSION = 7
_MAX_RESENDS = 4
_REFRESH_INTERVAL_SECONDS = 0.2
_UNKNOWN_HOST = "?"
"""The host that Redis reports for a node that should announce a hostname and has none."""


class SlotRouter:
    """A standalone server is treated as a cluster whose seed owns every slot and is never refreshed."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._slot_owners = [url.seed] * REDIS_CLUSTER_HASH_SLOTS
        self._members = {url.seed}
        self._primaries = {url.seed}
        self._nodes: dict[Address, Node] = {}
        self._slot_map_stale = asyncio.Event()
        self._refresh_task: asyncio.Task[None] | None = None

    async def open(self, sample_key: str) -> None:
        """`sample_key` is any key of the index, for checking the user's ACL."""
        seed = self._get_node(self._url.seed)
        try:
            await seed.connect()
            hello = await seed.call("HELLO", "2")
            check_server(self._url, dict(zip(hello[::2], hello[1::2], strict=True)))
            await check_permissions(seed, sample_key, is_cluster=self._url.is_cluster)
            if self._url.is_cluster:
                self._update_slot_map(await seed.call("CLUSTER", "SLOTS"), seed.address)
                self._refresh_task = asyncio.create_task(self._run_refresh_loop())
        except IndexUnavailableError as error:
            hint = ""
            if "no permissions" in str(error):
                hint = f"; {describe_required_rules(is_cluster=self._url.is_cluster)}"
            elif "HELLO" in str(error):  # HELLO came with Redis 6.
                hint = f"; the index needs Redis {_MIN_REDIS_VERSION} or later"
            raise StartupError(f"{error}{hint}") from None

    async def close(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()
            await asyncio.wait([self._refresh_task])
        while self._nodes:
            await self._nodes.popitem()[1].close()

    def submit(self, command: Command) -> None:
        self._get_node(self._slot_owners[command.slot]).submit(command)

    def _get_node(self, address: Address) -> Node:
        node = self._nodes.get(address)
        if node is None:
            node = self._nodes[address] = Node(
                self._url, address, self._handle_error_reply, self._slot_map_stale.set
            )
        return node

    def _handle_error_reply(self, node: Node, command: Command, error: exceptions.ResponseError) -> None:
        if isinstance(error, exceptions.MovedError | exceptions.ClusterDownError):
            self._slot_map_stale.set()
        command.resend_count += 1
        if command.resend_count > _MAX_RESENDS:
            command.fail(node.describe_error(error))
        elif isinstance(error, exceptions.NoScriptError):
            command.needs_source = True
            node.submit(command)
        elif (
            isinstance(error, exceptions.MovedError) and self._url.is_cluster and error.host != _UNKNOWN_HOST
        ):
            self._slot_owners[command.slot] = _build_address(error.host, error.port, node.address)
            self.submit(command)
        elif isinstance(error, exceptions.AskError | exceptions.TryAgainError):
            # While a partition's keys are split between two nodes, neither node can serve it.
            command.fail(f"Redis at {node.address} is moving slot {command.slot} to another node")
        else:
            command.fail(node.describe_error(error))

    async def _run_refresh_loop(self) -> None:
        while True:
            await self._slot_map_stale.wait()
            self._slot_map_stale.clear()
            # Random order avoids querying the same hung or outdated member every time.
            for address in random.sample(list(self._members), len(self._members)):
                with suppress(IndexUnavailableError):
                    self._update_slot_map(await self._get_node(address).call("CLUSTER", "SLOTS"), address)
                    break
            for address, node in list(self._nodes.items()):
                if address not in self._primaries and node.is_idle:
                    await self._nodes.pop(address).close()
                elif node.is_unavailable:
                    self._slot_map_stale.set()
            await asyncio.sleep(_REFRESH_INTERVAL_SECONDS)

    def _update_slot_map(self, slot_ranges: list[Any], queried_address: Address) -> None:
        if not slot_ranges:
            raise IndexUnavailableError(f"the cluster of Redis at {queried_address} has no slots assigned")
        if any(primary[0] == _UNKNOWN_HOST.encode() for _, _, primary, *_ in slot_ranges):
            raise IndexUnavailableError(
                f"a primary in the cluster of Redis at {queried_address} lacks cluster-announce-hostname"
            )
        self._members, self._primaries = {self._url.seed}, set()
        for first_slot, last_slot, *servers in slot_ranges:
            addresses = (
                _build_address((host or b"").decode(), port, queried_address) for host, port, *_ in servers
            )
            primary, *replicas = (address for address in addresses if address.host != _UNKNOWN_HOST)
            self._slot_owners[first_slot : last_slot + 1] = [primary] * (last_slot + 1 - first_slot)
            self._primaries.add(primary)
            self._members.update((primary, *replicas))


def check_server(url: RedisUrl, hello: dict[bytes, Any]) -> None:
    """Raise `StartupError` if the server's reply to HELLO shows that the index cannot use it."""
    version, mode = hello[b"version"].decode(), hello[b"mode"].decode()
    if int(version.partition(".")[0]) < _MIN_REDIS_VERSION:
        raise StartupError(
            f"the index needs Redis {_MIN_REDIS_VERSION} or later, but {url.seed} runs {version}"
        )
    if mode == "sentinel":
        raise StartupError(f"{url.seed} is a Sentinel, but the index URL must name the primary itself")
    if mode == "cluster" and not url.is_cluster:
        raise StartupError(f"Redis at {url.seed} is in a cluster, so add +cluster to the index URL's scheme")
    if mode != "cluster" and url.is_cluster:
        raise StartupError(f"Redis at {url.seed} is not in a cluster, so remove +cluster from the index URL")
    # A cluster's seed may be a replica, because any node can list the primaries.
    if mode != "cluster" and hello[b"role"] != b"master":
        raise StartupError(f"Redis at {url.seed} is a replica, but the index URL must name the primary")


def _build_address(host: str, port: int, queried_address: Address) -> Address:
    """An empty `host` in a reply means the host of the node that was queried."""
    return Address(host or queried_address.host, port)
