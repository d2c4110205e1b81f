"""The bulk reads that the importer needs: a board's submissions, and many players' profiles."""

import pytest

PLAYERS = ["a", "a b", "ab", "B", "é", "z"]
IDS = ["x-1", "x-2", "xy-1", "y-1"]


async def list_submissions(api, **query):
    """Returns the sorted players and ids of all pages."""
    pairs, cursor = [], {}
    while True:
        page = await api.read("submissions", **query, **cursor)
        assert len(page["submissions"]) <= query.get("limit", 1000)
        pairs += [(submission["player"], submission["id"]) for submission in page["submissions"]]
        if page["next"] is None:
            return sorted(pairs)
        cursor = {"cursor": page["next"]}


@pytest.mark.parametrize("limit", [1, 4, 1000])
async def test_pages_list_each_matching_submission_once(api, limit):
    await api.put_board(shards=3)
    all_pairs = sorted((player, submission_id) for player in PLAYERS for submission_id in IDS)
    for player, submission_id in all_pairs:
        await api.submit(player, 1, id=submission_id)
    assert await list_submissions(api, limit=limit) == all_pairs
    assert await list_submissions(api, limit=limit, player="a") == [
        ("a", submission_id) for submission_id in IDS
    ]
    expected = [pair for pair in all_pairs if pair[1] != "xy-1"]
    assert await list_submissions(api, limit=limit, id_prefix="x-,y-") == expected
    assert await list_submissions(api, limit=limit, player="absent") == []


async def test_a_profile_lookup_omits_players_without_one(api):
    await api.call("PUT", "/v1/players/7", {"name": "Ana"})
    response = await api.call("POST", "/v1/profiles/lookup", {"players": ["absent", 7]})
    assert response == {"players": [{"player": "7", "name": "Ana"}]}
