"""Migrates a store to this release's format. The format is the number of applied migrations."""

import secrets
from collections.abc import Sequence
from importlib.resources import files

from toprank.problem import StartupError
from toprank.store.driver import parse_statements
from toprank.store.epochs import generate_epoch
from toprank.store.session import StoreSession

MIGRATIONS = [
    path.read_text()
    for path in sorted((files("toprank.store") / "migrations").iterdir(), key=lambda path: path.name)
]


async def apply_migrations(
    session: StoreSession, migrations: Sequence[str], *, create: bool = True
) -> dict[str, str]:
    """Return the store's settings. All migrations share one transaction, so a crash keeps the old format."""
    session.create_settings_table()
    settings = await session.get_settings()
    if settings.get("restoring") == "1":
        raise StartupError("a restore into this store did not finish: run `toprank restore` again")
    store_format = int(settings.get("format", 0))
    if store_format == 0 and not create:
        raise build_uninitialized_error()
    if store_format > len(migrations):
        raise StartupError(
            f"the store has format {store_format}, but this toprank reads formats up to {len(migrations)}: "
            "upgrade toprank"
        )
    for migration in migrations[store_format:]:
        for statement in parse_statements(migration):
            session.execute(statement)
    if store_format == 0:
        session.save_settings(epoch=generate_epoch(), secret=secrets.token_hex(32), last_board_id=0)
    if store_format < len(migrations):
        session.save_settings(format=len(migrations))
    return await session.get_settings()


def build_uninitialized_error() -> StartupError:
    return StartupError("no toprank server has ever run on this store")
