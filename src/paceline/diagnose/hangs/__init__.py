"""Find the cause of a hang from PyTorch's flight-recorder dumps."""
