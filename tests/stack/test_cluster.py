from stack import RedisCluster


def test_cluster_fails_over_when_a_primary_is_killed() -> None:
    with RedisCluster() as cluster:
        killed = cluster.kill_primary("key")
        cluster.wait_until_healthy()
        assert cluster.get_primary("key") is not killed
        assert cluster.get_primary("key").call("SET", "key", "7") == "OK"
        cluster.start()
        assert len(cluster.list_pids()) == 6
        cluster.flush()
        assert cluster.get_primary("key").call("GET", "key") is None
