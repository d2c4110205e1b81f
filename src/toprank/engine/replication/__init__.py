"""Keeps the index and the caches consistent with the store by following the change feed."""
