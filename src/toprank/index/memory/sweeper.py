"""Frees memory in the background, one small batch per iteration of the event loop."""

import asyncio

from toprank.index.memory.generation import Generation


class Sweeper:
    def __init__(self) -> None:
        self.pending_generations: dict[Generation, None] = {}
        """An ordered set, swept round-robin so that a large generation does not delay the others."""
        self._handle: asyncio.Handle | None = None

    def add_generation(self, generation: Generation) -> None:
        self.pending_generations[generation] = None
        self._schedule_sweep()

    def retire_generation(self, generation: Generation) -> None:
        generation.retire()
        self.add_generation(generation)

    def stop(self) -> None:
        self.pending_generations.clear()
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _schedule_sweep(self) -> None:
        if self.pending_generations and not self._handle:
            self._handle = asyncio.get_running_loop().call_soon(self._sweep_next_generation)

    def _sweep_next_generation(self) -> None:
        self._handle = None
        generation = next(iter(self.pending_generations))
        del self.pending_generations[generation]
        if generation.sweep():
            self.pending_generations[generation] = None
        self._schedule_sweep()
