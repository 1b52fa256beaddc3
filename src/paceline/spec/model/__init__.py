"""Specs of a model, its layers and its tensors, and where its files are."""
