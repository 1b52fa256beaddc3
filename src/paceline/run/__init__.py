"""Resolve, resume and fork a run, and carry it out on each worker."""
