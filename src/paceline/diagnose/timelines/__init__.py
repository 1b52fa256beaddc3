"""What a run would gain if its workers, stages and batches were even."""
