"""Submit a job to Slurm, Kubernetes or Ray, and track it there."""
