"""The demo's boards, and the simulated players who submit scores to them."""

import random
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import product

from msgspec import Struct

from toprank.engine.engine import Engine
from toprank.engine.read.selector import Selector
from toprank.engine.write.pending_score import Origin
from toprank.problem import Problem
from toprank.rules.access import OPERATOR
from toprank.rules.definition import Definition, WindowDefinition
from toprank.rules.submission import BoardScore
from toprank.rules.times import to_datetime

_PLAYER_COUNT = 500
_FRIENDS_PER_PLAYER = 8
_PAST_PERIOD_COUNT = 3
_TICK_INTERVAL_SECONDS = 0.7
_SCORES_PER_TICK = 3
_TOP_PLAYER_COUNT = 12
_REGIONS = ("BR", "DE", "IN", "JP", "KR", "US")
_ADJECTIVES = "Neon Turbo Frost Pixel Shadow Cosmic Rusty Lunar Hyper Sneaky Ember Static Velvet Atomic Mossy"
_NOUNS = "Otter Comet Golem Falcon Noodle Wraith Badger Cactus Kraken Moth Rocket Yeti Gecko Anvil Waffle"


class DemoBoard(Struct):
    definition: Definition
    period_length: timedelta
    """The length of a period of the board's first window."""
    mean: int
    standard_deviation: int
    max_margin: int
    """The maximum lead after overtaking. Like the two fields above, it is in units of 10**-decimals."""


BOARDS = {
    "arena": DemoBoard(
        Definition(
            title="Arena points",
            operator="sum",
            windows=["daily", "weekly", "all"],
            segments=["region"],
            review_beyond=50_000,
            public=True,
        ),
        timedelta(days=1),
        mean=900,
        standard_deviation=250,
        max_margin=60,
    ),
    "harbor-circuit": DemoBoard(
        Definition(
            title="Harbor Circuit, best lap",
            order="asc",
            decimals=3,
            format="time",
            windows=["hourly", "daily", "all"],
            segments=["region"],
            review_beyond=45,
            public=True,
        ),
        timedelta(hours=1),
        mean=92_000,
        standard_deviation=3_000,
        max_margin=25,
    ),
    "blitz": DemoBoard(
        Definition(
            title="Two-minute blitz",
            windows=[WindowDefinition("round", cron="*/2 * * * *"), "all"],
            grace_seconds=2,
            keep_periods=30,
            segments=["region"],
            public=True,
        ),
        timedelta(minutes=2),
        mean=24_000,
        standard_deviation=5_000,
        max_margin=400,
    ),
}
_SCORES_FOR_REVIEW = (("arena", "999999"), ("arena", "250000"), ("harbor-circuit", "12.345"))


class Simulation:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        name_parts = list(product(_ADJECTIVES.split(), _NOUNS.split(), ("", "7", "42", "99", "_X", "2K")))
        self._names = {
            (name := "".join(parts)).lower(): name for parts in random.sample(name_parts, _PLAYER_COUNT)
        }
        self._players = list(self._names)
        self._regions = {player: random.choice(_REGIONS) for player in self._players}

    async def start(self) -> None:
        """Seeds the boards, and then submits scores periodically for as long as the engine runs."""
        engine = self._engine
        now = to_datetime(engine.clock.now())
        for name, board in BOARDS.items():
            await engine.boards.put(name, board.definition, OPERATOR)
            scores = [
                self._build_random_score(name, player, now - periods_ago * board.period_length)
                for periods_ago in range(_PAST_PERIOD_COUNT, -1, -1)
                for player in random.sample(
                    self._players, _PLAYER_COUNT // 4 if periods_ago else _PLAYER_COUNT
                )
            ]
            for score in scores:
                score.name = self._names[str(score.player)]
            await engine.scores.submit_batch(list(scores), Origin(backfill=True))
        held_scores = [
            self._build_score(name, random.choice(self._players), Decimal(score))
            for name, score in _SCORES_FOR_REVIEW
        ]
        await engine.scores.submit_batch(list(held_scores))
        engine.tasks.run_periodically(_TICK_INTERVAL_SECONDS, self._submit_tick_scores)
        engine.tasks.start(self._assign_friends())

    async def _assign_friends(self) -> None:
        for player in self._players:
            friends = [
                friend for friend in random.sample(self._players, _FRIENDS_PER_PLAYER) if friend != player
            ]
            await self._engine.players.set_friends(player, list(friends))

    async def _submit_tick_scores(self) -> None:
        for name in BOARDS:
            with suppress(Problem):  # A user of the console may have deleted or changed the board.
                scores = [
                    self._build_random_score(name, player)
                    for player in random.sample(self._players, _SCORES_PER_TICK)
                ]
                await self._engine.scores.submit_batch([*await self._build_overtaking_scores(name), *scores])

    async def _build_overtaking_scores(self, name: str) -> list[BoardScore]:
        """Makes one top player overtake another, since random scores would rarely change the top ranks."""
        board, state = BOARDS[name], self._engine.catalog.get_state(name)
        page = await self._engine.reader.read(
            state, Selector(), lambda view: view.get_top_page(_TOP_PLAYER_COUNT)
        )
        entries = [entry for entry in page.entries if entry.player in self._names]
        if len(entries) < 2:
            return []
        index = random.randrange(1, len(entries))
        lower_entry, higher_entry = entries[index], entries[max(0, index - random.randint(1, 3))]
        margin = Decimal(random.randint(1, board.max_margin)).scaleb(-board.definition.decimals)
        target_score = Decimal(higher_entry.score) + (margin if board.definition.order == "desc" else -margin)
        current_total = Decimal(lower_entry.score) if board.definition.operator == "sum" else 0
        return [self._build_score(name, lower_entry.player, target_score - current_total)]

    def _build_random_score(self, name: str, player: str, at: datetime | None = None) -> BoardScore:
        board = BOARDS[name]
        scaled_score = max(1, round(random.gauss(board.mean, board.standard_deviation)))
        return self._build_score(name, player, Decimal(scaled_score).scaleb(-board.definition.decimals), at)

    def _build_score(self, name: str, player: str, score: Decimal, at: datetime | None = None) -> BoardScore:
        return BoardScore(
            board=name, player=player, score=score, at=at, segments={"region": self._regions[player]}
        )
