"""What a run leaves in its folder, and what is read back from that."""
