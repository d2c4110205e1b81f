"""A Redis Cluster of three primaries with a replica each."""

from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from stack.ports import HOST, find_free_port
from stack.redis import Redis
from stack.service import Lifecycle, wait_until

PRIMARY_COUNT = 3
NODE_TIMEOUT_MILLISECONDS = 1000
CONVERGENCE_TIMEOUT_SECONDS = 60


class RedisCluster(Lifecycle):
    """`start` also restarts killed nodes. `options` are passed to each `Redis` node."""

    def __init__(self, **options: Any) -> None:
        self.nodes = [Redis(settings=_build_node_settings(), **options) for _ in range(2 * PRIMARY_COUNT)]
        self._is_initialized = False

    @property
    def url(self) -> str:
        """The cluster URL, with a running node as its seed."""
        return (self._list_running_nodes() or self.nodes)[0].url.replace("://", "+cluster://", 1)

    def start(self) -> None:
        for node in self.nodes:
            node.start()
        if not self._is_initialized:
            self._initialize_cluster()
            self._is_initialized = True
        self.wait_until_healthy()

    def stop(self) -> None:
        for node in self.nodes:
            node.stop()

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def close(self) -> None:
        self.kill()  # On a clean stop, a primary waits for its replica. The data is deleted anyway.
        for node in self.nodes:
            node.close()

    def list_pids(self) -> list[int]:
        return [pid for node in self.nodes for pid in node.list_pids()]

    def flush(self) -> None:
        for node in self.list_primaries():
            node.flush()

    def list_primaries(self) -> list[Redis]:
        return [node for node in self._list_running_nodes() if node.call("ROLE")[0] == "master"]

    def get_primary(self, key: str | bytes) -> Redis:
        queried_node = self._list_running_nodes()[0]
        slot = queried_node.call("CLUSTER", "KEYSLOT", key)
        [port] = [
            owner[1]
            for first_slot, last_slot, owner, *_ in queried_node.call("CLUSTER", "SLOTS")
            if first_slot <= slot <= last_slot
        ]
        return next(node for node in self.nodes if node.port == port)

    def kill_primary(self, key: str | bytes) -> Redis:
        """Kills the primary that owns `key` and returns it, without waiting for the failover."""
        node = self.get_primary(key)
        node.kill()
        return node

    def wait_until_healthy(self) -> None:
        """Waits until the running nodes agree on the owner of each slot, and the replicas are in sync."""
        wait_until(self._is_healthy, "the cluster to be healthy", CONVERGENCE_TIMEOUT_SECONDS)

    def _list_running_nodes(self) -> list[Redis]:
        return [node for node in self.nodes if node.is_running]

    def _initialize_cluster(self) -> None:
        primaries, replicas = self.nodes[:PRIMARY_COUNT], self.nodes[PRIMARY_COUNT:]
        for index, node in enumerate(primaries):
            first_slot, end_slot = (
                REDIS_CLUSTER_HASH_SLOTS * boundary // PRIMARY_COUNT for boundary in (index, index + 1)
            )
            node.call("CLUSTER", "ADDSLOTSRANGE", first_slot, end_slot - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            self.nodes[0].call("CLUSTER", "MEET", HOST, node.port, node.settings["cluster-port"])
        node_ids = [node.call("CLUSTER", "MYID") for node in self.nodes]
        wait_until(
            lambda: all(
                node_id in node.call("CLUSTER", "NODES") for node in self.nodes for node_id in node_ids
            ),
            "the nodes to discover each other",
            CONVERGENCE_TIMEOUT_SECONDS,
        )
        for replica, primary_id in zip(replicas, node_ids[:PRIMARY_COUNT], strict=True):
            replica.call("CLUSTER", "REPLICATE", primary_id)

    def _is_healthy(self) -> bool:
        running_nodes = self._list_running_nodes()
        roles = {node.port: node.call("ROLE") for node in running_nodes}
        primary_ports = {port for port, role in roles.items() if role[0] == "master"}
        synced_replica_ports = {
            port for port, role in roles.items() if role[0] == "slave" and role[3] == "connected"
        }
        for node in running_nodes:
            # Each range is: first slot, last slot, the primary, its replicas.
            slot_ranges = node.call("CLUSTER", "SLOTS")
            if not (
                "cluster_state:ok" in node.call("CLUSTER", "INFO")
                and {slot_range[2][1] for slot_range in slot_ranges} == primary_ports
                # In a failover, a primary votes only for a replica that is in its node table.
                and node.call("CLUSTER", "NODES").count("slave") >= len(synced_replica_ports)
            ):
                return False
        return len(primary_ports) + len(synced_replica_ports) == len(running_nodes)


def _build_node_settings() -> dict[str, str]:
    return {
        "cluster-enabled": "yes",
        "cluster-port": str(find_free_port()),
        "cluster-node-timeout": str(NODE_TIMEOUT_MILLISECONDS),
        "cluster-replica-validity-factor": "0",  # A replica is always eligible for failover.
        "repl-diskless-sync-delay": "0",
        # CLUSTER SLOTS omits a replica whose replication offset is 0, which hides it from clients.
        "repl-ping-replica-period": "1",
    }
