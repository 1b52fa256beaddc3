"""Send a job to a scheduler, and follow it there."""
