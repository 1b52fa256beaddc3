"""Recognise the format of a row, and turn it into a chat, a pair, a prompt or text."""
