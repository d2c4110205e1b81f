"""Exports one view as CSV or JSON Lines, consistent as of one log position."""
