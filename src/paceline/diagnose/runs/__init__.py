"""Paceline's own run folders."""
