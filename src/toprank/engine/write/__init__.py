"""Validates, admits and commits submitted scores."""
