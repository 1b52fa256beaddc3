"""Devices, machines and schedulers, and the layout of a job on them."""
