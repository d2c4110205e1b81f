"""Infrastructure with no leaderboard logic: the clock, background tasks, caches and statistics."""
