"""Turn arguments into a call, and errors into messages."""
