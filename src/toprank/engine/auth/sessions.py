"""Player sessions and guests.

A token consists of its claims and their MAC (keyed BLAKE2b), so it is not stored and any server can verify
it. That takes a few µs, whereas decoding a JWT would cost as much as the read that it authorizes.
"""

import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import blake2b
from ipaddress import IPv6Address
from typing import Literal

from msgspec import Struct, msgpack

from toprank.engine.auth.key_cache import KeyCache
from toprank.engine.responses import Session
from toprank.engine.runtime.cache import GenerationalCache
from toprank.engine.runtime.clock import Clock
from toprank.problem import Problem
from toprank.rules import limits
from toprank.rules.access import Caller
from toprank.rules.rate_limit import RateLimitState
from toprank.rules.times import MAX_TIME, SECOND, to_datetime
from toprank.store import Store
from toprank.store.rows import KeyRecord, build_player_tombstone_name

_TOKEN_PREFIX = b"trp_"
_REFRESH_TOKEN_PREFIX = b"trr_"
_GUEST_KEY = KeyRecord("guests", b"", "reader", "guests", 0)
_GUEST_TTL_SECONDS = 3600
_MAX_CACHED_TOKENS = 50_000


class Claims(Struct, array_like=True, gc=False):
    key_id: str
    player: str
    issued_at: int
    expires_at: int


_decode_claims = msgpack.Decoder(Claims).decode


class Sessions:
    def __init__(self, store: Store, keys: KeyCache, clock: Clock, guests_enabled: bool) -> None:
        self._store = store
        self._keys = keys
        self._clock = clock
        self._guest_rate_limits: GenerationalCache[str, RateLimitState] = GenerationalCache(
            200_000, lambda _: 1
        )
        self._verified_tokens: GenerationalCache[bytes, tuple[Caller, KeyRecord]] = GenerationalCache(
            _MAX_CACHED_TOKENS, lambda _: 1
        )
        self.guests_enabled = guests_enabled
        """Whether unauthenticated callers may create guests. Disabling it invalidates all guest tokens."""

    def authenticate(self, credential: bytes) -> Caller:
        """Return the caller for `credential`, which is an API key or a session token."""
        if not credential.startswith(_TOKEN_PREFIX):
            return self._keys.authenticate(credential)
        if cached := self._verified_tokens.get(credential):
            caller, key = cached
            if key is self._get_key(key.id) and self._clock.now() < caller.expires_at:
                return caller
        claims, key = self._decode_token(credential)
        role: Literal["guest", "player"] = "guest" if key is _GUEST_KEY else "player"
        caller = Caller(
            role, key.id, key.name, key.boards, claims.player, credential, claims.issued_at, claims.expires_at
        )
        self._verified_tokens.put(credential, (caller, key))
        return caller

    def start(self, player: str, ttl_seconds: int, caller: Caller) -> Session:
        return self._create_session(self._keys.by_id[caller.key_id], player, ttl_seconds)

    def create_guest(self, address: str) -> Session:
        rate_limit = self._guest_rate_limits.get(network := _get_network(address)) or RateLimitState()
        rate_limit.check_rate(
            self._clock.now(), limits.MAX_GUESTS_PER_MINUTE, "new guests a minute from one address"
        )
        rate_limit.record_request(self._clock.now())
        self._guest_rate_limits.put(network, rate_limit)
        session = self._create_session(
            _GUEST_KEY, player := f"guest-{secrets.token_hex(8)}", _GUEST_TTL_SECONDS
        )
        claims = Claims(_GUEST_KEY.id, player, self._clock.now(), MAX_TIME)
        session.refresh_token = self._encode_token(_REFRESH_TOKEN_PREFIX, claims, _GUEST_KEY).decode()
        return session

    async def resume_guest(self, refresh_token: str) -> Session:
        if not refresh_token.encode().startswith(_REFRESH_TOKEN_PREFIX):
            raise Problem("unauthorized", "`refresh_token` is not a guest's refresh token")
        claims, _ = self._decode_token(refresh_token.encode())
        await self.check_not_erased(claims.player, claims.issued_at)
        session = self._create_session(_GUEST_KEY, claims.player, _GUEST_TTL_SECONDS)
        session.refresh_token = refresh_token
        return session

    async def check_not_erased(self, player: str, issued_at: int) -> None:
        tombstones = await self._store.read().get_tombstones(
            [build_player_tombstone_name(player, self._store.secret)]
        )
        if any(issued_at <= erased_at for erased_at in tombstones.values()):
            raise Problem("unauthorized", "this token's player has been erased")

    def check_signature(self, caller: Caller, board: str, body: bytes, signature: bytes | None) -> None:
        # Avoid hmac.digest, which releases the GIL even for a short message.
        expected_mac = hmac.new(
            self._derive_secret(caller.token), b"%s\n%s" % (board.encode(), body), "sha256"
        )
        if not hmac.compare_digest(expected_mac.hexdigest().encode(), (signature or b"").lower()):
            reason = "does not match" if signature else "is missing"
            raise Problem(
                "bad_signature",
                f"`Toprank-Signature` {reason}: a player's submission needs the hex HMAC-SHA256, "
                "under the session's secret, of the board's name, a newline and the body",
            )

    def _create_session(self, key: KeyRecord, player: str, ttl_seconds: int) -> Session:
        now = self._clock.now()
        token = self._encode_token(
            _TOKEN_PREFIX, claims := Claims(key.id, player, now, now + ttl_seconds * SECOND), key
        )
        return Session(
            player, token.decode(), self._derive_secret(token).decode(), to_datetime(claims.expires_at)
        )

    def _encode_token(self, prefix: bytes, claims: Claims, key: KeyRecord) -> bytes:
        payload = prefix + urlsafe_b64encode(msgpack.encode(claims)).rstrip(b"=")
        return b"%s.%s" % (payload, self._compute_mac(b"seal", payload + key.digest))

    def _decode_token(self, token: bytes) -> tuple[Claims, KeyRecord]:
        payload, _, mac = token.partition(b".")
        try:
            claims = _decode_claims(urlsafe_b64decode(payload[len(_TOKEN_PREFIX) :] + b"=="))
        except (ValueError, RecursionError):
            raise Problem("unauthorized", "this token is malformed") from None
        key = self._get_key(claims.key_id)
        # The MAC covers `key.digest`, so that changing TOPRANK_ADMIN_KEY invalidates that key's tokens.
        if key is None or not hmac.compare_digest(mac, self._compute_mac(b"seal", payload + key.digest)):
            raise Problem("unauthorized", "this token is invalid, or the key that issued it was revoked")
        if self._clock.now() >= claims.expires_at:
            raise Problem("token_expired", "this token has expired; open a new session")
        return claims, key

    def _get_key(self, key_id: str) -> KeyRecord | None:
        return _GUEST_KEY if self.guests_enabled and key_id == _GUEST_KEY.id else self._keys.by_id.get(key_id)

    def _derive_secret(self, token: bytes) -> bytes:
        return self._compute_mac(b"secret", token)

    def _compute_mac(self, purpose: bytes, data: bytes) -> bytes:
        return blake2b(data, key=self._store.secret, person=purpose, digest_size=20).hexdigest().encode()


def _get_network(address: str) -> str:
    """Return the rate limit key of `address`. For IPv6 it is the /64 prefix, which one customer controls."""
    try:
        parsed = IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or parsed.packed[:8].hex())
