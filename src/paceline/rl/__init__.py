"""Reinforcement learning: sample, score, and update."""
