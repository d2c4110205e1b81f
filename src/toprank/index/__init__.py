"""Ordered sets with rank queries. They are derived from the store, so they can be discarded and rebuilt."""
