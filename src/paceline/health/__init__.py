"""Detect slow ranks and links, and choose a response. Nothing here loads torch."""
