"""Runs toprank with one safeguard disabled, to test the checker: `sabotage.py NAME serve ...`."""

import sys

from toprank.cli import main
from toprank.engine.maintenance.verifier import Verifier
from toprank.engine.replication import repair
from toprank.engine.write.batch import WriteBatch


def break_deduplication():
    """Treat every submission id as new."""

    async def skip_duplicate_lookup(batch):
        batch._earlier_submissions.clear()

    patch_attribute(WriteBatch, "_load_for_repeated_ids", skip_duplicate_lookup)


def break_catch_up():
    """Make a stale index advance through the positions that it missed without applying their changes."""
    index_commit = repair.index_commit

    async def index_without_changes(partition, commit):
        commit.step.changes.clear()
        await index_commit(partition, commit)

    patch_attribute(repair, "index_commit", index_without_changes)


def patch_attribute(owner, name, function):
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, function)


async def do_nothing(*_):
    pass


if __name__ == "__main__":
    {"deduplication": break_deduplication, "catch_up": break_catch_up}[sys.argv.pop(1)]()
    # It would repair the index before the checker reads it.
    patch_attribute(Verifier, "verify_in_background", do_nothing)
    main(prog_name="toprank")
