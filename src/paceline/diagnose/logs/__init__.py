"""Analyse step logs, which have a line or a row for each training step."""
