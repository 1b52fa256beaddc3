"""Tokenised data on disk: prepared folders and the cache."""
