"""What a job is, as plain data: the model, the cluster, the settings and the run folder."""
