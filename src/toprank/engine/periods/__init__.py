"""Closes periods and delivers their webhooks."""
