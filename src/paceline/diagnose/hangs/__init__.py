"""Flight-recorder dumps of a job that is stuck."""
