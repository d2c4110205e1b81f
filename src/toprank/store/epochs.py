"""Epochs: random ids that keep a shared index from confusing one store with another.

A store gets a new epoch when it is created or restored. The settings also keep each earlier epoch, keyed by
the id of the last board that was created in it.
"""

import secrets
from collections.abc import Mapping

_EARLIER_EPOCH_PREFIX = "epoch_through_board_"
_RESTORED_EPOCH_KEY = "restored_epoch"


def generate_epoch() -> str:
    return secrets.token_hex(6)


def rotate_epoch(settings: Mapping[str, str]) -> dict[str, str]:
    epoch = generate_epoch()
    earlier = {_EARLIER_EPOCH_PREFIX + settings["last_board_id"]: settings["epoch"]}
    return {**earlier, **settings, "epoch": epoch, _RESTORED_EPOCH_KEY: epoch}


def get_restored_epoch(settings: Mapping[str, str]) -> str | None:
    """Return None if the store was never restored, or only by 0.1.0, which did not record restores."""
    return settings.get(_RESTORED_EPOCH_KEY)


def get_board_epoch(board_id: int, settings: Mapping[str, str]) -> str:
    last_board_ids = [
        int(name.removeprefix(_EARLIER_EPOCH_PREFIX))
        for name in settings
        if name.startswith(_EARLIER_EPOCH_PREFIX)
    ]
    last_board_id = min(
        (last_board_id for last_board_id in last_board_ids if last_board_id >= board_id), default=None
    )
    return settings["epoch" if last_board_id is None else f"{_EARLIER_EPOCH_PREFIX}{last_board_id}"]
