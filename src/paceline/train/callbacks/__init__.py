"""Callbacks that run between steps: evaluation, logging, saving and fault handling."""
