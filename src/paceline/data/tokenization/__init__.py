"""Apply the chat template and the tokenizer, and mark the targets."""
