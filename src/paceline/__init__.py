"""Paceline trains large language models. The public Python API is `paceline.api`."""

__version__ = "0.2.0"
