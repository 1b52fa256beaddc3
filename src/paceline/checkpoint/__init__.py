"""Save a run's state, load it on any layout, and export its model."""
