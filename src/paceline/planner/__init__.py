"""What a job costs and how it is scheduled, worked out without running it."""
