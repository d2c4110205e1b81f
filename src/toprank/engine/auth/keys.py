"""API keys. Only their hashes are stored."""

import secrets
from typing import Annotated

from msgspec import Meta, Struct

from toprank.engine.auth.key_cache import KeyCache, build_unknown_key_problem, hash_key
from toprank.engine.catalog import CATALOG_PARTITION
from toprank.engine.responses import Key
from toprank.engine.transaction import Transaction
from toprank.engine.transaction_manager import TransactionManager
from toprank.problem import Problem, quote_value
from toprank.rules import limits
from toprank.rules.access import OPERATOR, Caller, Role, check_board_patterns, matches_board_patterns
from toprank.rules.text import check_text
from toprank.rules.times import to_datetime
from toprank.store.rows import KeyRecord


class NewKey(Struct, forbid_unknown_fields=True):
    role: Role
    name: str = ""
    boards: Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_BOARDS_PER_KEY)] | None = None


class Keys:
    def __init__(self, cache: KeyCache, transactions: TransactionManager) -> None:
        self._cache = cache
        self._transactions = transactions

    def list_keys(self, caller: Caller) -> list[Key]:
        keys = [
            key
            for key in self._cache.by_id.values()
            if key not in self._cache.configured_keys and _can_access_boards(caller, key.boards)
        ]
        return [_build_key_response(key) for key in sorted(keys, key=lambda key: (key.created_at, key.id))]

    async def create(self, new_key: NewKey, caller: Caller) -> Key:
        check_text(new_key.name, "name", limits.MAX_NAME_CHARACTERS)
        check_board_patterns(boards := new_key.boards or caller.boards or [])
        if not _can_access_boards(caller, boards or None):
            raise Problem("forbidden", "`boards` includes boards that the calling key cannot access")
        async with self._transactions.begin() as transaction:
            # Read the keys under the lock, or a key that is being revoked could still create another key.
            await transaction.lock([CATALOG_PARTITION])
            keys = [*await transaction.session.list_keys(), *self._cache.configured_keys]
            if all(key.id != caller.key_id for key in keys):
                raise build_unknown_key_problem()
            if len(keys) >= limits.MAX_API_KEYS:
                raise Problem("too_large", f"there may be at most {limits.MAX_API_KEYS} keys; revoke some")
            return await add_key(transaction, NewKey(new_key.role, new_key.name, boards or None), caller)

    async def create_first_admin_key(self) -> str | None:
        """Create an admin key and return its text. Returns None if an admin key for all boards exists."""
        async with self._transactions.begin() as transaction:
            await transaction.lock([CATALOG_PARTITION])
            if any(
                key.role == "admin" and not key.boards
                for key in (*self._cache.configured_keys, *await transaction.session.list_keys())
            ):
                return None
            return (await add_key(transaction, NewKey("admin", "first"), OPERATOR)).key

    async def revoke(self, key_id: str, caller: Caller) -> None:
        async with self._transactions.begin() as transaction:
            await transaction.lock([CATALOG_PARTITION])
            key = next((key for key in await transaction.session.list_keys() if key.id == key_id), None)
            if key is None or not _can_access_boards(caller, key.boards):
                # A caller may send the secret key as `key_id` by mistake, and the error must not echo it.
                key_description = quote_value(key_id) if len(key_id) <= 12 else "with that id"
                raise Problem("not_found", f"there is no key {key_description}; GET /v1/keys lists their ids")
            transaction.session.delete_key(key_id)
            transaction.get_commit(CATALOG_PARTITION).has_api_key_changes = True
            transaction.append_audit(caller, "key.revoke", details={"id": key.id, "name": key.name})


async def add_key(transaction: Transaction, new_key: NewKey, caller: Caller) -> Key:
    """Create a key. Only the returned `Key` contains its text, since the store keeps only the hash."""
    await transaction.lock([CATALOG_PARTITION])
    key_text = f"tr_{secrets.token_hex(20)}"
    record = KeyRecord(
        secrets.token_hex(6),
        hash_key(key_text.encode()),
        new_key.role,
        new_key.name,
        transaction.now,
        new_key.boards,
    )
    transaction.session.save_key(record)
    transaction.get_commit(CATALOG_PARTITION).has_api_key_changes = True
    transaction.append_audit(
        caller,
        "key.create",
        details={"id": record.id, "name": new_key.name, "role": new_key.role, "boards": new_key.boards},
    )
    return _build_key_response(record, key_text)


def _can_access_boards(caller: Caller, boards: list[str] | None) -> bool:
    return caller.boards is None or (
        boards is not None and all(matches_board_patterns(caller.boards, pattern) for pattern in boards)
    )


def _build_key_response(key: KeyRecord, key_text: str | None = None) -> Key:
    return Key(key.id, key.role, key.name, key.boards, to_datetime(key.created_at), key_text)
