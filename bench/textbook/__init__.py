"""The conventional design from tutorials and system design interviews, as a baseline."""
