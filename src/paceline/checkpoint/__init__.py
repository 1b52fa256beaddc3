"""Write what a run has learned."""
