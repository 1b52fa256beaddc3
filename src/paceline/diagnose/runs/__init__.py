"""Analyse Paceline's own run folders."""
