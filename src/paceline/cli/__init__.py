"""The command line: parse arguments, call the API, and turn errors into messages."""
