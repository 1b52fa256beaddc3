"""The decoder, its adapters and its Hugging Face weights."""
