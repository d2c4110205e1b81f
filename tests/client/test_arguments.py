"""An argument of the wrong type raises an error, and never produces a request for another resource."""

from decimal import Decimal
from enum import Enum
from uuid import uuid4

import pytest

from toprank.client import ToprankError


@pytest.mark.parametrize("player", [None, True, 1.0, float("nan"), b"ana", ["ana"], {"id": "ana"}], ids=repr)
def test_invalid_id_is_rejected_and_modifies_no_player(client, board, player):
    client.submit(board, str(player), 1)
    for call in (client.ban, client.erase_player, client.open_session, client.delete_board):
        with pytest.raises(ToprankError, match="cannot be a name or an id") as raised:
            call(player)
        assert (raised.value.status, raised.value.code) == (None, "invalid")
    assert client.entry(board, str(player)).rank == 1


def test_id_is_encoded_identically_in_path_and_body(client, board):
    for player in (0, uuid4(), Enum("Players", {"ANA": "ana-enum"}, type=str).ANA):
        client.submit(board, player, 7)
        assert client.entry(board, player).score == 7


def test_request_joins_tiebreakers_with_commas(client, board):
    client.put_board(board, tiebreakers=[{"name": "x"}, {"name": "y", "decimals": 1}], segments=["region"])
    client.submit(board, "a", 1, tiebreakers=[5, 5])
    for tiebreakers, expected in [([5, Decimal("5.5")], 1), ((5, 4), 2), ("5,4", 2)]:
        query = {"score": 1, "tiebreakers": tiebreakers}
        assert client.request("GET", f"/v1/boards/{board}/rank", query=query)["rank"] == expected


@pytest.mark.parametrize(
    "segment", [["region:DE", "region:FR"], [], {"region": "DE"}, b"region:DE"], ids=repr
)
def test_collection_is_rejected_for_single_valued_parameter(client, board, segment):
    with pytest.raises(ToprankError, match="`segment` takes one value"):
        client.request("GET", f"/v1/boards/{board}/top", query={"segment": segment})
    with pytest.raises(ToprankError, match="`segment` takes one value"):
        client.top(board, segment=segment)


def test_request_preserves_query_string_in_path(client, board):
    page = client.request("GET", f"/v1/boards/{board}/top?segment=region:DE", query={"limit": 1})
    assert page.get("segment") == "region:DE"


def test_resume_guest_requires_refresh_token(client):
    with pytest.raises(ToprankError, match="`refresh_token` must be a string"):
        client.resume_guest(None)
