"""Read a run's traces, dumps and logs, and explain why it is slow, stuck or out of memory."""
