"""Voids, approvals, bans and erasure, and the records that administrators query."""
