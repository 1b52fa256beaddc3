"""Batched generation on the decoder that is trained."""
