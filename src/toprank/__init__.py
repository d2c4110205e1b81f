"""toprank: a real-time leaderboard server."""
