"""Adapters for other leaderboard servers, which the user starts on the same machine."""
