"""Verification, index rebuilds, backups and the removal of erased data from files."""
