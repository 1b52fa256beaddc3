"""The inference engine: batched generation on the same decoder that is trained."""
