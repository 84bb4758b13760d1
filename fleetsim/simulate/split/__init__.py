"""Fleets with prefill engines: the rival rules for splitting, and how many engines should prefill."""
