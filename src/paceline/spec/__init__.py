"""What a job is, as plain data: architecture, layout, settings and the run folder."""
