"""Ranking rules as pure functions: no I/O, and the clock is always passed in."""
