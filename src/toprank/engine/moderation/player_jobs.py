"""Jobs that change one player on every board: ban, unban and erasure."""

from msgspec import field

from toprank.engine.catalog import PLAYER_PARTITIONS, get_player_partition
from toprank.engine.jobs import Job, JobContext
from toprank.engine.periods.webhooks import remove_player_from_payload
from toprank.engine.players import get_rename_key
from toprank.engine.transaction import Transaction
from toprank.rules.board import Board
from toprank.store.rows import PlayerKey

_BOARDS_PER_STEP = 100
_FRIENDS_PER_STEP = 1000


class PlayerJob(Job):
    player: str
    last_board_id: int = field(default=0, name="after_board")

    def delays_closing(self, board_id: int) -> bool:
        return board_id > self.last_board_id

    async def load_on_next_boards(self, transaction: Transaction) -> list[PlayerKey] | None:
        """Lock and load the player on the next batch of boards. Returns None after the last board.

        Boards where the player has no score are locked too, since a first score may commit concurrently.
        """
        boards = list(
            map(Board, await transaction.session.list_boards_after(self.last_board_id, _BOARDS_PER_STEP))
        )
        if not boards:
            return None
        self.last_board_id = boards[-1].id
        await transaction.lock([board.get_partition_id(self.player) for board in boards])
        keys = [
            (board.get_partition_id(self.player), self.player)
            for board in boards
            if await transaction.load_current_board(board)
        ]
        await transaction.load_players(keys)
        return keys


class ApplyBan(PlayerJob, kw_only=True):
    """Recomputes the player's standings after a ban or an unban. A banned player has no standings."""

    ticket: int

    async def run_step(self, transaction: Transaction, context: JobContext) -> None:
        keys = await self.load_on_next_boards(transaction)
        for key in keys or ():
            await transaction.rewrite_history(key, {})
        if keys is None:
            transaction.session.finalize_ban(self.player, self.ticket)
            self.done = True


class ErasePlayer(PlayerJob):
    async def run_step(self, transaction: Transaction, context: JobContext) -> None:
        keys = await self.load_on_next_boards(transaction)
        if keys is None:
            return await self._erase_global_data(transaction)
        periods = set()
        for key in keys:
            periods |= transaction.erase_player(key)
        for delivery in await transaction.session.lock_deliveries(periods):
            if scrubbed_delivery := remove_player_from_payload(delivery, self.player):
                transaction.session.save_delivery(scrubbed_delivery)
        return None

    async def _erase_global_data(self, transaction: Transaction) -> None:
        await transaction.lock(PLAYER_PARTITIONS)
        owners = await transaction.session.list_players_with_friend(self.player, _FRIENDS_PER_STEP)
        transaction.session.delete_friends([(owner, self.player) for owner in sorted(owners)])
        for owner in owners:
            transaction.get_commit(get_player_partition(owner)).friends.append(owner)
        if len(owners) < _FRIENDS_PER_STEP:
            transaction.session.delete_player_history(get_rename_key(self.player))
            transaction.session.erase_player_data(self.player)
            commit = transaction.get_commit(get_player_partition(self.player))
            commit.profiles.append(self.player)
            commit.friends.append(self.player)
            self.done = True
