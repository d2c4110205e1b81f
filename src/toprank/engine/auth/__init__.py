"""API keys, player sessions and guests."""
