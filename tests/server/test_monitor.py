import json
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stack import Toprank
from tests.harness import Api

REPOSITORY_ROOT = Path(__file__).parents[2]


async def fetch_samples(api):
    families = text_string_to_metric_families((await api.send("GET", "/metrics")).text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("path", ["deploy/alerts.yaml", "deploy/grafana.json", "docs/operations.md"])
async def test_every_metric_in_the_docs_and_deploy_files_exists(embedded, path):
    await embedded.put_board()
    exposed_names = {key[0] for key in await fetch_samples(embedded)}
    referenced_names = set(re.findall(r"\btoprank_[a-z_]+", (REPOSITORY_ROOT / path).read_text()))
    assert referenced_names and referenced_names <= exposed_names | {
        name.removesuffix("_count") for name in exposed_names
    }


def test_every_alert_is_documented():
    alerts = re.findall(r"alert: (\w+)", (REPOSITORY_ROOT / "deploy/alerts.yaml").read_text())
    assert alerts == re.findall(
        r"^\| `(Toprank\w+)`", (REPOSITORY_ROOT / "docs/operations.md").read_text(), re.MULTILINE
    )


async def test_metrics_count_submissions_refusals_and_requests(api):
    await api.put_board(windows=["daily"], max_score=5)
    await api.submit_batch(
        {"player": player, "score": score} for player, score in [("A", 1), ("B", 2), ("C", 9)]
    )
    await api.read("players/C", expect="not_ranked")
    samples = await fetch_samples(api)
    assert (
        samples["toprank_submissions_total", "accepted"] == samples["toprank_view_players", "b", "daily"] == 2
    )
    assert (
        samples["toprank_submissions_total", "out_of_bounds"]
        == samples["toprank_refusals_total", "not_ranked"]
        == 1
    )
    assert (samples["toprank_group_size_sum",], samples["toprank_group_size_count",]) == (3, 1)
    assert samples["toprank_request_seconds_count", "GET /v1/boards/{board}/players/{player}"] == 1


async def test_label_cardinality_is_bounded(embedded):
    async def count_series_after_requests(indexes):
        for index in indexes:
            await embedded.put_board(f"b{index}")
            await embedded.submit(f"p{index}", 1, f"b{index}")
            await embedded.send(f"M{index}", f"/path/{index}")
        await fetch_samples(embedded)
        return len(await fetch_samples(embedded))

    assert await count_series_after_requests(range(50)) == await count_series_after_requests(range(50, 70))


async def test_the_access_log_is_json_with_the_request_id_and_no_player():
    with Toprank(args=["--access-log"]) as server:
        async with httpx.AsyncClient(base_url=server.url) as http:
            api = Api(http, server.key)
            valid_id_response = await api.send(
                "GET", "/v1/players/somebody", headers={"x-request-id": "trace-7"}
            )
            invalid_id_response = await api.send("GET", "/v1/nope", headers={"x-request-id": '"; odd'})
        lines = [json.loads(line) for line in server.read_output().splitlines() if line.startswith("{")]
    assert (
        valid_id_response.headers["x-request-id"] == "trace-7"
        and invalid_id_response.headers["x-request-id"].isalnum()
    )
    assert [(line["request_id"], line["route"], line["status"]) for line in lines[-2:]] == [
        ("trace-7", "GET /v1/players/{player}", 200),
        (invalid_id_response.headers["x-request-id"], "other", 404),
    ]
