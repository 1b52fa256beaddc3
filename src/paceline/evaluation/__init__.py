"""The loss of a model, a run or a checkpoint on some data."""
