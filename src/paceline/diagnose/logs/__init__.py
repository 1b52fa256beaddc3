"""Logs with a line or a row for each step."""
