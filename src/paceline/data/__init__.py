"""From users' files to the batch of step n."""
