"""The messages that a client may send over the live WebSocket."""

from typing import Annotated

from msgspec import Meta, Struct

from toprank.engine.live.topics import TopicQuery

MessageId = Annotated[str, Meta(max_length=128)] | Annotated[int, Meta(ge=0, le=2**53)]


class Auth(Struct, tag="auth", forbid_unknown_fields=True):
    token: str


class Subscribe(TopicQuery, tag="subscribe", forbid_unknown_fields=True, frozen=True, kw_only=True):
    id: MessageId


class Unsubscribe(Struct, tag="unsubscribe", forbid_unknown_fields=True):
    id: MessageId


class Submit(Struct, tag="submit", forbid_unknown_fields=True):
    id: MessageId
    board: str
    body: str
    signature: str | None = None


class Ping(Struct, tag="ping", forbid_unknown_fields=True):
    """Browsers do not expose WebSocket ping frames, so a web page sends this to detect a dead connection."""


Message = Auth | Subscribe | Unsubscribe | Submit | Ping


class MessageEnvelope(Struct):
    """Decodes only the `id` of an invalid message, so that the error can refer to it."""

    id: MessageId | None = None
