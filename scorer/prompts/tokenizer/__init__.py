"""Loads a tokenizer, and turns text into token ids."""
