"""Predict the time and memory of one strategy."""
