"""Spread a decoder over devices."""
