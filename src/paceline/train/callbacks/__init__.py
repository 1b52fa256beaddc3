"""What happens between steps: evaluating, logging, saving and responding to faults."""
