"""Ranks, pages and listings, read from the index and the store."""
